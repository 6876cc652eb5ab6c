"""/v1/messages, through the anthropic package, on a model whose answers the tests script."""

import itertools
from typing import Literal

import pydantic
import pytest

from tests.support.routes import CALL, KEY, SCHEMA, THOUGHT, events_of, loop_tokens, saying

anthropic = pytest.importorskip("anthropic")

WEATHER = {"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}
HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": "genloop", "messages": HI, "max_tokens": 300}
NO_THINKING = {"thinking": {"type": "disabled"}}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


def connect(base, **key):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=base, max_retries=0, http_client=direct, **key)


@pytest.fixture
def api(routes):
    with connect(routes, api_key=KEY) as client:
        yield client


def both_ways(api, **call):
    """The whole answer, which the one that the streaming helper builds must equal."""
    whole = api.messages.create(**ASK | call)
    anthropic.types.Message.model_validate(whole.to_dict())
    with api.messages.stream(**ASK | call) as stream:
        streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole)
    return whole


def summary(message):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    blocks = [(block.type, getattr(block, keys[block.type])) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message)


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_thinking_and_text_are_blocks_and_the_usage_shows_cache_reads(api):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    call = {"system": system, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    script = saying(f"{THOUGHT}Hello, 語\u2028!")
    message = both_ways(api, **call, metadata={"user_id": "a"}, extra_body=script)
    blocks = [("thinking", "Let me see."), ("text", "Hello, 語\u2028!")]
    count = api.messages.count_tokens(model="genloop", messages=HI, **call).input_tokens
    assert summary(message) == (blocks, "end_turn", None, count)
    assert message._request_id.startswith("req_")
    with api.messages.stream(**ASK, **call, extra_body=script) as stream:
        assert "".join(stream.text_stream) == "Hello, 語\u2028!"
        usage = stream.get_final_message().usage
    assert usage.cache_read_input_tokens >= 16
    assert usage.input_tokens == count - usage.cache_read_input_tokens
    hidden = both_ways(api, thinking={"type": "adaptive", "display": "omitted"}, extra_body=script)
    assert summary(hidden)[0] == blocks[1:]
    off = api.messages.count_tokens(model="genloop", messages=HI, **call | NO_THINKING)
    assert off.input_tokens != count


def test_a_stream_has_every_event_in_order(routes):
    body = ASK | {"tools": [WEATHER]} | saying(f"{THOUGHT}Looking.{CALL}{CALL}")
    events = events_of(f"{routes}/v1/messages?beta=true", body)
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    kinds = ((e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in events)

    def block(index, *deltas):
        return [(kind, index) for kind in ("content_block_start", *deltas, "content_block_stop")]

    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        ("message_start", None),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta"),
        *block(3, "input_json_delta"),
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_a_tool_loop_gives_the_model_the_prompt_that_chat_completions_would(api, routes):
    first = both_ways(api, tools=[WEATHER], extra_body=saying(THOUGHT + CALL))
    call = first.content[-1]
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "is_error": True}
    result["content"] = [{"type": "text", "text": "{{ rain }}"}]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    system = [{"type": "text", "text": text} for text in ("First.", "Second.")]
    loop = {"system": system, "messages": [*HI, *turns], "tools": [WEATHER]}
    second = both_ways(api, **loop, extra_body=saying("It rains."))
    length = loop_tokens(routes, call.id, "Error: {{ rain }}")
    assert summary(second) == ([("text", "It rains.")], "end_turn", None, length)
    assert api.messages.count_tokens(model="genloop", **loop).input_tokens == length


def test_the_sdks_tool_runner_does_without_a_stored_thread(api):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells it."""
        cities.append(city)
        return "rain" * 50

    call = ASK | {"tools": [weather], "extra_body": saying(CALL), "max_iterations": 2}
    first, second = api.beta.messages.tool_runner(**call)
    assert cities[0] == "Oslo"
    assert prompt_tokens(second) > prompt_tokens(first) + len("rain" * 50)


def test_a_format_and_a_forced_call_hold_a_random_model_to_their_schemas(api):
    parsed = api.messages.parse(**ASK, **NO_THINKING, output_format=Place).parsed_output
    assert parsed.city in ("Oslo", "Rome")
    for choice, tools in (
        ({"type": "any"}, [WEATHER]),
        ({"type": "tool", "name": "weather"}, [WEATHER | {"name": "other"}, WEATHER]),
    ):
        choice["disable_parallel_tool_use"] = True
        message = api.messages.create(**ASK, **NO_THINKING, tools=tools, tool_choice=choice)
        [call] = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "weather")
        assert call.input["city"] in ("Oslo", "Rome")


def test_each_way_of_ending_is_named(api):
    stopped = both_ways(api, stop_sequences=["three", "END"], extra_body=saying("one EN twoENDs"))
    assert summary(stopped)[:3] == ([("text", "one EN two")], "stop_sequence", "END")
    cut = both_ways(api, max_tokens=3, stop_sequences=["END"], extra_body=saying("aEND"))
    assert summary(cut)[:3] == ([("text", "aEN")], "max_tokens", None)
    assert summary(both_ways(api, extra_body=saying("")))[:2] == ([], "end_turn")
    call = ASK | {"tools": [WEATHER], "extra_body": saying(CALL)}
    call["max_tokens"] = api.messages.create(**call).usage.output_tokens - 8
    assert summary(api.messages.create(**call))[:2] == ([("tool_use", {})], "max_tokens")


def test_a_prefill_is_continued(api):
    def answer(prefill):
        messages = [*HI, {"role": "assistant", "content": prefill}]
        return both_ways(api, messages=messages, extra_body=saying(" is blue."))

    short, longer = answer("The"), answer("The sky")
    assert summary(longer)[0] == [("text", " is blue.")]
    assert prompt_tokens(longer) - prompt_tokens(short) == len(" sky")
    assert summary(answer("")) == summary(both_ways(api, extra_body=saying(" is blue.")))


def test_errors_have_anthropics_body(api, routes):
    with connect(routes, auth_token=KEY) as bearer:
        assert bearer.messages.count_tokens(model="genloop", messages=HI).input_tokens
    with (
        connect(routes, api_key="wrong") as stranger,
        pytest.raises(anthropic.AuthenticationError) as refusal,
    ):
        stranger.messages.create(**ASK)
    error = {"type": "authentication_error", "message": "The API key is missing or wrong."}
    error["details"] = {"error_code": "invalid_api_key"}
    assert refusal.value.body == {"type": "error", "error": error}
    with pytest.raises(anthropic.NotFoundError, match=r"has: genloop.*not_found_error"):
        api.messages.create(**ASK | {"model": "other"})
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        api.messages.batches.list()
    failing = saying("a" * 400, fail_at=250)
    with pytest.raises(anthropic.InternalServerError, match=r"(?=.*api_error).*far enough"):
        api.messages.create(**ASK, extra_body=failing)
    with pytest.raises(anthropic.APIStatusError, match=r"(?=.*api_error).*far enough"):
        list(api.messages.create(**ASK, stream=True, extra_body=failing))


def test_the_models_are_listed_in_anthropics_form(api):
    [model] = api.models.list()
    anthropic.types.ModelInfo.model_validate(model.to_dict())
    assert api.models.retrieve("genloop") == model


def said(role, **block):
    return {"messages": [{"role": role, "content": [block]}]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (said("user", type="image", source={}), r"messages\[0\].content\[0\].type = .+image"),
        (said("user", type="tool_result", tool_use_id="a", content=[{"type": "image"}]), "image"),
        (said("user", type="tool_use", id="a", name="b", input={}), "cannot hold tool_use"),
        (said("assistant", type="tool_use", id="a", name="b", input={}), "needs its tool_result"),
        (said("tool", type="text", text="a"), r"messages\[0\].role"),
        ({"messages": []}, "length >= 1"),
        ({"messages": [{"role": "user", "content": "a" * 5000}]}, "limit is"),
        ({"tools": [{"name": "a", "type": "web_search_20250305"}]}, "no built-in tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "needs a name"),
        ({"mcp_servers": [{}]}, "no built-in tools"),
        ({"stop_sequence": ["a"]}, "did you mean stop_sequences"),
        ({"stop_sequences": ["a"] * 100}, "strings in stop_sequences is 100"),
        ({"stop_sequences": ["a"] * 5000}, "stop_sequences has 5000"),
        ({"output_config": {"effort": "hgih"}}, "output_config.effort must be one of"),
        ({"output_config": {"efort": "high"}}, "output_config.efort.*did you mean effort"),
        ({"output_format": {"type": "json_schema"}}, "output_format must have"),
        ({"temperature": -1}, "temperature must be"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(api, body, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refusal:
        api.messages.create(**ASK, stream=True, extra_body=body)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
