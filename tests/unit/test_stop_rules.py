"""Stop rules, and the arguments of a `Generator`'s calls."""

import numpy as np
import pytest

from genloop import GenerationError, InvalidRequestError
from genloop.dialects.arguments import checked_stop_rules, read_arguments
from tests.support.rig import TOKENIZER, Recorder, reciting

STORY = "One é. Two. Three. Four. Five. "


def submit(made, *rules, streaming=True, **options):
    sink = Recorder()
    made.engine.submit([read_arguments([9], {"max_tokens": 30} | options, rules, streaming)], sink)
    return sink


def two_sentences(token_ids, text):
    return text.count(".") == 2


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("speculate", [None, reciting(STORY)], ids=["plain", "drafts"])
def test_an_output_ends_with_the_token_that_a_rule_stops_at(rig, streaming, speculate):
    made = rig(reciting(STORY), speculate=speculate, draft_tokens=speculate and 5)
    expected = "One é. Two.", TOKENIZER.encode("One é. Two."), "stop"
    assert submit(made, two_sentences, streaming=streaming).result() == expected
    by_ids = submit(made, two_sentences, lambda ids, _: len(ids) == 2, streaming=streaming)
    assert by_ids.result() == ("On", TOKENIZER.encode("On"), "stop")


def test_a_rule_sees_each_token_once_and_goes_with_the_other_stops(rig):
    made, seen = rig(reciting(STORY)), []
    assert submit(made, lambda *given: seen.append(given), max_tokens=3).result()[2] == "length"
    assert seen == [(tuple(TOKENIZER.encode(text)), text) for text in ("O", "On", "One")]
    assert submit(made, lambda *_: True, min_tokens=2).result()[0] == "One"
    assert submit(made, two_sentences, stop=" Tw").result()[0] == "One é."
    # The text that was held back, as the start of a stop string, is released.
    assert submit(made, two_sentences, stop="Two. X").result()[0] == "One é. Two."


def test_a_rule_that_raises_fails_its_own_request_after_the_text_before(rig):
    def fragile(token_ids, text):
        return 1 / (4 - len(token_ids)) < 0

    made = rig(reciting(STORY))
    with made.limited_to(0):
        failing, other = submit(made, fragile), submit(made, two_sentences)
    text = ""
    while not isinstance(event := failing.events.get(timeout=30), Exception):
        text += event[0]
    assert text == "One"
    assert isinstance(event, GenerationError)
    assert "the stop rule fragile raised ZeroDivisionError" in str(event)
    assert other.result()[0] == "One é. Two."


def test_an_async_rule_is_refused():
    async def rule(token_ids, text):
        return False

    with pytest.raises(TypeError, match="a plain function"):
        checked_stop_rules([rule])


def test_input_tensors_can_be_passed_as_they_are():
    options = {"max_tokens": np.int32(3), "stop": np.array([b"a"], object), "bad_words": ("b",)}
    request = read_arguments(np.array(["né".encode()], object), options, (), True)
    assert request.prompt == "né"
    assert (request.options.max_tokens, request.options.stop) == (3, ("a",))
    assert request.options.bad_words == ("b",)
    assert read_arguments(np.array([4, 5]), {}, (), True).prompt == [4, 5]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (b"a\xff", "not valid UTF-8 at byte 1"),
        ("\ud800", "not valid text"),
        (["a", "b"], "must be text, token ids or a list of messages"),
        (np.ones((2, 2), int), "must be text, token ids or a list of messages"),
        ([{"content": "a"}], "has a role"),
    ],
)
def test_a_bad_prompt_is_refused(prompt, message):
    with pytest.raises(InvalidRequestError, match=message):
        read_arguments(prompt, {}, (), True)
