"""Gemma 4's format, whose arguments are like JSON with bare keys and a token for the quote."""

import re
from collections.abc import Sequence
from typing import Any

from genloop.protocol.chat import Tool
from genloop.text.replies import schemas
from genloop.text.replies.call_format import CallFormat
from genloop.text.replies.lark import Lark, literal
from genloop.text.replies.reply import (
    NAME_RUN,
    Reply,
    ReplyEndedError,
    copy_string_end,
    from_json,
    to_json,
)
from genloop.text.replies.source import Reading

_QUOTE = '<|"|>'
_RESPONSE = "<|tool_response>"
_CALL = "call:"
_KEY_RUN = re.compile(r"[^:,{}\[\]\ud800-\udfff]+")
_WORD_RUN = re.compile(r"[^,{}\[\]\ud800-\udfff]+")


class Gemma(CallFormat):
    """`<|tool_call>call:f{key:<|"|>text<|"|>,other:1}<tool_call|>`"""

    opener = "<|tool_call>"
    closer = "<tool_call|>"
    markers = (opener, closer, _QUOTE, _RESPONSE)

    def read(self, reply: Reply) -> Reading[None]:
        source = reply.source
        closer = reply.markers[self.closer]
        if not (yield from source.accept(reply.markers[self.opener])):
            return
        label = yield from source.span(NAME_RUN)
        if not (label.startswith(_CALL) and (yield from source.sees("{"))):
            return
        if not reply.start_call(label.removeprefix(_CALL)):
            return
        if (yield from _read_arguments(reply, closer)):
            reply.end_call()
        yield from source.accept_after_space(closer)
        # The model hands over with this. A checkpoint may lack it among its end ids.
        if (yield from source.accept_after_space(reply.markers[_RESPONSE])):
            raise ReplyEndedError

    def after_opener(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        text = lark.rule(f"{lark.marker(_QUOTE)} {lark.text_through(_QUOTE)}")
        any_object = _any_object_rule(lark, text)
        calls = []
        for tool in tools:
            root = schemas.arguments_schema(tool)
            if not tool.strict:
                arguments = any_object
            elif schemas.can_be_split(root):
                arguments = _SchemaRules(lark, root, text).value(root)
            else:
                arguments = lark.json(root)
            calls.append(f"{literal(_CALL + tool.name)} {arguments}")
        return f"{lark.rule(*calls)} {lark.marker(self.closer)}"


def _read_arguments(reply: Reply, closer: str) -> Reading[bool]:
    """Write an object as JSON, which it may partly be already. Returns whether it is complete."""
    source = reply.source
    quote = reply.markers[_QUOTE]
    brackets: list[str] = []
    expects_key = False
    while True:
        yield from source.skip_space()
        sign = yield from source.peek()
        if not sign or (yield from source.sees(closer)):
            return False
        if (yield from source.accept(quote)):
            reply.arguments('"')
            if not (yield from source.through((quote,), reply.string_argument)):
                return False
            reply.arguments('"')
        elif sign == '"':
            reply.arguments(source.take(1))
            if not (yield from copy_string_end(source, reply.arguments)):
                return False
        elif sign in "{}[],:":
            reply.arguments(source.take(1) + (" " if sign in ",:" else ""))
            if sign in "{[":
                brackets.append(sign)
            elif sign in "}]":
                brackets.pop()
            if not brackets:
                return True
            expects_key = sign in "{," and brackets[-1] == "{"
        else:
            word = (yield from source.span(_KEY_RUN if expects_key else _WORD_RUN)).strip()
            if not (word and source.unread):
                return False
            reply.arguments(to_json(word) if expects_key else _bare_value(word))


def _bare_value(word: str) -> str:
    if word == "None":  # An early template wrote null as Python does.
        return "null"
    return to_json(word) if from_json(word) is ... else word


def _any_object_rule(lark: Lark, text: str) -> str:
    value = lark.new_name()
    member = f'/[A-Za-z0-9_.-]+/ ":" {value}'
    any_object = lark.rule(f'"{{" ({member} ("," {member})*)? "}}"')
    scalar = lark.json({"type": ["number", "boolean", "null"]})
    lark.define(value, text, scalar, any_object, f'"[" ({value} ("," {value})*)? "]"')
    return any_object


class _SchemaRules:
    """Rules for a schema in Gemma's notation. A value with further constraints is held as JSON."""

    def __init__(self, lark: Lark, root: schemas.Schema, text: str) -> None:
        self._lark = lark
        self._root = root
        self._text = text
        self._references: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        lark = self._lark
        target = schemas.definition(schema, self._root)
        if target is not schema:
            return self._reference(schema["$ref"], target)
        choices = schemas.choices(schema)
        if choices != [schema]:
            return lark.rule(*map(self.value, choices))
        if schemas.is_any_string(schema):
            return self._text
        if schemas.string_values(schema) and _QUOTE not in "".join(schema["enum"]):
            quote = lark.marker(_QUOTE)
            return f"{quote} {lark.rule(*map(literal, schema['enum']))} {quote}"
        if schemas.keywords(schema) == {"type", "items"} and schema["type"] == "array":
            item = lark.rule(self.value(schema["items"]))
            return f'"[" ({item} ("," {item})*)? "]"'
        if isinstance(schema, dict) and schemas.is_plain_object(schema):
            return self._object(schema)
        return lark.json(schemas.standing_alone(schema, self._root))

    def _reference(self, reference: str, target: Any) -> str:
        if reference not in self._references:
            self._references[reference] = self._lark.new_name()
            self._lark.define(self._references[reference], self.value(target))
        return self._references[reference]

    def _object(self, schema: schemas.Schema) -> str:
        """The members are in the template's order, which is that of the alphabet."""
        lark = self._lark
        # Built from the last member back: the rest as an object's start, and after a member.
        as_start = after_member = '"}"'
        for key in sorted(schema["properties"], key=str.lower, reverse=True):
            value = self.value(schema["properties"][key])
            members = lark.rule(f"{literal(key + ':')} {value} {after_member}")
            if key in schema.get("required", ()):
                as_start = members
                after_member = f'"," {members}'
            else:
                as_start = lark.rule(members, as_start)
                after_member = lark.rule(f'"," {members}', after_member)
        return f'"{{" {as_start}'
