"""gpt-oss with MXFP4 experts, on a real tritonserver."""

import asyncio

from genloop import AsyncClient
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import Target
from genloop.protocol.settings import Settings
from genloop.repository.exports import export_repository
from tests.support.agreement import TEXT, streamed
from tests.support.experts import in_mxfp4, save_with_experts
from tests.support.oracle import Oracle
from tests.support.serving import serve_stock


async def test_streams_of_many_lengths_give_the_tokens_of_transformers(device, tmp_path):
    packed, dequantized = in_mxfp4(save_with_experts("gpt_oss", tmp_path / "saved"), tmp_path)
    limits = Limits(max_streams=6, max_context=512, cache_memory=64 << 20)
    target = Target(device, "fp16" if device == "cuda" else None)
    export_repository(packed, tmp_path / "models", Settings(limits=limits, frontends=1), target)
    prompts = [(TEXT * 2)[:size] for size in (1, 3, 11, 40, 130, 260, 300)]
    with serve_stock(tmp_path / "models") as server:
        async with AsyncClient(server.url) as client:
            answers = await asyncio.gather(
                *(streamed(client, 0, text, temperature=0, max_tokens=24) for text in prompts)
            )
    oracle = Oracle(dequantized)
    for text, (tokens, _) in zip(prompts, answers, strict=True):
        oracle.check_greedy(device, oracle.tokenizer.encode(text), tokens, 24)
