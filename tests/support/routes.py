"""What the tests of /v1/responses and /v1/messages share."""

import json
import urllib.request

from tests.support.replies import FAMILIES, marked_tokenizer

KEY = "secret"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
THOUGHT = FAMILIES["hermes"].thought
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'

_TOKENIZER = marked_tokenizer()
# Loopback needs no proxy, whatever the environment says.
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def saying(text, **more):
    """The keys of a body that make the model write this."""
    return {"vllm_xargs": {"script": _TOKENIZER.encode(text).ids, **more}}


def _post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"x-api-key": KEY})
    with _http.open(request, timeout=60) as response:
        return response.read().decode("ascii")


def events_of(url, body):
    """The data of a stream's events. Each must be named for its type."""
    events = []
    for text in _post(url, body | {"stream": True}).removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def loop_tokens(base, call_id, result):
    """The length of the prompt that chat completions makes of one turn of a tool loop."""
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    call = {"id": call_id, "type": "function", "function": function}
    messages = [
        {"role": "system", "content": "First.\nSecond."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning_content": "Let me see.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]
    tool = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
    body = {"messages": messages, "tools": [{"type": "function", "function": tool}]}
    return json.loads(_post(f"{base}/tokenize", body))["count"]
