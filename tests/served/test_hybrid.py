"""Qwen3.5, whose layers keep a recurrent state, on a real tritonserver in every placement."""

import asyncio

import pytest

from genloop import AsyncClient, Client, UnavailableError
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import Target
from genloop.protocol.settings import Settings
from genloop.repository.exports import export_repository
from tests.support.agreement import TEXT, streamed
from tests.support.oracle import Oracle
from tests.support.serving import edit, metric, serve_stock

PLACEMENTS = {
    "default": {},
    "dlpack": {"sample_in": "generation_model"},
    "local": {"in_process": True},
}


@pytest.fixture(scope="module")
def placements(hybrid, device, tmp_path_factory):
    repository = tmp_path_factory.mktemp("hybrid") / "models"
    target = Target(device, "fp16" if device == "cuda" else None)
    # On a GPU this holds the states and seven blocks, so streams that outgrow one are preempted.
    memory = 7_500_000 if device == "cuda" else None
    limits = Limits(max_streams=6, max_context=512, cache_memory=memory)
    for name, placement in (PLACEMENTS | {"edited": {"in_process": True}}).items():
        settings = Settings(name=name, limits=limits, frontends=1, **placement)
        export_repository(hybrid("qwen3_5-vision"), repository, settings, target)
    auto = '"prefix_cache" value { string_value: "auto"'
    edit(repository / "edited/config.pbtxt", auto, auto.replace("auto", "true"))
    with serve_stock(repository) as server:
        yield server


@pytest.mark.parametrize("model", PLACEMENTS)
async def test_more_streams_than_slots_give_the_tokens_of_transformers(
    placements, hybrid, device, model
):
    oracle = Oracle(hybrid("qwen3_5-vision"))
    # The prompts share their start, which a prefix cache would skip.
    sizes = [250, 245, 252, 240, 248, 1, 3, 40, 300, 130]
    most = 200 if device == "cuda" else 30
    cases = [((TEXT * 2)[:size], most - 2 * index) for index, size in enumerate(sizes)]
    async with AsyncClient(placements.url, model=model) as client:
        answers = await asyncio.gather(
            *(streamed(client, 0, text, temperature=0, max_tokens=count) for text, count in cases)
        )
    for (text, count), (tokens, _) in zip(cases, answers, strict=True):
        oracle.check_greedy(device, oracle.tokenizer.encode(text), tokens, count)
    if device == "cuda":
        assert metric(placements, "genloop_preemptions_total", model)


def test_the_log_says_that_the_prefix_cache_is_off(placements):
    text = placements.log.read_text(errors="replace")
    assert "The prefix cache is off, because the model has a recurrent state" in text


def test_a_config_that_was_edited_to_ask_for_the_prefix_cache_is_refused(placements):
    with (
        Client(placements.url, model="edited") as client,
        pytest.raises(UnavailableError, match="prefix-cache cannot be used, because the model has"),
    ):
        client.generate("a")
