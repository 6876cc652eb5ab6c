"""Tool calls and reasoning through a real server, whose tiny model follows a script."""

import json

import jsonschema
import pydantic
import pytest

from genloop import AsyncClient, Client, FinishReason
from genloop.cli.chat import _Conversation
from genloop.gateway.hosting import run_gateway
from genloop.launcher.endpoints import listen
from tests.served.test_gateway import connect, openai
from tests.support.replies import ARGUMENTS, FAMILIES, WEATHER, marked_tokenizer
from tests.support.routes import events_of

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
HERMES = FAMILIES["hermes"]
TOKENIZER = marked_tokenizer()
# The guard cuts this call. It is long, so that its start is sent even if many tokens come together.
CUT_CALL = HERMES.call.replace("rich", "a" * 250 + "123456")


class Forecast(pydantic.BaseModel):
    city: str
    days: int


@pytest.fixture(scope="module")
def server(scripted_server):
    return scripted_server


@pytest.fixture(scope="module")
def api(server):
    with (
        listen("127.0.0.1", 0, "") as listener,
        run_gateway(listener, server.url, ["genloop", "thinker", "guard"], None, drain=1),
        connect(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as client,
    ):
        yield client


def script(text):
    return {"script": TOKENIZER.encode(text).ids}


def saying(text, template="default", **arguments):
    """The arguments of a chat in which the model tries to write `text`."""
    extra = {"vllm_xargs": script(text), "chat_template_kwargs": {"chat_template": template}}
    defaults = {"model": "genloop", "messages": HI, "temperature": 0, "max_tokens": 400}
    return defaults | {"extra_body": extra} | arguments


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", "")
    return reasoning, message.content or "", calls, choice.finish_reason


def both_ways(api, arguments):
    """The summary of the whole answer, which the SDK's streaming helper must arrive at too."""
    whole = api.chat.completions.create(**arguments)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in api.chat.completions.create(**arguments, stream=True):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices
    assert [*map(summary, streamed)] == [*map(summary, whole.choices)]
    return summary(whole.choices[0])


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_found_from_its_template(api, name):
    family = FAMILIES[name]
    text = family.thought + (family.both or family.call)
    expected = [("weather", ARGUMENTS), ("now", {})][: 2 if family.both else 1]
    reasoning, content, calls, reason = both_ways(api, saying(text, name, tools=TOOLS))
    assert reasoning == ("Let me see." if family.thought else "")
    assert (content, decoded(calls), reason) == ("", expected, "tool_calls")


def test_a_tool_loop_with_the_streaming_helper(api):
    tool = openai.pydantic_function_tool(Forecast, name="weather")
    arguments = saying(f"{HERMES.thought}I will look.\n{HERMES.call}", tools=[tool])
    with api.chat.completions.stream(**arguments) as stream:
        kinds = [event.type for event in stream]
        message = stream.get_final_completion().choices[0].message
    assert kinds.count("tool_calls.function.arguments.done") == 1
    assert "tool_calls.function.arguments.delta" in kinds
    [call] = message.tool_calls
    assert (message.content, call.function.parsed_arguments) == (
        "I will look.",
        Forecast(**ARGUMENTS),
    )

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain</s><tool_call>"}
    history = [*HI, message.to_dict(), result]
    assert both_ways(api, saying("Wet.", tools=[tool], messages=history)) == (
        "",
        "Wet.",
        [],
        "stop",
    )
    body = {"model": "genloop", "messages": history, "tools": [tool]}
    ids = api.post(str(api.base_url.join("/tokenize")), body=body, cast_to=object)["tokens"]
    assert max(ids) < 256, "a message has written a control token"
    given = TOKENIZER.decode(ids)
    assert json.dumps(ARGUMENTS, ensure_ascii=False) in given
    assert result["content"] in given


def test_each_tool_choice(api):
    def chosen(text, **arguments):
        return both_ways(api, saying(text, tools=TOOLS, **arguments))

    assert chosen("Hello", tool_choice="auto") == ("", "Hello", [], "stop")
    assert chosen(HERMES.call, tool_choice="none")[2:] == ([], "stop")
    assert decoded(chosen(HERMES.both, parallel_tool_calls=False)[2]) == [("weather", ARGUMENTS)]
    named = {"type": "function", "function": {"name": "now"}}
    assert chosen(HERMES.both, tool_choice=named)[1:] == ("", [("now", "{}")], "tool_calls")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_follows_its_schema_whatever_the_model_wants(api, name):
    schema = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
    tools = [{"type": "function", "function": {"name": "set", "parameters": schema}}]
    family = FAMILIES[name]
    # The script calls a tool that is not offered.
    arguments = saying(family.thought + family.call, name, tools=tools, tool_choice="required")
    arguments |= {"parallel_tool_calls": False, "temperature": 1, "seed": 1, "n": 2}
    for choice in api.chat.completions.create(**arguments).choices:
        _, content, [(called, given)], reason = summary(choice)
        assert (content, called, reason) == ("", "set", "tool_calls")
        jsonschema.validate(json.loads(given), schema)


def test_a_call_that_is_cut_short_is_a_length_finish(api):
    start = HERMES.call[: HERMES.call.index("rich")]
    expected = ("", "", [("weather", '{"city": "Zü\\"')], "length")
    limit = len(script(start)["script"])
    assert both_ways(api, saying(HERMES.call, tools=TOOLS, max_tokens=limit)) == expected
    assert both_ways(api, saying(HERMES.call, tools=TOOLS, stop="rich")) == expected
    assert both_ways(api, saying(start, tools=TOOLS)) == expected
    whole = both_ways(api, saying(HERMES.both, tools=TOOLS, stop="</tool_call>"))
    assert (decoded(whole[2]), whole[3]) == ([("weather", ARGUMENTS)], "tool_calls")


def test_reasoning_needs_the_flag_in_a_plain_chat(api):
    text = HERMES.thought + "Yes\x1e~"
    assert both_ways(api, saying(text)) == ("", "\nLet me see.\n\n\nYes\x1e~", [], "stop")
    assert both_ways(api, saying(text, model="thinker")) == ("Let me see.", "Yes\x1e~", [], "stop")
    opened = saying("Hm.</think>Yes", "opened", model="thinker")
    assert both_ways(api, opened) == ("Hm.", "Yes", [], "stop")
    assert both_ways(api, opened | {"max_tokens": 2}) == ("Hm", "", [], "length")


def test_a_response_format_holds_the_answer_and_not_the_reasoning(api):
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [1]}}}
    for template, text in [("default", HERMES.thought), ("opened", "Let me see.</think>")]:
        arguments = saying(text + "Not JSON", template, model="thinker", response_format=shape)
        assert both_ways(api, arguments) == ("Let me see.", "[1]", [], "stop")


def test_reasoning_effort_reaches_the_template(api):
    plain, medium = (
        api.chat.completions.create(**saying("", **given)).usage.prompt_tokens
        for given in ({}, {"reasoning_effort": "medium"})
    )
    assert medium - plain == len("medium")


def test_a_misspelled_reasoning_effort_is_told_from_another_servers_key(api):
    assert api.chat.completions.create(**saying("", extra_body={"reasoning_format": "parsed"}))
    with pytest.raises(openai.BadRequestError, match="did you mean reasoning_effort"):
        api.chat.completions.create(**saying("", extra_body={"reasoning_efort": "low"}))


def test_a_guard_reads_reasoning_and_arguments(api):
    def guarded(text):
        return both_ways(api, saying(text, model="guard", tools=TOOLS))

    assert decoded(guarded(HERMES.thought + HERMES.call)[2]) == [("weather", ARGUMENTS)]
    for stream in (False, True):
        answer = api.chat.completions.create(
            **saying("<think>It is 123456.", model="guard", tools=TOOLS, stream=stream)
        )
        choices = [each.choices[0] for each in (answer if stream else [answer])]
        last = choices[-1].delta if stream else choices[-1].message
        assert (last.content, choices[-1].finish_reason) == ("[removed]", "stop")
    whole = api.chat.completions.create(**saying(CUT_CALL, model="guard", tools=TOOLS))
    assert summary(whole.choices[0]) == ("", "[removed]", [], "stop")
    assert whole.usage.completion_tokens == len(script(CUT_CALL)["script"]) + 1


def test_a_call_that_a_guard_has_cut_is_cut_short_for_every_client(api, server):
    arguments = saying(CUT_CALL, model="guard", tools=TOOLS)
    [whole] = api.chat.completions.create(**arguments, logprobs=True).choices
    *_, last = api.chat.completions.create(**arguments, stream=True)
    _, content, [(_, partial)], reason = summary(whole)
    assert (content, reason, last.choices[0].finish_reason) == ("[removed]", "length", "length")
    assert partial.startswith('{"city"')

    body = {"model": "guard", "vllm_xargs": script(CUT_CALL)}
    tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
    response = api.responses.create(input="Hi", tools=tools, extra_body=body)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.output_text == "[removed]"

    body |= {"messages": HI, "tools": [{"name": "weather", "input_schema": WEATHER}]}
    *_, ending, _ = events_of(str(api.base_url.join("messages")), body)
    assert ending["delta"]["stop_reason"] == "max_tokens"

    with Client(server.url, model="guard") as client:
        *_, chunk = client.stream_chat(HI, tools=TOOLS, extra_args=script(CUT_CALL))
    assert chunk.finish_reason is FinishReason.LENGTH


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK's /v1/completions.
def test_the_guard_does_not_cut_an_echoed_prompt(api):
    prompt = "Call 1234567, or 123"
    for given in (prompt, TOKENIZER.encode(prompt).ids):
        scoring = {"prompt": given, "echo": True, "logprobs": 1, "max_tokens": 0}
        guarded, direct = (api.completions.create(model=m, **scoring) for m in ("guard", "genloop"))
        assert guarded.choices[0].to_dict() == direct.choices[0].to_dict()
    scoring |= {"max_tokens": 9, "extra_body": {"vllm_xargs": script("999")}}
    assert api.completions.create(model="guard", **scoring).choices[0].text.endswith("[removed]")


def test_the_chat_command_shows_reasoning_apart_from_the_answer(server, capsys):
    options = {"extra_args": script("<think>Hm\x1b[2J [b]so</think>Yes")}
    with Client(server.url, model="thinker") as client:
        _Conversation(client, None, options).take("Hi")
    assert capsys.readouterr() == ("Yes\n", "Hm\\x1b[2J [b]so\n\n")


def test_a_misspelled_key_is_refused_though_another_route_has_ignored_it(api):
    body = {"model": "genloop", "tokens": [1], "tool_choise": "required"}
    assert api.post(str(api.base_url.join("/detokenize")), body=body, cast_to=object)["prompt"]
    with pytest.raises(openai.BadRequestError, match="did you mean tool_choice"):
        api.chat.completions.create(**saying("", extra_body={"tool_choise": "required"}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tools": [{"type": "custom"}]}, "only function is supported"),
        ({"tools": TOOLS * 2}, "two named weather"),
        ({"tools": [{"function": {"name": "a b"}}]}, "has the name 'a b'"),
        ({"tools": TOOLS * 300}, "the limit is 512"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "must be auto, none, required"),
        ({"reasoning_effort": "lots"}, "must be one of none"),
        ({"max_completion_tokens": -1}, "max_completion_tokens must be"),
        ({"tools": TOOLS, "messages": [{"role": "assistant", "tool_calls": [1]}]}, "a function"),
        (
            {"tools": [{"function": {"name": "a", "strict": True, "parameters": {"$ref": "#/b"}}}]},
            "tools cannot be used",
        ),
    ],
)
def test_refusals(api, arguments, message):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        api.chat.completions.create(**saying("", **arguments))
    assert refusal.value.param in arguments


@pytest.mark.asyncio
async def test_the_python_clients(server):
    options = {"tools": TOOLS, "extra_args": script(f"{HERMES.thought}So.{HERMES.both}")}
    with Client(server.url) as client:
        result = client.chat(HI, **options)
        chunks = list(client.stream_chat(HI, **options))
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "1"} for c in result.tool_calls
        ]
        last = client.chat([*HI, result.message, *results], tools=TOOLS, extra_args=script("Done"))
    assert (result.reasoning_content, result.text) == ("Let me see.", "So.")
    assert result.finish_reason is chunks[-1].finish_reason is FinishReason.TOOL_CALLS
    calls = [(call.name, call.arguments) for call in result.tool_calls]
    assert decoded(calls) == [("weather", ARGUMENTS), ("now", {})]
    streamed = {}
    for call in (call for chunk in chunks for call in chunk.tool_calls):
        streamed[call.name] = streamed.get(call.name, "") + call.arguments
    assert list(streamed.items()) == calls
    assert "".join(chunk.reasoning_content for chunk in chunks) == "Let me see."
    assert last.message == {"role": "assistant", "content": "Done"}
    async with AsyncClient(server.url) as client:
        again = await client.chat(HI, parallel_tool_calls=False, **options)
    assert [(call.name, call.arguments) for call in again.tool_calls] == calls[:1]
