"""No speed-up but quantization may change the tokens."""

import asyncio

import numpy as np
import pytest

from genloop import AsyncClient, Client, SetupError
from genloop.client.inspection import describe
from genloop.launcher.launch import launch
from genloop.launcher.served import Served
from genloop.protocol.settings import Settings
from tests.served.test_doctor import doctor
from tests.support.agreement import TEXT, check_alone_and_among_16
from tests.support.graphs import write_graph
from tests.support.oracle import Oracle
from tests.support.serving import export, installation, logged_errors, serve, serve_stock


def reused(server):
    return describe(server.url, "genloop").reused_tokens


async def test_in_process(tiny, device):
    with serve(tiny(), device, in_process=True) as server:
        await check_alone_and_among_16(server, tiny(), device)
        assert describe(server.url, "genloop").step_model is None
        assert logged_errors(server) == []


async def test_an_in_process_export_on_a_stock_server(tiny, tmp_path, device):
    repository = export(tiny("gpt2"), tmp_path / "models", device, in_process=True, profile=True)
    assert [path.name for path in repository.iterdir()] == ["genloop"]
    with serve_stock(repository) as server:
        await check_alone_and_among_16(server, tiny("gpt2"), device)
        assert doctor(repository, "--url", server.url)[0] == 0
        assert min(describe(server.url, "genloop").seconds.values()) > 0


async def test_an_onnx_file_in_process(tiny, tmp_path, device):
    graph = write_graph(tiny(), "optimum", tmp_path / "model.onnx", device)
    served = Served(str(graph), Settings(in_process=True), device, tokenizer=str(tiny()))
    with launch(served, installation()) as (server, _):
        await check_alone_and_among_16(server, tiny(), device)


async def test_a_shared_start_and_an_earlier_turn_are_not_computed_again(server, tiny, device):
    oracle, chance = Oracle(tiny()), np.random.default_rng(4)
    system = chance.integers(256, size=600).tolist()
    prompts = [[*system, first, *chance.integers(256, size=20).tolist()] for first in range(6)]
    options = {"temperature": 0, "max_tokens": 12}
    async with AsyncClient(server.url) as client:
        before = reused(server)
        answers = await asyncio.gather(*(client.generate(p, **options) for p in prompts))
        # A step's last few tokens are not worth waiting for.
        assert reused(server) - before > 5 * (600 - 16)

        before, turn = reused(server), prompts[0] + answers[0].token_ids
        prompts.append([*turn, 1, 2, 3])
        answers.append(await client.generate(prompts[-1], **options))
        assert reused(server) - before >= len(turn) - 1
    for prompt, answer in zip(prompts, answers, strict=True):
        oracle.check_greedy(device, prompt, answer.token_ids, 12)


def test_the_prefix_cache_can_be_switched_off(tiny):
    with serve(tiny(), "cpu", prefix_cache=False) as server, Client(server.url) as client:
        assert client.generate(TEXT, seed=1) == client.generate(TEXT, seed=1)
        assert reused(server) == 0


@pytest.mark.parametrize(
    ("quantization", "agreement"), [("int8", 0.9), ("fp8", 0.85), ("int4", 0.6)]
)
def test_quantized_smollm2_mostly_agrees(smollm2, device, quantization, agreement):
    if (quantization, device) == ("fp8", "cpu"):
        with (
            pytest.raises(SetupError, match="fp8 needs --device cuda"),
            serve(smollm2, device, quantization=quantization),
        ):
            pass
        return
    oracle = Oracle(smollm2)
    starts = ("Once upon a time", "def fibonacci(n):", "The three laws of motion", TEXT)
    prompts = [oracle.tokenizer.encode(text) for text in starts]
    with serve(smollm2, device, quantization=quantization) as server, Client(server.url) as client:
        options = {"temperature": 0, "max_tokens": 128, "ignore_eos": True}
        streams = [client.stream(prompt, **options) for prompt in prompts]
        outputs = [[i for chunk in stream for i in chunk.token_ids] for stream in streams]
    regrets = np.concatenate([*map(oracle.regrets, prompts, outputs)])
    print(f"{quantization} on {device}: {(regrets == 0).sum()} of {regrets.size} equal", end="; ")
    print(f"regret {regrets.max():.3f}")
    assert (regrets == 0).mean() >= agreement
