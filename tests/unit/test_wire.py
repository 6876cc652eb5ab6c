import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genloop import InvalidRequestError
from genloop.client.exchange import SamplingOptions
from genloop.errors import SetupError, tag, untag
from genloop.request import Options, Request
from genloop.wire import options, vllm
from genloop.wire.tensor import NUMPY_TYPES


def arrays(**inputs):
    def array(name, value):
        values = value if isinstance(value, list) else [value]
        values = [json.dumps(v) if isinstance(v, dict) else v for v in values]
        values = [v.encode() if isinstance(v, str) else v for v in values]
        return np.array(values, NUMPY_TYPES[vllm.INPUTS[name].dtype])

    return {name: array(name, value) for name, value in inputs.items() if value is not None}


def decode(parameters=None, text_input="a", **inputs):
    return vllm.decode_request(
        arrays(text_input=text_input, **inputs), json.dumps(parameters or {})
    )


def test_defaults():
    assert decode() == Request("a", Options(), streaming=False, echo_prompt=True)
    assert decode(stream=True) == Request("a", Options(), streaming=True, echo_prompt=False)
    assert decode(text_input=None, input_ids=[4, 5]).prompt == [4, 5]
    assert decode(text_input=None, cancel="key") == vllm.Cancel("key")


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
        ({"top_p": 0}, "top_p must be above 0"),
        ({"temperature": "inf"}, "temperature must be from 0"),
        ({"max_tokens": 0}, "max_tokens must be from 1"),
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
        ({"n": 2}, "n = 2 is not supported"),
        ({"logprobs": 0}, "logprobs = 0 is not supported"),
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
        ({"text_input": None}, "exactly one of text_input and input_ids"),
        ({"input_ids": [1]}, "exactly one of text_input and input_ids"),
        ({"text_input": b"a\xff"}, "text_input is not valid UTF-8 at byte 1"),
        ({"return_logprobs": True}, "return_logprobs is not supported"),
        ({"bad_words": ["x"]}, "bad_words = .* is not supported"),
        ({"cancel_key": "1"}, "cancel_key must have 16 to 256"),
        ({"cancel": "k" * 16}, "cancel goes in a request of its own"),
    ],
    ids=str,
)
def test_a_bad_tensor_is_named(inputs, message):
    with pytest.raises(InvalidRequestError, match=message):
        decode(**inputs)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)
NAMES = st.sampled_from([*options.TYPES, *options.UNSUPPORTED, "stream", "stop_words", "\ud800"])


@given(st.dictionaries(NAMES, JSON, max_size=2))
def test_any_json_is_understood_or_refused(given):
    with contextlib.suppress(InvalidRequestError):
        assert isinstance(decode(sampling_parameters=given), Request)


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
    assert vllm.wanted_outputs(arrays(**flags), requested) == wanted


def test_the_clients_take_every_option():
    assert list(SamplingOptions.__annotations__) == list(options.TYPES)


def test_an_error_keeps_its_kind_as_text():
    error = untag(f"in a log: {tag(SetupError('first'))}\nanother line")
    assert (type(error), str(error)) == (SetupError, "first")
    assert untag("[other] text") is None
