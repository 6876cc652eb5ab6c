"""Greedy tokens through real Triton, against transformers."""

import numpy as np
import pytest

from genloop import Client
from genloop.repository import source
from tests.support.agreement import TEXT, check_alone_and_among_16, check_beams
from tests.support.checkpoints import TINY
from tests.support.oracle import Oracle
from tests.support.serving import serve


async def check(checkpoint, device):
    with serve(checkpoint, device) as server:
        await check_alone_and_among_16(server, checkpoint, device)


async def test_smollm2(smollm2, device):
    await check(smollm2, device)


async def test_gpt2(device):
    checkpoint = source.fetch("openai-community/gpt2")
    with serve(checkpoint, device) as server:
        await check_alone_and_among_16(server, checkpoint, device, shrink=3)
        await check_beams(server, checkpoint, device, max_tokens=12)


async def test_beams_wherever_the_worker_is(server, dlpack_server, tiny, device):
    for each in (server, dlpack_server):
        await check_beams(each, tiny(), device)


@pytest.mark.parametrize("name", TINY)
async def test_tiny_checkpoints_of_every_family(tiny, name, device):
    await check(tiny(name), device)


def test_the_repetition_penalty_and_min_tokens_match_transformers(tiny):
    oracle = Oracle(tiny())
    prompt = oracle.tokenizer.encode(TEXT)
    end = oracle.greedy(prompt, 3, repetition_penalty=1.5)[-1]
    expected = oracle.greedy(
        prompt, 200, repetition_penalty=1.5, min_new_tokens=9, eos_token_id=end
    )
    with serve(tiny(), "cpu") as server, Client(server.url) as client:
        result = client.generate(
            prompt,
            temperature=0,
            repetition_penalty=1.5,
            min_tokens=9,
            max_tokens=200,
            stop_token_ids=[end],
            ignore_eos=True,
        )
    assert result.token_ids == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "agreement", "regret"), [("fp16", 0.98, 0.15), ("bf16", 0.9, 1)]
)
def test_smollm2_in_half_precision_over_a_long_text(smollm2, precision, agreement, regret):
    oracle = Oracle(smollm2)
    prompts = [oracle.tokenizer.encode(TEXT * repeats + "One day") for repeats in (0, 1, 10, 60)]
    options = {"temperature": 0, "max_tokens": 256, "ignore_eos": True}
    limits = {"max_streams": 96, "max_context": 4096, "cache_memory": 2 << 30}
    with (
        serve(smollm2, "cuda", precision, **limits, prefix_cache=False) as server,
        Client(server.url) as client,
    ):
        streams = [client.stream(prompt, **options) for prompt in prompts]
        outputs = [[i for chunk in stream for i in chunk.token_ids] for stream in streams]
        alone = [prompts[0], prompts[-1]]
        outputs += [client.generate(prompt, **options).token_ids for prompt in alone]
        # These are too many for the fused kernels, and outlast the two that follow.
        crowd = [client.stream([row], **options | {"max_tokens": 700}) for row in range(80)]
        streams = [client.stream(prompt, **options) for prompt in alone]
        outputs += [[i for chunk in stream for i in chunk.token_ids] for stream in streams]
        for stream in crowd:
            stream.cancel()
        assert "The fused kernels run steps" in server.log.read_text()
        assert "The large-step kernels run batches" in server.log.read_text()
    regrets = np.concatenate([*map(oracle.regrets, prompts + 2 * alone, outputs)])
    print(
        f"{precision}: {(regrets == 0).sum()} of {regrets.size} equal; regret {regrets.max():.3f}"
    )
    assert (regrets == 0).mean() >= agreement
    assert regrets.max() <= regret
