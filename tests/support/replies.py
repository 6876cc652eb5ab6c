"""Each family's way of writing reasoning and calls, and a tokenizer that has their marks."""

import json
from typing import NamedTuple

import tokenizers

from genloop.protocol.chat import ArgumentsDelta, ReasoningDelta, TextDelta, ToolCallStart
from genloop.protocol.request import FinishReason
from genloop.text.replies.tags import TagReader
from tests.support.checkpoints import byte_tokenizer

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
ARGUMENTS = {"city": 'Zü"rich\\ }\n1', "days": 2}
_CITY = ARGUMENTS["city"]
_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)


class Family(NamedTuple):
    markers: tuple[str, ...]
    signs: str
    """What else its template has."""
    thought: str
    """The reasoning "Let me see.", and what leads on to the answer."""
    call: str
    """A call of `weather` with ARGUMENTS."""
    both: str | None
    """That call, and one of `now` without arguments."""
    answer: str = "{}"

    @property
    def template(self):
        """It shows what it is given, and names the family's markers in a comment."""
        return (
            f"{{# tool_calls {' '.join(self.markers)} {self.signs} #}}"
            "{{ tools | tojson }}{{ messages | tojson }}{{ reasoning_effort }}"
        )


_THINK = "<think>\nLet me see.\n</think>\n\n"
_QWEN = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>'
_XML = (
    f"<tool_call>\n<function=weather>\n<parameter=city>\n{_CITY}\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
_LLAMA = f'{{"name": "weather", "parameters": {_JSON}}}'
_MISTRAL = f"[TOOL_CALLS]weather[ARGS]{_JSON}"
_LISTED = f'[TOOL_CALLS][{{"name": "weather", "arguments": {_JSON}}}'
_GEMMA = f'<|tool_call>call:weather{{city:<|"|>{_CITY}<|"|>,days:2}}<tool_call|>'

FAMILIES = {
    "hermes": Family(
        _QWEN,
        "",
        _THINK,
        _HERMES,
        _HERMES + '\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "qwen3_xml": Family(
        _QWEN,
        "<function= <parameter=",
        _THINK,
        _XML,
        _XML + "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "llama3_json": Family(
        ("<|python_tag|>",),
        "<|start_header_id|> ipython",
        "",
        "<|python_tag|>" + _LLAMA,
        _LLAMA + '; {"name": "now", "parameters": {}}',
    ),
    "mistral": Family(
        ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
        "",
        "[THINK]Let me see.[/THINK]",
        _MISTRAL,
        _MISTRAL + "[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}",
    ),
    "mistral_list": Family(
        ("[TOOL_CALLS]",), "", "", _LISTED + "]", _LISTED + ', {"name": "now", "arguments": {}}]'
    ),
    "gemma4": Family(
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
        "",
        "<|channel>thought\nLet me see.\n<channel|>",
        _GEMMA,
        _GEMMA + "<|tool_call>call:now{}<tool_call|>",
    ),
    "openai": Family(
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
        "",
        "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        None,
        "<|channel|>final<|message|>{}",
    ),
}
MARKERS = list(dict.fromkeys(marker for each in FAMILIES.values() for marker in each.markers))


def marked_tokenizer(markers=MARKERS):
    """One token a byte, and a special token for each marker."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([tokenizers.AddedToken(each, special=True) for each in markers])
    return tokenizer


class Parts(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, str]]
    """Each one's name and arguments."""
    finish_reason: str


def parts_of(pieces, reason=FinishReason.STOP):
    """What a client makes of these pieces of tagged text."""
    reader = TagReader()
    parts = [part for piece in pieces for part in reader.read(piece)]

    def joined(kind, among=parts):
        return "".join(part.text for part in among if isinstance(part, kind))

    arguments = [part for part in parts if isinstance(part, ArgumentsDelta)]
    calls = [
        (start.name, joined(ArgumentsDelta, [a for a in arguments if a.index == start.index]))
        for start in parts
        if isinstance(start, ToolCallStart)
    ]
    return Parts(joined(ReasoningDelta), joined(TextDelta), calls, reader.finish_reason(reason))
