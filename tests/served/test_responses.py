"""/v1/responses, through the openai package, on a model whose answers the tests script."""

import itertools
import json
import math
import urllib.error

import pydantic
import pytest

from tests.support.routes import CALL, KEY, SCHEMA, THOUGHT, events_of, loop_tokens, saying

openai = pytest.importorskip("openai")

WEATHER = {"type": "function", "name": "weather", "description": "Tells it.", "parameters": SCHEMA}
ASK = {"model": "genloop", "input": "Hi"}


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(pattern="^(Oslo|Rome)$")


@pytest.fixture
def api(routes):
    direct = openai.DefaultHttpxClient(trust_env=False)
    base = f"{routes}/v1"
    with openai.OpenAI(base_url=base, api_key=KEY, max_retries=0, http_client=direct) as client:
        yield client


def valid(kind, data):
    """The SDK accepts whatever it is sent, so its schemas are checked here."""
    return pydantic.TypeAdapter(kind).validate_python(data)


def summary(response):
    return [
        (
            item.type,
            item.status,
            item.arguments if item.type == "function_call" else item.content[0].text,
        )
        for item in response.output
    ]


def test_reasoning_and_text_are_items_of_a_response_that_repeats_its_request(api):
    own = {"instructions": "Be brief.", "metadata": {"a": "b"}, "temperature": 0.5}
    script = f"{THOUGHT}Hello, 語\u2028!"
    response = api.responses.create(**ASK, **own, store=False, extra_body=saying(script))
    valid(openai.types.responses.Response, response.to_dict())
    assert summary(response) == [
        ("reasoning", "completed", "Let me see."),
        ("message", "completed", "Hello, 語\u2028!"),
    ]
    assert (response.status, response.output_text) == ("completed", "Hello, 語\u2028!")
    assert response.to_dict().items() >= own.items()
    usage = response.usage
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    counted = api.responses.input_tokens.count(**ASK, instructions="Be brief.")
    assert counted.input_tokens == usage.input_tokens == usage.total_tokens - usage.output_tokens
    again = api.responses.create(**ASK, **own, extra_body=saying("a")).usage
    assert again.input_tokens_details.cached_tokens >= 16


def test_a_stream_has_every_event_in_order_and_ends_as_the_whole_answer(api):
    call = {**ASK, "tools": [WEATHER], "extra_body": saying(f"{THOUGHT}Looking.{CALL}{CALL}")}
    events = list(api.responses.create(**call, stream=True))
    for event in events:
        valid(openai.types.responses.ResponseStreamEvent, event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    function = item("function_call_arguments.delta", "function_call_arguments.done")
    kinds = [
        kind.removeprefix("response.") for kind, _ in itertools.groupby(e.type for e in events)
    ]
    items = [*part("reasoning_text"), *part("output_text"), *function, *function]
    assert kinds == ["created", "in_progress", *items, "completed"]
    final = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
    for done, (_, _, text) in zip(final.output, summary(final), strict=True):
        deltas = [e.delta for e in events if e.type.endswith("delta") and e.item_id == done.id]
        assert "".join(deltas) == text
    assert len({done.call_id for done in final.output[2:]}) == 2
    with api.responses.stream(**call) as stream:
        assert summary(stream.get_final_response()) == summary(final)
    assert summary(api.responses.create(**call)) == summary(final)


def test_a_tool_loop_gives_the_model_the_prompt_that_chat_completions_would(api, routes):
    first = api.responses.create(**ASK, tools=[WEATHER], extra_body=saying(THOUGHT + CALL))
    call = first.output[-1]
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "{{ rain }}"}
    start = [
        {"role": "developer", "content": "Second."},
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    ]
    loop = {"input": [*start, *first.output, result], "instructions": "First.", "tools": [WEATHER]}
    second = api.responses.create(model="genloop", **loop, extra_body=saying("It rains."))
    assert second.output_text == "It rains."
    length = loop_tokens(routes, call.call_id, "{{ rain }}")
    assert second.usage.input_tokens == length
    assert api.responses.input_tokens.count(model="genloop", **loop).input_tokens == length


def test_a_format_and_a_forced_call_hold_a_random_model_to_their_schemas(api):
    plain = {**ASK, "reasoning": {"effort": "none"}, "max_output_tokens": 300}
    parsed = api.responses.parse(**plain, text_format=Place).output_parsed
    assert parsed.city in ("Oslo", "Rome")
    other = WEATHER | {"name": "other"}
    named = {"type": "function", "name": "weather"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        forced = {"tools": [other, WEATHER], "tool_choice": choice, "parallel_tool_calls": False}
        [call] = api.responses.create(**plain, **forced).output
        assert call.name == "weather"
        assert json.loads(call.arguments)["city"] in ("Oslo", "Rome")


def test_an_answer_that_is_cut_short_is_incomplete(api):
    call = {**ASK, "tools": [WEATHER], "extra_body": saying(CALL)}
    call["max_output_tokens"] = api.responses.create(**call).usage.output_tokens - 8
    *_, last = api.responses.create(**call, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, api.responses.create(**call)):
        assert response.incomplete_details.reason == "max_output_tokens"
        [(kind, status, arguments)] = summary(response)
        assert (kind, status) == ("function_call", "incomplete")
        assert arguments.startswith('{"city"')


def test_a_stream_that_fails_says_so_in_both_of_the_ways_that_clients_read(api, routes):
    failing = saying("a" * 400, fail_at=300)
    with pytest.raises(openai.APIError, match="far enough"):
        list(api.responses.create(**ASK, stream=True, extra_body=failing))
    *_, error, failed = events_of(f"{routes}/v1/responses", ASK | failing)
    for event in (error, failed):
        valid(openai.types.responses.ResponseStreamEvent, event)
    assert (error["type"], failed["response"]["status"]) == ("error", "failed")


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"store": True}, "store", "stores no responses"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"background": True}, "background", "not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search'.*no built-in tools"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tool_choice": "required"}, "tool_choice", "tools"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "'item_reference'.*in full"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "image"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input", r"input\[0\].*call_id"),
        ({"input": []}, "input", "a message or more"),
        ({"input": "a" * 5000}, "input", "limit is"),
        ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
        ({"max_output_token": 9}, "max_output_token", "did you mean max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "text.format must have"),
        ({"reasoning": {"effort": "hgih"}}, "reasoning", "reasoning.effort must be one of"),
        ({"reasoning": {"efort": "high"}}, "reasoning", "did you mean effort"),
        ({"max_output_tokens": 1, "min_tokens": 2}, "min_tokens", "exceed max_output_tokens"),
        ({"include": ["message.output_text.logprobs"]}, "include", "chat/completions"),
        ({"n": 2}, "n", "not a key of this route"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(api, body, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        api.responses.create(**ASK, stream=True, extra_body=body)
    assert refusal.value.param == param


def test_a_body_that_could_not_be_repeated_as_json_is_refused(routes):
    tool = {"type": "function", "name": "a", "parameters": {"maximum": math.inf}}
    with pytest.raises(urllib.error.HTTPError) as refusal:
        events_of(f"{routes}/v1/responses", {"input": "Hi", "tools": [tool]})
    with refusal.value as response:
        assert (response.code, b"NaN or Infinity" in response.read()) == (400, True)


def test_no_response_can_be_fetched(api):
    with pytest.raises(openai.NotFoundError, match="stores no responses") as refusal:
        api.responses.retrieve("resp_1", extra_headers={"X-Request-Id": "mine"})
    assert refusal.value.request_id == "mine"
