"""What the release exported still loads, and gives transformers' tokens."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.grpc as triton

from genloop import Client
from tests.released.repositories import ARCHIVE, RELEASE, genloop, recorded
from tests.support.serving import infer, tensors
from tests.unit.test_kernel_matching import check_reference

COMPLETION, CHAT = recorded("answers")["completion"], recorded("answers")["chat"]
GREEDY = {"temperature": 0, "max_tokens": len(COMPLETION["token_ids"])}
CPU_MODELS = [
    *("bls", "in_process", "trtllm", "drafted", "int8_drafted", "standard", "attached"),
    *("bundled", "bundled_trtllm", "bundled_caller"),
]
MODELS = [
    *(("cpu", name) for name in CPU_MODELS),
    *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("bls", "in_process")),
]


def test_the_archive_is_the_one_that_the_release_wrote():
    """If a test here fails, mend the code. An archive made again would hide the break."""
    digest = hashlib.sha256((RELEASE / ARCHIVE).read_bytes()).hexdigest()
    assert digest == "5803c2031ae83cc768944d1de7821836ccf859db177b0f747df4269abddf4f09"


@pytest.mark.parametrize(("device", "model"), MODELS)
def test_each_export_gives_the_recorded_tokens(server, model):
    messages = [{"role": "user", "content": CHAT["prompt"]}]
    with Client(server.url, model=model) as client:
        completion = client.generate(COMPLETION["prompt"], **GREEDY)
        chat = client.chat(messages, **GREEDY)
        # These share steps, and find their prompt in the prefix cache.
        streams = [client.stream(COMPLETION["prompt_ids"], **GREEDY) for _ in range(4)]
        streamed = [[token for chunk in stream for token in chunk.token_ids] for stream in streams]
    assert (completion.token_ids, completion.text) == (COMPLETION["token_ids"], COMPLETION["text"])
    assert (chat.token_ids, chat.text) == (CHAT["token_ids"], CHAT["text"])
    assert streamed == [COMPLETION["token_ids"]] * 4


def test_the_fused_kernels_read_a_released_graph_rightly(released):
    graph = released / "cuda/bls_step/1/model.onnx"
    check_reference(graph, released / "checkpoints/main", tolerance=0.01)


@pytest.mark.parametrize("model", ["drafted", "int8_drafted"])
def test_the_draft_model_is_used(cpu_server, model):
    with Client(cpu_server.url, model=model) as client:
        client.generate(COMPLETION["prompt"], **GREEDY)
    [answer] = infer(cpu_server, model=model, describe=True)
    assert json.loads(answer["text_output"][0])["drafted_tokens"] > 0


def test_a_plain_client_of_the_trtllm_dialect(cpu_server):
    [answer] = infer(
        cpu_server,
        model="trtllm",
        text_input=np.array([[COMPLETION["prompt"]]], object),
        max_tokens=[[GREEDY["max_tokens"]]],
    )
    assert answer["text_output"] == [COMPLETION["text"].encode()]


def test_the_step_protocol(server, device):
    """A user's own caller: it claims the cache, fills a block, copies it, and decodes in both."""
    prompt, expected = COMPLETION["prompt_ids"], COMPLETION["token_ids"]
    with triton.InferenceServerClient(server.url) as client:

        def call(**inputs):
            return client.infer("unclaimed_step", tensors(**inputs), request_id="caller/0:nonce")

        capacity = json.loads(call(describe=True).as_numpy("capacity")[0])
        released = recorded("replies")["capacity"]
        assert released.keys() <= capacity.keys()
        for name in ("max_context", "max_streams", "vocabulary"):
            assert capacity[name] == released[name]

        # A span is its start, its token count, how many logits it wants, and then its blocks.
        result = call(input_ids=prompt, spans=[[0, len(prompt), 1, 0, -1]])
        logits = result.as_numpy("logits")
        assert logits.dtype == (np.float16 if device == "cuda" else np.float32)
        assert logits.argmax(1).tolist() == expected[:1]
        assert result.as_numpy("seconds")[0] > 0

        logits = call(
            input_ids=expected[:3] + expected[:1],
            spans=[[len(prompt), 3, 3, 1], [len(prompt), 1, 1, 0]],
            copies=[[0, 1, len(prompt)]],
        ).as_numpy("logits")
        assert logits.argmax(1).tolist() == expected[1:4] + expected[1:2]


def test_the_toolkits_examples(server, device):
    # CuPy compiles for a callee's first request, which can outlast the released cascade's timeout.
    for callee in ("cascade_small", "cascade_large"):
        infer(server, model=callee, features=np.ones((1, 4), np.float32))
    for features, model in (([9, 0, 0, 0], b"cascade_small"), ([1, 0, 0, 0], b"cascade_large")):
        [answer] = infer(server, model="cascade", features=np.array(features, np.float32))
        assert (answer["model"], np.argmax(answer["probabilities"])) == ([model], 0)
    answers = infer(server, model="pipeline", signal=np.array([1, 2, 9], np.float32))
    assert answers == [{"peak": [5.0], "arrived_on_gpu": [device == "cuda"]}]
    frames = [{"frame": list(range(i, i + 8))} for i in range(5)]
    assert infer(server, model="counter", frames=5) == frames


@pytest.mark.parametrize(("folder", "models"), [("cpu", CPU_MODELS), ("cuda", ["bls"])])
def test_doctor_reads_the_repository(released, folder, models):
    lines = genloop("doctor", released / folder).partition("Repository")[2].splitlines()
    approved = {line.split()[1] for line in lines if line.split()[:1] == ["ok"]}
    assert approved >= set(models)


RELEASED_CLIENT = """
import json, sys
packages, url, model, prompt = sys.argv[1:]
sys.path.insert(0, packages)
import genloop
from genloop.client.inspection import describe, probe
assert genloop.__file__.startswith(packages)

with genloop.Client(url, model=model) as client:
    answer = client.generate(prompt, temperature=0, max_tokens=8, n=2, logprobs=2)
    try:
        client.generate(prompt, top_p=2)
    except genloop.InvalidRequestError:
        probe(url, model, 60)
        describe(url, model)
        print(json.dumps([[entry.token_id for entry in each.logprobs]
                          for each in (answer, *answer.alternatives)]))
"""


@pytest.mark.parametrize("model", ["bls", "trtllm"])
def test_the_released_client_understands_the_present_model(released, cpu_server, model):
    packages = released / "cpu/bundled/1/packages"
    arguments = [packages, cpu_server.url, model, COMPLETION["prompt"]]
    output = subprocess.check_output([sys.executable, "-c", RELEASED_CLIENT, *arguments])
    assert json.loads(output) == [COMPLETION["token_ids"]] * 2


def test_a_genloop_that_writes_a_later_format_reads_this_one(released, monkeypatch):
    monkeypatch.setattr("genloop.protocol.manifest.FORMAT_VERSION", 7)
    assert "bls calls bls_step" in genloop("doctor", released / "cpu")
