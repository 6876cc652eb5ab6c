import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays as any_array

from genloop import InvalidRequestError
from genloop.client.question import SamplingOptions
from genloop.dialects import options, trtllm, vllm
from genloop.dialects.inputs import Cancel
from genloop.protocol.errors import SetupError, tag, untag
from genloop.protocol.request import Options, Output, Request
from genloop.protocol.tensor import NUMPY_TYPES
from tests.support.work import calls_made


def arrays(dialect=vllm, **inputs):
    def array(name, value):
        values = value if isinstance(value, list) else [value]
        values = [json.dumps(v) if isinstance(v, dict) else v for v in values]
        values = [v.encode() if isinstance(v, str) else v for v in values]
        batch = [values] if dialect.MAX_BATCH else values
        return np.array(batch, NUMPY_TYPES[dialect.INPUTS[name].dtype])

    return {name: array(name, value) for name, value in inputs.items() if value is not None}


def decode(parameters=None, text_input="a", dialect=vllm, **inputs):
    tensors = arrays(dialect, text_input=text_input, **inputs)
    action, _ = dialect.decode(tensors, json.dumps(parameters or {}), dialect.OUTPUTS)
    return action[0] if isinstance(action, list) else action


def test_defaults():
    assert decode() == Request("a", Options(), streaming=False, echo_prompt=True)
    assert decode(stream=True) == Request("a", Options(), streaming=True, echo_prompt=False)
    assert decode(text_input=None, input_ids=[4, 5]).prompt == [4, 5]
    assert decode(text_input=None, cancel="key") == Cancel("key")


@pytest.mark.parametrize(
    ("loose", "clean"),
    [
        ({"max_tokens": "8", "temperature": "0.5"}, {"max_tokens": 8, "temperature": 0.5}),
        ({"max_tokens": 8.0, "temperature": 2}, {"max_tokens": 8, "temperature": 2.0}),
        ({"ignore_eos": "false", "skip_special_tokens": "False"}, {"skip_special_tokens": False}),
        ({"stop": "END"}, {"stop": ("END",)}),
        ({"stop": ["", "1"], "stop_token_ids": ["3"]}, {"stop": ("1",), "stop_token_ids": (3,)}),
        ({"stop": [""], "bad_words": [""], "seed": None, "n": 1, "logprobs": None}, {}),
        ({"seed": "-3", "top_k": -1}, {"seed": -3, "top_k": -1}),
        ({"seed": 2**64 - 1}, {"seed": 2**64 - 1}),
        ({"n": "2", "best_of": "2", "logprobs": "3"}, {"n": 2, "logprobs": 3}),
        ({"logprobs": False, "use_beam_search": "false", "length_penalty": "1.0"}, {}),
        ({"use_beam_search": True, "best_of": 4, "n": 2}, {"num_beams": 4, "n": 2}),
        ({"use_beam_search": "true", "n": 3}, {"num_beams": 3, "n": 3}),
        ({"num_beams": "2", "early_stopping": "true"}, {"num_beams": 2, "early_stopping": True}),
        ({"early_stopping": "never"}, {"early_stopping": "never"}),
        (
            {"logit_bias": {"5": "-2"}, "bad_words": "x"},
            {"logit_bias": {5: -2}, "bad_words": ("x",)},
        ),
        ({"top_p": 0, "logprobs": "True", "stop": []}, {"top_p": 0, "logprobs": 0}),
        ({"logit_bias": '{"5": 1}'}, {"logit_bias": {5: 1}}),
    ],
    ids=str,
)
def test_loose_options_mean_the_same_as_clean_ones(loose, clean):
    assert decode(sampling_parameters=loose).options == Options(**clean)
    assert decode(parameters=loose).options == Options(**clean)


def test_tensors_override_sampling_parameters_which_override_parameters():
    request = decode(
        {"max_tokens": 1, "top_k": 1, "seed": 1, "x-forwarded-for": "someone"},
        sampling_parameters={"max_tokens": 2, "top_k": 2, "stop": "a"},
        max_tokens=3,
        stop_words=["b"],
    )
    assert request.options == Options(max_tokens=3, top_k=2, seed=1, stop=("a", "b"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"top_p": 1.01}, "top_p must be from 0 to 1, not 1.01"),
        ({"top_p": float("nan")}, "top_p must be from 0 to 1, not nan"),
        ({"stop": [""] * 100000}, "stop has 100000 items; the limit is 64"),
        ({"stop_words": [""] * 100000}, "stop has 100000 items; the limit is 64"),
        ({"bad_words": [1] * 5000}, "bad_words has 5000 items; the limit is 1024"),
        ({"logit_bias": json.dumps(dict.fromkeys(range(5000)))}, "logit_bias has 5000 items"),
        ({"temperature": "inf"}, "temperature must be from 0"),
        ({"max_tokens": -1}, "max_tokens must be from 0"),
        ({"max_tokens": 1.5}, "max_tokens must be a whole number, not 1.5"),
        ({"max_tokens": True}, "max_tokens must be a whole number"),
        ({"min_tokens": 17}, r"min_tokens \(17\) must not exceed max_tokens \(16\)"),
        ({"repetition_penalty": 0}, "repetition_penalty must be from"),
        ({"seed": 2**64}, "seed must be from"),
        ({"ignore_eos": "maybe"}, "ignore_eos must be true or false"),
        ({"stop": [1]}, "stop must be a string or a list of strings"),
        ({"stop": ["x"] * 65}, "stop is 65; the limit is 64"),
        ({"stop": "x" * 1025}, "stop string is 1025; the limit is 1024"),
        ({"temprature": 1}, "'temprature' is not an option; did you mean temperature"),
        ({"n": 129}, "n must be from 1 to 128"),
        ({"early_stopping": "soon"}, 'early_stopping must be true, false or "never"'),
        ({"n": 2, "best_of": 3}, "best_of = 3 is not supported"),
        ({"logprobs": 21}, "logprobs must be from 0 to 20"),
        ({"prompt_logprobs": -1}, "prompt_logprobs must be from 0 to 20"),
        ({"logit_bias": {"a": 1}}, "logit_bias must be an object of token ids and numbers"),
        ({"logit_bias": {"1": float("nan")}}, "logit_bias must be from -100 to 100"),
        ({"bad_words": ["\ud800"]}, "bad_words must be a string"),
        ("{", "sampling_parameters is not valid JSON"),
        ("[" * 10**5, "sampling_parameters is not valid JSON"),
        ("[]", "sampling_parameters must be a JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_option_is_named_with_its_limit(given, message):
    with pytest.raises(InvalidRequestError, match=message):
        decode(sampling_parameters=given)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"text_input": None}, "exactly one of text_input, input_ids and messages"),
        ({"input_ids": [1]}, "exactly one of text_input, input_ids and messages"),
        ({"text_input": b"a\xff"}, "text_input is not valid UTF-8 at byte 1"),
        ({"chat_template_kwargs": "{}"}, "chat_template_kwargs needs messages"),
        ({"dialect": trtllm, "beam_width": 0}, "num_beams must be from 1 to 32"),
        ({"cancel_key": "1"}, "cancel_key must have 16 to 256"),
        ({"cancel": "k" * 16}, "cancel goes in a request of its own"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named(inputs, message):
    with pytest.raises(InvalidRequestError, match=message):
        decode(**inputs)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)
NAMES = st.sampled_from(
    [*options.TYPES, *options.UNSUPPORTED, "stream", "stop_words", "best_of", "\ud800"]
)


DIALECTS = st.sampled_from([vllm, trtllm])


@given(st.dictionaries(NAMES, JSON, max_size=2), DIALECTS)
def test_any_json_is_understood_or_refused(given, dialect):
    for way in ("sampling_parameters", "parameters"):
        with contextlib.suppress(InvalidRequestError):
            assert isinstance(decode(dialect=dialect, **{way: given}), Request)


@given(st.lists(st.fixed_dictionaries({"role": st.just("user") | JSON, "content": JSON}) | JSON))
def test_any_messages_are_understood_or_refused(messages):
    with contextlib.suppress(InvalidRequestError):
        chat = decode(text_input=None, messages=json.dumps(messages)).prompt
        assert all(isinstance(message["content"], str) for message in chat.messages)


@given(st.data(), DIALECTS)
def test_any_tensors_that_triton_lets_through_are_understood_or_refused(data, dialect):
    tensors = arrays(dialect, text_input="a")
    for name in data.draw(st.sets(st.sampled_from(list(dialect.INPUTS)), max_size=4)):
        dtype, dims = dialect.INPUTS[name]
        size = 1 if dims == (1,) else data.draw(st.integers(0, 3))
        shape = (1, size) if dialect.MAX_BATCH else (size,)
        elements = st.binary(max_size=4) if dtype == "STRING" else None
        tensors[name] = data.draw(any_array(NUMPY_TYPES[dtype], shape, elements=elements))
    with contextlib.suppress(InvalidRequestError):
        assert dialect.decode(tensors, "{}", dialect.OUTPUTS).action


@pytest.mark.parametrize(
    ("inputs", "clean"),
    [
        ({}, {"temperature": 0, "top_k": 1}),
        (
            {"top_k": 5, "beam_width": 3, "length_penalty": 2},
            {"top_k": 5, "num_beams": 3, "length_penalty": 2},
        ),
        ({"top_k": 1, "top_p": 0, "beam_width": 1, "pad_id": 2}, {"temperature": 0, "top_k": 1}),
        ({"top_k": 5, "top_p": 0, "stop_words": [""], "bad_words": [""]}, {"top_k": 5}),
        (
            {"top_p": 0.5, "random_seed": 3, "min_length": 2},
            {"top_p": 0.5, "seed": 3, "min_tokens": 2},
        ),
        ({"top_p": 1, "random_seed": 3, "seed": 4, "num_return_sequences": 2}, {"seed": 4, "n": 2}),
    ],
    ids=str,
)
def test_the_meanings_of_tensorrt_llm(inputs, clean):
    expected = Request("a", Options(include_stop_str_in_output=True, **clean))
    assert decode(dialect=trtllm, **inputs) == expected


@pytest.mark.parametrize(
    ("flags", "requested", "wanted"),
    [
        ({}, vllm.OUTPUTS, ["text_output"]),
        ({"return_token_ids": False}, vllm.OUTPUTS, ["text_output"]),
        ({"return_token_ids": True}, vllm.OUTPUTS, ["text_output", "token_ids"]),
        ({"return_token_ids": True}, ["text_output"], ["text_output"]),
        ({}, ["token_ids"], ["token_ids"]),
    ],
)
def test_only_requested_outputs_are_built(flags, requested, wanted):
    _, reply = vllm.decode(arrays(text_input="a", **flags), "{}", requested)
    assert list(reply.encode(Output("", np.ones(1, np.int32), 1, None), is_last=True)) == wanted


def test_a_top_p_tensor_of_0_is_unset_where_the_option_is_greedy():
    assert decode(dialect=trtllm, sampling_parameters={"top_p": 0}).options.greedy
    assert not decode(dialect=trtllm, sampling_parameters={}, top_p=0).options.greedy


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_batch_parses_what_its_rows_share_once(as_tensor):
    large = {
        "structured_outputs": json.dumps({"choice": [str(i) for i in range(5000)]}),
        "bad_words": [str(i) for i in range(1000)],
        **dict.fromkeys(map(str, range(5000))),
    }
    row = arrays(trtllm, text_input="a", sampling_parameters=large if as_tensor else None)
    batch = {name: np.repeat(array, 128, axis=0) for name, array in row.items()}
    arguments = batch, json.dumps({} if as_tensor else large), trtllm.OUTPUTS
    assert calls_made(trtllm.decode, *arguments) < 50_000
    first, *_, last = trtllm.decode(*arguments).action
    assert len(last.options.bad_words) == 1000
    assert last.options.structured_outputs is first.options.structured_outputs


def test_the_rows_of_a_batch_keep_their_own_options():
    given = [[b'{"seed": 1, "top_k": 3}'], [b'{"seed": 2}'], [b'{"seed": true}']]
    batch = {
        "text_input": np.full((3, 1), b"a", object),
        "sampling_parameters": np.array(given, object),
    }
    requests, _ = trtllm.decode({k: v[:2] for k, v in batch.items()}, "{}", trtllm.OUTPUTS)
    assert [r.options for r in requests] == [Options(seed=1, top_k=3), Options(seed=2)]
    with pytest.raises(InvalidRequestError, match="seed must be a whole number"):
        trtllm.decode(batch, "{}", trtllm.OUTPUTS)


@pytest.mark.parametrize(
    ("name", "item", "width", "message"),
    [
        ("input_ids", np.int32(1), 1 << 20, "134217728 items in all"),
        ("stop", np.array(b"", object), 4096, "524288 items in all"),
        ("text_input", np.array(b"a" * (1 << 20), object), 1, "134217728 bytes in all"),
    ],
    ids=["ids", "strings", "bytes"],
)
def test_a_batch_has_limits_as_a_whole(name, item, width, message):
    with pytest.raises(InvalidRequestError, match=message):
        trtllm.decode({name: np.broadcast_to(item, (128, width))}, "{}", trtllm.OUTPUTS)


def test_the_clients_take_every_option():
    assert list(SamplingOptions.__annotations__) == [*options.TYPES, "schema"]


def test_an_error_keeps_its_kind_as_text():
    error = untag(f"in a log: {tag(SetupError('first'))}\nanother line")
    assert (type(error), str(error)) == (SetupError, "first")
    assert untag("[other] text") is None
