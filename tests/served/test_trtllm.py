"""The trtllm dialect, as TensorRT-LLM's clients speak it."""

import json

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from genloop import Client
from genloop.dialects import trtllm
from genloop.protocol.tensor import NUMPY_TYPES
from tests.served.test_command import genloop
from tests.served.test_dialect import events
from tests.support.oracle import Oracle
from tests.support.serving import as_dict, logged_errors, plain_stream, post, serve


@pytest.fixture(scope="module")
def server(tiny, device):
    with serve(tiny(), device, dialect="trtllm") as running:
        yield running
        assert logged_errors(running) == []


@pytest.fixture(scope="module")
def greedy(server):
    with Client(server.url) as client:
        return client.generate("Hello", temperature=0, max_tokens=8)


def infer(server, outputs=None, text_input=("Hello",), **values):
    inputs = []
    for name, value in {"max_tokens": 8, **values}.items():
        row = value if isinstance(value, list) else [value]
        inputs.append(
            (name, np.array([row] * len(text_input), NUMPY_TYPES[trtllm.INPUTS[name][0]]))
        )
    inputs.append(("text_input", np.array(text_input, object)[:, None]))
    tensors = [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in inputs
    ]
    with plain_stream(server) as (client, results):
        requested = outputs and [*map(triton.InferRequestedOutput, outputs)]
        client.async_stream_infer("genloop", tensors, outputs=requested)
    return [as_dict(results.get()) for _ in range(results.qsize())]


def test_each_sequence_of_a_batch_has_its_prompts_scores(server, tiny, device):
    texts = ("Hello", "Goodbye")
    responses = infer(server, text_input=texts, max_tokens=0, return_prompt_logprobs=True)
    lengths = {
        each["batch_index"][0][0]: len(json.loads(each["prompt_logprobs"][0])) for each in responses
    }
    assert lengths == {0: 5, 1: 7}
    with Client(server.url) as client:
        result = client.generate([5, 6, 7, 8], prompt_logprobs=2, n=2)
    for each in (result, *result.alternatives):
        Oracle(tiny()).check_scores(device, [5, 6, 7, 8], each.prompt_logprobs)
        assert each.num_cached_tokens == 0


def test_it_is_greedy_by_default_and_echoes_only_on_request(server, greedy):
    indices = {"batch_index": [[0]], "sequence_index": [[0]]}
    assert infer(server) == [{"text_output": [greedy.text.encode()], **indices}]
    [echoed] = infer(server, exclude_input_in_output=False)
    assert echoed["text_output"] == [f"Hello{greedy.text}".encode()]


def test_a_stream_with_the_older_names_and_every_harmless_value(server, greedy):
    responses = infer(
        server,
        ["text_output"],
        **{"top_k": 1, "top_p": 0, "temperature": 1, "length_penalty": 1, "beam_width": 1},
        **{"random_seed": 42, "min_length": 1, "pad_id": 2, "stop_words": [""], "bad_words": [""]},
        stream=True,
    )
    assert b"".join(response["text_output"][0] for response in responses).decode() == greedy.text


def test_a_batch_of_prompts_with_two_sequences_each(server, tiny, device):
    flags = ("log_probs", "token_ids", "num_input_tokens", "num_output_tokens")
    prompts, oracle = ("a", "bcd"), Oracle(tiny())
    options = {"top_p": 1, "num_return_sequences": 2, "end_id": -1}
    responses = infer(server, None, prompts, **options, **{f"return_{f}": True for f in flags})
    places = [(r["batch_index"][0][0], r["sequence_index"][0][0]) for r in responses]
    assert sorted(places) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    for (row, _), response in zip(places, responses, strict=True):
        prompt, tokens = oracle.tokenizer.encode(prompts[row]), response["token_ids"]
        expected = oracle.logprobs(prompt, tokens)[np.arange(8), tokens]
        [[got]] = response["output_log_probs"]
        assert got == pytest.approx(expected, abs=1e-3 if device == "cpu" else 0.1)
        assert response["cum_log_probs"] == [[pytest.approx(sum(got), abs=1e-4)]]
        assert response["num_input_tokens"] + response["num_output_tokens"] == [[len(prompt)], [8]]


def test_the_stop_word_stays_and_end_id_ends(server, greedy):
    word = next(character for character in greedy.text if character.isascii())
    [stopped] = infer(server, stop_words=[word, ""])
    assert stopped["text_output"] == ["".join(greedy.text.partition(word)[:2]).encode()]
    [ended] = infer(server, end_id=greedy.token_ids[0], return_finish_reason=True)
    assert (ended["text_output"], ended["finish_reason"]) == ([b""], [b"stop"])


def test_beam_width_gives_the_best_beams(server):
    with Client(server.url) as client:
        expected = client.generate("Hello", max_tokens=8, num_beams=4, n=2, length_penalty=0.5)
    given = {"beam_width": 4, "length_penalty": 0.5, "return_token_ids": True}
    [best], both = infer(server, **given), infer(server, num_return_sequences=2, **given)
    assert best["token_ids"] == expected.token_ids
    by_index = {response["sequence_index"][0][0]: response["token_ids"] for response in both}
    assert by_index == {0: expected.token_ids, 1: expected.alternatives[0].token_ids}


def test_http(server, greedy):
    body = {
        "text_input": "Hello",
        "max_tokens": 8,
        "bad_words": "",
        "stop_words": [""],
        "pad_id": 2,
    }
    with post(server, "models/genloop/generate", body) as response:
        assert json.load(response)["text_output"] == greedy.text
    with post(server, "models/genloop/generate_stream", body | {"stream": True}) as response:
        assert "".join(event["text_output"] for event in events(response)) == greedy.text


def test_genloops_own_clients_and_commands_work_with_it(server, client, tmp_path):
    chunks = list(client.stream_chat([{"role": "user", "content": "a"}], n=2, max_tokens=3))
    assert sorted(chunk.index for chunk in chunks if chunk.finish_reason) == [0, 1]
    stream = client.stream("a", max_tokens=1000, ignore_eos=True)
    stream.cancel()
    assert list(stream)[-1].finish_reason == "cancelled"
    assert genloop("doctor", "--url", server.url).returncode == 0
    load = ("--concurrency=2", "--tokens-out=3", "--json", tmp_path / "b.json")
    assert genloop("bench", "--url", server.url, *load).returncode == 0
    assert json.loads((tmp_path / "b.json").read_text())[0]["output_tokens"] == 24


@pytest.mark.parametrize(
    ("kind", "guide", "start"),
    [
        ("json", "", b"{"),
        ("json_schema", '{"const": [1]}', b"[1]"),
        ("regex", "ab{2}", b"abb"),
        ("ebnf_grammar", 'root ::= "x" "y"', b"xy"),
    ],
)
def test_guided_decoding(server, kind, guide, start):
    [answer] = infer(server, guided_decoding_guide_type=kind, guided_decoding_guide=guide, end_id=5)
    assert answer["text_output"][0].startswith(start)


@pytest.mark.parametrize(
    ("kind", "guide", "cause"),
    [
        ("", "a", "guided_decoding_guide_type must be one of json, json_schema"),
        ("regex", "", "regex needs a guided_decoding_guide"),
        ("json", "{}", "json takes no guided_decoding_guide; json_schema does"),
    ],
)
def test_a_guide_must_fit_its_type(server, kind, guide, cause):
    [error] = infer(server, guided_decoding_guide_type=kind, guided_decoding_guide=guide)
    assert cause in error
