"""Logits processors in the engine, with lagging replies, several steps a plan and drafts."""

import re
import sys

import numpy as np
import pytest

from genloop import GenerationError, InvalidRequestError, SetupError
from genloop.dialects.options import parse_options
from genloop.repository.processors import copy_processors
from genloop.worker.processors.loading import load_processors
from tests.support.processors import WATERMARK, steer, steered, watermark_score
from tests.support.rig import Recorder, chaotic


@pytest.mark.parametrize("speculate", [None, "ngram", chaotic], ids=["plain", "ngram", "model"])
def test_each_row_has_its_own_tokens_and_arguments(rig, speculate):
    drafts = {"speculate": speculate, "draft_tokens": 3} if speculate else {}
    # The cache is so small that sequences are preempted, and there are more of them than slots.
    made = rig(processors=[steer], blocks=24, **drafts)
    prompts = [[9], [*range(10, 30)], [5, 6] * 4, [8, 8], [*range(60, 45, -1)], [3]]
    sinks = [
        made.submit(prompt, max_tokens=30, extra_args={"key": key})
        for key, prompt in enumerate(prompts)
    ]
    for key, (prompt, sink) in enumerate(zip(prompts, sinks, strict=True)):
        assert sink.result()[1] == steered(prompt, key, 30)
    if speculate is chaotic:
        assert made.stats.accepted_tokens == made.stats.drafted_tokens > 0


def test_a_watermark_is_detected_and_drafts_do_not_change_it(rig):
    def ids(made, **extra_args):
        options = {"max_tokens": 60, "seed": 1, "ignore_eos": True, "extra_args": extra_args}
        return made.submit(**options).result()[1]

    def unlike(history):
        return chaotic(history) + 0.5 * chaotic([1, *history])

    plain = rig(processors=[WATERMARK])
    drafting = rig(processors=[WATERMARK], speculate=unlike, draft_tokens=3)
    assert ids(drafting) == ids(plain)
    assert 0 < drafting.stats.accepted_tokens < drafting.stats.drafted_tokens
    assert ids(plain, watermark=0) == ids_without_processors(rig)
    assert watermark_score(ids(plain)) > 4 > watermark_score(ids(plain, watermark=0))


def ids_without_processors(rig):
    return rig().submit(max_tokens=60, seed=1, ignore_eos=True).result()[1]


def test_processors_run_in_order_and_a_grammar_and_bans_hold_after_them(rig):
    def flatten(logits, rows):
        return np.zeros_like(logits)

    made = rig(processors=[flatten, steer])
    assert made.submit([9], max_tokens=5, extra_args={"key": 1}).result()[1] == steered([9], 1, 5)
    options = parse_options({"structured_outputs": {"regex": "[ab]{9}"}})
    sink = made.submit(extra_args={"key": 1}, structured_outputs=options.structured_outputs)
    assert re.fullmatch("[ab]{9}", sink.result()[0])


@pytest.mark.parametrize("speculate", [None, chaotic], ids=["plain", "model"])
def test_an_exception_fails_its_step_with_its_message_and_the_engine_goes_on(rig, speculate):
    made = rig(processors=[steer], speculate=speculate, draft_tokens=speculate and 2)
    with pytest.raises(GenerationError, match=r"processor steer raised ValueError: né \\ud800"):
        made.submit(extra_args={"raise": "né \ud800"}).result()
    assert made.submit([9], extra_args={"key": 2}).result()[1] == steered([9], 2, 16)


@pytest.mark.parametrize("speculate", [None, chaotic], ids=["plain", "model"])
def test_a_row_can_fail_alone(rig, speculate):
    made = rig(processors=[WATERMARK, steer], speculate=speculate, draft_tokens=speculate and 3)
    with made.limited_to(0):
        good = made.submit([9], max_tokens=40, extra_args={"key": 2})
        late = made.submit([8], extra_args={"key": 3, "fail_at": 6})
        mistyped = made.submit(extra_args={"watermark": "much"})
    sent = []
    while not isinstance(event := late.events.get(timeout=30), Exception):
        sent += event[1]
    assert (sent, str(event)) == (steered([8], 3, 6), "far enough")
    with pytest.raises(GenerationError, match="watermark must be a number, not 'much'"):
        mistyped.result()
    assert good.result()[1] == steered([9], 2, 40)


def test_a_probe_is_kept_from_processors_that_count_on_their_arguments(rig):
    def demanding(logits, rows):
        assert all("key" in arguments for arguments in rows.extra_args)
        return logits

    made = rig(processors=[demanding, steer])
    probes = [Recorder(), Recorder()]
    with made.limited_to(0):
        made.engine.probe(probes[0])
        sink = made.submit([9], extra_args={"key": 2})
        made.engine.probe(probes[1])
    assert sink.result()[1] == steered([9], 2, 16)
    assert all(probe.result()[2] for probe in probes)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda logits, rows: None, "returned None, and must return the logits as a numpy.ndarray"),
        (lambda logits, rows: logits.tolist(), "returned a builtins.list"),
        (lambda logits, rows: logits[0], r"returned the shape \(\d+,\), not \(1, \d+\)"),
        (lambda logits, rows: logits > 0, "returned an array of bool, not of floats"),
        (lambda logits, rows: sys.exit(3), "raised SystemExit: 3"),
        (lambda logits, rows: rows[0].token_ids.fill(-5), "raised ValueError: .*read-only"),
    ],
)
@pytest.mark.parametrize("rig", [{}], indirect=True)
def test_a_processor_that_misbehaves_is_named(rig, processor, message):
    with pytest.raises(GenerationError, match=f"the logits processor <lambda> {message}"):
        rig(processors=[processor]).submit().result()


@pytest.mark.parametrize("rig", [{}], indirect=True)
def test_arguments_that_nothing_would_read_are_refused(rig):
    with pytest.raises(InvalidRequestError, match="this model has none"):
        rig().submit(extra_args={"key": 1})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1], "must be a JSON object"),
        ({"a": "x" * 16384}, "the limit is 16384"),
        ('{"a":' + "[" * 16 + "]" * 16 + "}", "nested more than 16 deep"),
        ({"a": object()}, "cannot be written as JSON"),
    ],
)
def test_bad_arguments_are_refused(given, message):
    with pytest.raises(InvalidRequestError, match=f"extra_args .*{message}"):
        parse_options({"extra_args": given})


SOURCE = "def rule(logits, rows):\n    return 'é'\n"


@pytest.mark.parametrize(
    "content",
    [
        SOURCE.encode("utf-8-sig"),
        SOURCE.replace("\n", "\r\n").encode(),
        f"# coding: latin-1\n{SOURCE}".encode("latin-1"),
    ],
)
def test_files_travel_whatever_their_names_and_as_editors_save_them(tmp_path, content):
    files = [tmp_path / folder / "mes règles, v2: a.py" for folder in ("a", "b")]
    for file, own in zip(files, (content, SOURCE.replace("é", "b").encode()), strict=True):
        file.parent.mkdir()
        file.write_bytes(own)
    copied = copy_processors([f"{file}:rule" for file in (*files, files[0])], tmp_path)
    assert all(re.fullmatch(r"[\w/.]+:rule", each, re.ASCII) for each in copied)
    first, second, third = (each.function for each in load_processors(tmp_path, copied))
    assert (first(0, 0), second(0, 0)) == ("é", "b")
    assert third is first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"def rule(:", "is not Python .* line 1"),
        (SOURCE.encode("utf-16"), "is not Python saved as UTF-8"),
        (b"def other(logits, rows): rule = 1", "does not define rule"),
        (b"from os import *", "does not define the logits processor rule"),
        (b"import no_such_package\nrule = 1", "No module named 'no_such_package'"),
        (b"rule = 1", "must be callable as rule.logits, rows.: 1 is not a callable"),
        (b"def rule(logits): pass", "too many positional arguments"),
        (b"class rule: pass", "it is a class"),
        (b"async def rule(logits, rows): pass", "without `async`"),
    ],
)
def test_a_file_that_will_not_do_is_refused_with_the_cause(tmp_path, content, message):
    if content:
        (tmp_path / "rules.py").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        load_processors(tmp_path, copy_processors([f"{tmp_path}/rules.py:rule"], tmp_path))
