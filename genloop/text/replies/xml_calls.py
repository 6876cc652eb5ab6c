"""The format of Qwen3-Coder and Qwen3.5, in which each argument is an element.

A string is written bare, so only the tool's schema tells the text `1` from the number.
"""

import ast
import re
from collections.abc import Sequence
from typing import Any

from genloop.protocol.chat import Tool
from genloop.text.replies import schemas
from genloop.text.replies.call_format import CallFormat
from genloop.text.replies.json_calls import read_arguments
from genloop.text.replies.lark import Lark, literal
from genloop.text.replies.reply import NAME_RUN, Reply, copy_json, from_json, to_json
from genloop.text.replies.source import Reading, discard

_FUNCTION = "<function="
_FUNCTION_END = "</function>"
_PARAMETER = "<parameter="
_PARAMETER_END = "</parameter>"
_VALUE_ENDS = ("\n" + _PARAMETER_END, _PARAMETER_END)
_KEY_RUN = re.compile(r"[^<>\n]+")
# Some templates write these as Python does, and their models have learned that.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class QwenXml(CallFormat):
    """`<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`"""

    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)

    def triggers(self, reply: Reply) -> tuple[str, ...]:
        # Qwen3-Coder often leaves out the opener. A grammar would not notice such a call.
        return super().triggers(reply) + (() if reply.has_grammar else (_FUNCTION,))

    def read(self, reply: Reply) -> Reading[None]:
        source = reply.source
        closer = reply.markers[self.closer]
        is_marked = yield from source.accept(reply.markers[self.opener])
        if reply.has_grammar and not is_marked:
            return
        if not (yield from source.accept_after_space(_FUNCTION)):
            if source.ends_within(_FUNCTION):
                source.take(len(source.unread))
            return
        name = yield from source.span(NAME_RUN)
        if not ((yield from source.accept(">")) and reply.start_call(name, not is_marked)):
            return
        yield from source.skip_space()
        if (yield from source.sees("{")):
            yield from read_arguments(reply, (_FUNCTION_END, closer))
        else:
            yield from _read_parameters(reply, reply.tools.get(name, Tool(name=name)), closer)
        yield from source.accept_after_space(_FUNCTION_END)
        yield from source.accept_after_space(closer)
        if source.ends_within(_FUNCTION_END, closer):
            source.take(len(source.unread))

    def after_opener(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        bare = lark.rule(lark.text_through(_PARAMETER_END))
        calls = [
            f"{literal(f'{tool.name}>{chr(10)}')} {_parameters_rule(lark, tool, bare)}"
            for tool in tools
        ]
        start = literal("\n" + _FUNCTION)
        end = literal(_FUNCTION_END + "\n")
        return f"{start} {lark.rule(*calls)} {end} {lark.marker(self.closer)}"


def _read_parameters(reply: Reply, tool: Tool, closer: str) -> Reading[None]:
    source = reply.source
    before_key = "{"
    while True:
        marker = yield from source.up_to((_PARAMETER, _FUNCTION_END, closer), discard)
        if marker != _PARAMETER:
            break
        source.take(len(marker))
        key = yield from source.span(_KEY_RUN)
        if not (yield from source.accept(">")):
            return
        yield from source.accept("\n")
        reply.arguments(f"{before_key}{to_json(key)}: ")
        before_key = ", "
        if not (yield from _read_value(reply, tool, key)):
            return
    if marker:
        reply.arguments("{}" if before_key == "{" else "}")
        reply.end_call()


def _read_value(reply: Reply, tool: Tool, key: str) -> Reading[bool]:
    """Returns whether the value is complete."""
    source = reply.source
    root = tool.parameters or {}
    properties = root.get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    if tool.strict and _bare_choices(schema, root) is None:
        is_whole = yield from copy_json(source, reply.arguments)
        return is_whole and bool((yield from source.through(_VALUE_ENDS, discard)))
    types = schemas.types(schema, root)
    if types == {"string"}:
        reply.arguments('"')
        is_whole = bool((yield from source.through(_VALUE_ENDS, reply.string_argument)))
        reply.arguments('"' if is_whole else "")
        return is_whole
    pieces: list[str] = []
    is_whole = bool((yield from source.through(_VALUE_ENDS, pieces.append)))
    if is_whole:
        reply.arguments(to_json(_typed(reply.markers.restore("".join(pieces)), types)))
    return is_whole


def _typed(text: str, types: set[str]) -> object:
    """The value that the text stands for. It is the text itself unless it spells another type."""
    value = from_json(_PYTHON_WORDS.get(text.strip(), text))
    if value is ... and "string" not in types and text.lstrip().startswith(("{", "[")):
        value = _from_python(text)
    if value is ... or isinstance(value, str):
        return text
    return text if "string" in types and schemas.type_of(value) not in types else value


def _from_python(text: str) -> object:
    """The value of a Python literal, or `...` if it is none that JSON can hold."""
    try:
        return from_json(to_json(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ...


def _bare_choices(schema: Any, root: schemas.Schema) -> list[str] | None:
    """The texts that a value may be when it is written bare. An empty list allows any.

    This is None if the grammar can hold the value to its schema only as JSON.
    """
    options = [schemas.definition(each, root) for each in schemas.choices(schema)]
    nulls = [each for each in options if each == {"type": "null"}]
    match [each for each in options if each not in nulls]:
        case [only] if schemas.is_any_string(only):
            return []
        case [only] if schemas.string_values(only):
            values = schemas.string_values(only)
            if not any(_PARAMETER_END in value for value in values):
                return values + ["null"] * len(nulls)
    return None


def _parameters_rule(lark: Lark, tool: Tool, bare: str) -> str:
    """`bare` is the rule of any text and the end of its element."""
    if not tool.strict:
        return f'({literal(_PARAMETER)} /[^<>\\n]+/ ">\\n" {bare} "\\n")*'
    root = schemas.arguments_schema(tool)
    if not schemas.can_be_split(root):
        return f'{lark.json(root)} "\\n"'
    elements = []
    for key, schema in root["properties"].items():
        texts = _bare_choices(schema, root)
        if texts is None:
            value = f"{lark.json(schemas.standing_alone(schema, root))} {literal(_VALUE_ENDS[0])}"
        elif texts:
            value = lark.rule(*(literal(text + _VALUE_ENDS[0]) for text in texts))
        else:
            value = bare
        start = literal(f"{_PARAMETER}{key}>\n")
        optional = "" if key in root.get("required", ()) else "?"
        elements.append(f'({start} {value} "\\n"){optional}')
    return " ".join(elements)
