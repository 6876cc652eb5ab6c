"""What the engine makes, on a pretend network."""

import time

import numpy as np
import pytest

from genloop import GenerationError, InvalidRequestError
from genloop.text.tokenizer import Tokenizer
from tests.support.checkpoints import START_ID, VOCABULARY, byte_tokenizer
from tests.support.rig import TOKENIZER, reciting


@pytest.mark.parametrize(
    ("script", "options", "text", "count", "reason"),
    [
        (["ok", 7, "x"], {}, "ok", 3, "stop"),
        (["ok", 2, "x"], {}, "ok", 3, "stop"),
        (["ok", 7], {"max_tokens": 3}, "ok", 3, "stop"),
        (["ok", 7, "x"], {"ignore_eos": True, "max_tokens": 4}, "ok(x", 4, "length"),
        (["okENDx"], {"stop": ("END",)}, "ok", 5, "stop"),
        (["okENDx"], {"stop": ("END",), "max_tokens": 5}, "ok", 5, "stop"),
        (["okENDx"], {"stop": ("END",), "max_tokens": 4}, "okEN", 4, "length"),
        (["okEN", 7], {"stop": ("END",)}, "okEN", 5, "stop"),
        (["okENDx"], {"stop": ("END",), "include_stop_str_in_output": True}, "okEND", 5, "stop"),
        (["a.b.c"], {"stop": (".",), "min_tokens": 2}, "a.b", 4, "stop"),
        (["a🦩語b"], {"stop": ("語",)}, "a🦩", 8, "stop"),
        (["a🦩"], {"max_tokens": 3}, "a\ufffd", 3, "length"),
        (["ok", 0, "x"], {"stop_token_ids": (0,), "ignore_eos": True}, "ok", 3, "stop"),
        (["ok", 0], {"stop_token_ids": (0,), "include_stop_str_in_output": True}, "ok!", 3, "stop"),
        (["a", START_ID, "b"], {"max_tokens": 3}, "ab", 3, "length"),
        (
            ["a", START_ID, "b"],
            {"max_tokens": 3, "skip_special_tokens": False},
            "a<s>b",
            3,
            "length",
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("streaming", [True, False])
def test_endings(rig, script, options, text, count, reason, streaming):
    got_text, ids, got_reason = (
        rig(reciting(*script)).submit(streaming=streaming, **options).result()
    )
    assert (got_text, len(ids), got_reason) == (text, count, reason)


def test_an_end_token_that_comes_first_gives_one_empty_final_response(rig):
    assert rig(reciting(7)).submit().outputs() == [("", [7], "stop")]


def test_min_tokens_bans_every_end_id_until_it_is_reached(rig):
    logits = np.zeros(VOCABULARY)
    logits[[7, 2, 9, 40]] = [4, 3, 2, 1]
    sink = rig(lambda _: logits).submit(temperature=0, min_tokens=3, stop_token_ids=(9,))
    assert sink.result()[1:] == ([40, 40, 40, 7], "stop")


def test_without_streaming_there_is_one_response_which_can_echo_the_prompt(rig):
    sink = rig(reciting("bc")).submit("a", streaming=False, echo=True, max_tokens=2)
    assert sink.outputs() == [("abc", TOKENIZER.encode("bc"), "length")]


def test_prompts_at_the_edge_of_the_context(rig):
    edge = rig(context=16)
    neighbour = edge.submit(max_tokens=10, ignore_eos=True)
    _, ids, reason = edge.submit([9] * 15, max_tokens=10, ignore_eos=True).result()
    assert (len(ids), reason) == (1, "length")
    for length in (16, 17):
        with pytest.raises(InvalidRequestError, match=f"input_ids has {length} tokens.* is 15 "):
            edge.submit([9] * length, max_tokens=10)
    with pytest.raises(InvalidRequestError, match="text_input has 1000000 characters"):
        edge.submit("x" * 10**6).result()
    assert len(neighbour.result()[1]) == 10


def test_an_empty_prompt_begins_from_the_start_token_or_is_refused(rig):
    results = [rig().submit(prompt, seed=1).result() for prompt in ("", [], [START_ID])]
    assert results[0] == results[1] == results[2]
    with pytest.raises(InvalidRequestError, match="text_input is empty"):
        rig(tokenizer=Tokenizer(byte_tokenizer(), None, ())).submit("")


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_ids_outside_the_vocabulary_are_refused(rig, token):
    with pytest.raises(InvalidRequestError, match=f"input_ids holds the token id {token}.* 259"):
        rig().submit([1, token])
    with pytest.raises(InvalidRequestError, match=f"stop_token_ids holds the token id {token}"):
        rig().submit(stop_token_ids=(token,))


def test_a_cache_that_fills_changes_no_token(rig):
    cases = [
        {"prompt": [i] * (1 + 3 * i), "seed": i, "max_tokens": 30, "frequency_penalty": 1.0}
        for i in range(10)
    ]
    roomy, tight = rig(), rig(blocks=16)
    alone = [roomy.submit(**case).result() for case in cases]
    with tight.limited_to(0):
        sinks = [tight.submit(**case) for case in cases]
    assert [sink.result() for sink in sinks] == alone
    assert tight.network.tokens > roomy.network.tokens  # Some were preempted and computed again.
    assert (tight.stats.preemptions > 0, roomy.stats.preemptions) == (True, 0)


@pytest.mark.parametrize(("size", "blocks"), [(4, 100), (4, 16), (24, 12), (24, 4), (64, 4)])
def test_shared_prefixes_are_computed_once_and_change_no_token(rig, size, blocks):
    cases = [
        {"prompt": [*range(40), *[i] * (i % 4)], "seed": i, "max_tokens": 9} for i in range(12)
    ]
    plain, cached = rig(), rig(prefix_cache=True, size=size, blocks=blocks)
    alone = [plain.submit(**case).result() for case in cases]
    with cached.limited_to(0):
        sinks = [cached.submit(**case) for case in cases]
    assert [sink.result() for sink in sinks] == alone
    assert cached.network.tokens < plain.network.tokens - 11 * 32


@pytest.mark.parametrize("size", [4, 24, 64])
def test_a_chats_earlier_turns_are_not_computed_again(rig, size):
    plain, cached, history = rig(), rig(prefix_cache=True, size=size), [9] * 10
    for _ in range(3):
        options = {"seed": 1, "max_tokens": 14, "ignore_eos": True}
        result = cached.submit(history, **options).result()
        assert result == plain.submit(history, **options).result()
        history = [*history, *result[1], 5, 6]
    assert cached.network.tokens <= len(history) + (3 * 16 if size < 64 else 0)


def test_streams_are_computed_again_when_the_cache_is_lost(rig):
    engine = rig(prefix_cache=True)
    cases = [{"prompt": [1] * 30, "seed": i, "ignore_eos": True} for i in range(3)]
    alone = [engine.submit(**case).result() for case in cases]
    steps = engine.network.steps
    with engine.limited_to(6):
        sinks = [engine.submit(**case) for case in cases]
        while engine.network.steps < steps + 6:
            time.sleep(0.01)
        engine.network.lost = True
    assert [sink.result() for sink in sinks] == alone
    assert not engine.network.lost


def test_what_a_failed_step_should_have_cached_is_not_reused(rig):
    engine = rig(prefix_cache=True, size=64)
    working, engine.network._cache = engine.network._cache, None
    with pytest.raises(GenerationError):
        engine.submit([3] * 30).result()
    engine.network._cache = working
    assert engine.submit([3] * 30, seed=1).result() == rig().submit([3] * 30, seed=1).result()


def test_unseeded_requests_differ(rig):
    engine = rig()
    assert engine.submit(ignore_eos=True).result() != engine.submit(ignore_eos=True).result()
