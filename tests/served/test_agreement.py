"""Greedy tokens through real Triton, against transformers."""

import asyncio

import numpy as np
import pytest

from genloop import AsyncClient, Client
from genloop.server import source
from tests.support.checkpoints import TINY
from tests.support.oracle import Oracle
from tests.support.serving import serve

TEXT = (
    "Once upon a time, in a harbour town at the edge of the northern sea, there lived a clockmaker "
    "whose clocks all ran a little slow. Nobody minded, because the ferries were late as well. "
)
SAMPLED = [
    {"temperature": 0.9, "top_p": 0.9, "seed": 1},
    {"temperature": 1.2, "top_k": 40, "presence_penalty": 0.5},
    {"min_p": 0.1, "repetition_penalty": 1.2, "stop": "."},
    {"min_tokens": 5},
]


async def streamed(client, delay, prompt, **options):
    await asyncio.sleep(delay)
    chunks = [chunk async for chunk in client.stream(prompt, **options)]
    return [i for chunk in chunks for i in chunk.token_ids], "".join(c.text for c in chunks)


async def check_alone_and_among_16(checkpoint, device):
    oracle = Oracle(checkpoint)
    # From one word to a prompt that takes several steps, and ending at different times.
    sizes = [4, 16, 40, 75, 100, 130, 160, 190, 260, 330, 600, 900]
    cases = [((TEXT * 5)[:size], 24 - i) for i, size in enumerate(sizes)]
    with serve(checkpoint, device) as server:
        async with AsyncClient(server.url) as client:
            alone = [
                await streamed(client, 0, p, temperature=0, max_tokens=n) for p, n in cases[:3]
            ]
            mixed = await asyncio.gather(
                *(
                    streamed(client, i % 3 * 0.02, prompt, temperature=0, max_tokens=count)
                    for i, (prompt, count) in enumerate(cases)
                ),
                *(streamed(client, 0, TEXT, max_tokens=30, **options) for options in SAMPLED),
            )
    for (prompt, count), (tokens, text) in zip(cases[:3] + cases, alone + mixed[:12], strict=True):
        oracle.check_greedy(device, oracle.tokenizer.encode(prompt), tokens, count)
        assert text == oracle.tokenizer.decode(tokens, skip_special_tokens=True)


async def test_smollm2(smollm2, device):
    await check_alone_and_among_16(smollm2, device)


async def test_gpt2():
    await check_alone_and_among_16(source.fetch("openai-community/gpt2"), "cpu")


@pytest.mark.parametrize("name", TINY)
async def test_tiny_checkpoints_of_every_family(tiny, name, device):
    await check_alone_and_among_16(tiny(name), device)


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
    prompts = [oracle.tokenizer.encode(TEXT * repeats + "One day") for repeats in (0, 1, 10, 30)]
    with (
        serve(smollm2, "cuda", precision, max_context=2048) as server,
        Client(server.url) as client,
    ):
        streams = [
            client.stream(p, temperature=0, max_tokens=256, ignore_eos=True) for p in prompts
        ]
        outputs = [[i for chunk in stream for i in chunk.token_ids] for stream in streams]
    regrets = np.concatenate([*map(oracle.regrets, prompts, outputs)])
    print(
        f"{precision}: {(regrets == 0).sum()} of {regrets.size} equal; regret {regrets.max():.3f}"
    )
    assert (regrets == 0).mean() >= agreement
    assert regrets.max() <= regret
