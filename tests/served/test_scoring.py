"""Prompt logprobs and cached tokens through Triton, against transformers."""

import json

import numpy as np
import pytest

from genloop import Client
from tests.support.oracle import Oracle
from tests.support.serving import infer, metric


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny())


def prompt_of(length, seed):
    return np.random.default_rng(seed).integers(10, 250, length).tolist()


@pytest.mark.parametrize("placement", ["server", "dlpack_server"])
def test_a_cached_prompt_of_several_chunks_has_transformers_scores(
    request, placement, oracle, device
):
    server, prompt = request.getfixturevalue(placement), prompt_of(700, 1)
    options = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
    with Client(server.url) as client:
        cold, warm = (client.generate(prompt, **options) for _ in range(2))
        whole = client.generate(prompt, prompt_logprobs=3, n=2, **options)
        chunks = list(client.stream(prompt, prompt_logprobs=0, max_tokens=0))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 699)
    assert cold.prompt_logprobs is None
    for each in (whole, *whole.alternatives):
        oracle.check_scores(device, prompt, each.prompt_logprobs)
        oracle.check_greedy(device, prompt, each.token_ids, 3)
        assert {len(score.top) for score in each.prompt_logprobs[1:]} == {3}
        assert each.num_cached_tokens == 0
    oracle.check_scores(device, prompt, [s for chunk in chunks for s in chunk.prompt_logprobs])
    assert sum(chunk.num_output_tokens for chunk in chunks) == 0
    assert chunks[-1].finish_reason == "length"
    assert device == "cpu" or metric(server, "genloop_host_fallbacks_total") == 0


def test_the_tensors_have_the_shape_of_vllm(server, oracle):
    prompt = prompt_of(40, 2)
    flags = {"return_num_cached_tokens": True, "exclude_input_in_output": True}
    asked = {"input_ids": prompt, "max_tokens": 0, **flags}
    [scored] = infer(server, sampling_parameters={"prompt_logprobs": 1}, **asked)
    first, second, *_ = positions = json.loads(scored.pop("prompt_logprobs")[0])
    assert scored == {"text_output": [b""], "num_cached_tokens": [0]}
    assert (first, len(positions), next(iter(second))) == (None, 40, str(prompt[1]))
    assert second[str(prompt[1])].keys() >= {"logprob", "rank", "decoded_token"}
    assert min(entry["rank"] for entry in second.values()) == 1
    assert infer(server, **asked) == [{"text_output": [b""], "num_cached_tokens": [39]}]
    [refusal] = infer(server, ["text_output"], {"prompt_logprobs": 1}, **asked)
    assert "prompt_logprobs needs the output of that name" in refusal
