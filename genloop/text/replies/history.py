"""Fits tools, and the calls and results of earlier turns, to what a chat template takes.

Clients send them in OpenAI's form, and each family's template has limits of its own.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from genloop.protocol.chat import Tool
from genloop.protocol.errors import InvalidRequestError
from genloop.text.replies.reply import from_json

Message = dict[str, Any]

_TOOLS_PROMPT = """You can call these functions:
<tools>
{tools}
</tools>

To call one, answer in this form, and its result will be sent to you:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""
# Without this, a small model makes the same call again and again.
_AFTER_RESULTS = "If this is enough, answer my question in plain words."


def described(tool: Tool) -> dict[str, Any]:
    """Some templates fail on a tool without a description or parameters."""
    function = {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": tool.parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def has_tool_turns(messages: list[Message]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


def with_decoded_calls(messages: list[Message]) -> list[Message]:
    """Templates take arguments as an object, and some want each result to name its tool."""
    names: dict[str, str] = {}
    decoded = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = _decoded_calls(f"messages[{index}].tool_calls", message["tool_calls"])
            names |= {call["id"]: call["function"]["name"] for call in calls if "id" in call}
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            call_id = message.get("tool_call_id", "")
            if not isinstance(call_id, str):
                raise InvalidRequestError(f"messages[{index}].tool_call_id must be a string")
            if call_id in names:
                message = {"name": names[call_id]} | message
        decoded.append(message)
    return decoded


def _decoded_calls(name: str, calls: object) -> list[dict[str, Any]]:
    if not isinstance(calls, list):
        raise InvalidRequestError(f"{name} must be a list")
    decoded = []
    for index, call in enumerate(calls):
        # transformers also takes a call that is not wrapped in `function`.
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InvalidRequestError(f"{name}[{index}] must have a function with a name")
        if not isinstance(call.get("id", ""), str):
            raise InvalidRequestError(f"{name}[{index}].id must be a string")
        function = function | {"arguments": _decoded_arguments(function.get("arguments"))}
        decoded.append((call if "function" in call else call | function) | {"function": function})
    return decoded


def _decoded_arguments(given: object) -> dict[str, Any]:
    if given in (None, ""):
        return {}
    value = from_json(given) if isinstance(given, str) else given
    # An agent sends back even a broken call, with an error for the model to learn from.
    return value if isinstance(value, dict) else {"invalid_arguments": given}


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama's template refuses parallel calls, and gpt-oss's leaves out all but the first."""
    turns: list[Message] = []
    for message, results in _with_results(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            turns += [message, *results]
            continue
        # A client may send the results in any order.
        places = {call.get("id"): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            turn = {"role": message["role"], "content": ""} if place else message
            turns += [turn | {"tool_calls": [call]}, *results[place : place + 1]]
        turns += results[len(calls) :]
    return turns


def with_one_text_a_call(messages: list[Message]) -> list[Message]:
    """gpt-oss's template refuses a call that has both reasoning and content."""
    return [
        message
        | {"content": ""}
        | dict.fromkeys(("thinking", "reasoning_content"), _joined(message))
        if "tool_calls" in message and message.get("thinking") and message["content"]
        else message
        for message in messages
    ]


def _joined(message: Message) -> str:
    return f"{message['thinking']}\n\n{message['content']}"


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates insist on ids of nine letters and digits."""

    def shortened(fields: dict[str, Any], key: str) -> dict[str, Any]:
        given = fields.get(key, "")
        if len(given) == 9 and given.isascii() and given.isalnum():
            return fields
        return fields | {key: hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    turns = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [shortened(c, "id") for c in message["tool_calls"]]}
        turns.append(shortened(message, "tool_call_id") if message["role"] == "tool" else message)
    return turns


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """For a template that does not write calls: each is in its turn's text, in Hermes's format."""
    turns = []
    for message in messages:
        turn = dict(message)
        texts = [turn["content"]] if turn["content"] else []
        for call in turn.pop("tool_calls", ()):
            function = {key: call["function"][key] for key in ("name", "arguments")}
            texts.append(f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>")
        turns.append(turn | {"content": "\n".join(texts)})
    return turns


def with_results_as_text(messages: list[Message]) -> list[Message]:
    """For a template that knows no tools: the results of a turn's calls are one user's turn."""
    turns = []
    for message, results in _with_results(messages):
        turns.append(message)
        if results:
            texts = [f"<tool_response>\n{each['content']}\n</tool_response>" for each in results]
            turns.append({"role": "user", "content": "\n".join([*texts, _AFTER_RESULTS])})
    return turns


def with_tools_as_text(
    messages: list[Message], tools: list[Any], has_system: bool
) -> list[Message]:
    """`has_system` says whether the template takes a system message."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    prompt = _TOOLS_PROMPT.format(tools=listed)
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
    if has_system:
        return [{"role": "system", "content": prompt}, *messages]
    return [first | {"content": f"{prompt}\n\n{first['content']}"}, *rest]


def _with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the tool results that follow it."""
    head = messages[0]
    results: list[Message] = []
    for message in messages[1:]:
        if message["role"] == "tool":
            results.append(message)
        else:
            yield head, results
            head = message
            results = []
    yield head, results
