"""What the tests of /v1/responses and /v1/messages share."""

import contextlib
import json
import urllib.request

from tests.support.checkpoints import save_tiny
from tests.support.processors import STEER
from tests.support.replies import FAMILIES, SCRIPT, marked_tokenizer
from tests.support.serving import gateway, logged_errors, serve

KEY = "secret"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
THOUGHT = FAMILIES["hermes"].thought
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'

# As in Qwen's template, thinking is switched off by ending it in the prompt.
_TEMPLATE = """{# <tool_call> </tool_call> #}{{ tools | tojson }}
{% for m in messages %}
[{{ m.role }} {{ m.tool_call_id }}] {{ m.reasoning_content }}
{{ m.tool_calls | default([]) | tojson }}
{{ m.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
[assistant] {% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""
_TOKENIZER = marked_tokenizer()
# Loopback needs no proxy, whatever the environment says.
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def scripted_gateway(folder):
    """The address of a gateway whose tiny model calls tools and reasons as Qwen does."""
    save_tiny("llama", folder, vocab_size=_TOKENIZER.get_vocab_size())
    _TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    settings = {"in_process": True, "logits_processors": (SCRIPT, STEER), "max_context": 2048}
    with serve(folder, "cpu", **settings) as server, gateway(server, KEY) as base:
        yield base.removesuffix("/v1")
        assert logged_errors(server) == []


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
