"""The family that differs most from Llama, on a real tritonserver."""

import asyncio

from genloop import AsyncClient
from tests.support.agreement import TEXT, streamed
from tests.support.families import save_variant
from tests.support.oracle import Oracle
from tests.support.serving import serve


async def test_gemma4_streams_equal_transformers(device, tmp_path):
    """Its caches differ in size, and the prompts share their starts through the prefix cache."""
    save_variant("gemma4-vision", tmp_path)
    prompts = [(TEXT * 2)[:size] for size in (300, 5, 100, 330)]
    options = {"temperature": 0, "max_tokens": 16}
    with serve(tmp_path, device, frontends=1, cache_memory=1 << 28) as server:
        async with AsyncClient(server.url) as client:
            first = await streamed(client, 0, prompts[0], **options)
            later = await asyncio.gather(*(streamed(client, 0, p, **options) for p in prompts[1:]))
    oracle = Oracle(tmp_path)
    for prompt, (tokens, _) in zip(prompts, [first, *later], strict=True):
        oracle.check_greedy(device, oracle.tokenizer.encode(prompt), tokens, 16)
