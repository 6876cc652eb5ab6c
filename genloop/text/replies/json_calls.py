"""The formats that write arguments as JSON: Hermes and Qwen, Llama 3, and Mistral."""

from collections.abc import Sequence

from genloop.protocol.chat import Tool
from genloop.text.replies.call_format import CallFormat
from genloop.text.replies.lark import Lark, literal
from genloop.text.replies.reply import NAME_RUN, Reply, copy_json, from_json, to_json
from genloop.text.replies.schemas import arguments_schema
from genloop.text.replies.source import Reading, discard

_ARGUMENT_KEYS = ("arguments", "parameters")
_PARAMETERS = ', "parameters": '


class Hermes(CallFormat):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`"""

    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)

    def read(self, reply: Reply) -> Reading[None]:
        closer = reply.markers[self.closer]
        if not (yield from reply.source.accept(reply.markers[self.opener])):
            return
        if (yield from _read_object(reply, (closer,))):
            yield from reply.source.up_to((closer, reply.markers[self.opener]), discard)
            yield from reply.source.accept(closer)

    def after_opener(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        return f'"\\n"? {_object_rule(lark, tools, "arguments")} "\\n"? {lark.marker(self.closer)}'


class Llama(CallFormat):
    """`{"name": "f", "parameters": {...}}` as the whole answer, perhaps after `<|python_tag|>`."""

    opener = "<|python_tag|>"
    markers = (opener,)
    only_at_start = True

    def read(self, reply: Reply) -> Reading[None]:
        source = reply.source
        yield from source.accept(reply.markers[self.opener])
        # Any other spelling is text to the grammar, and so has not been held to a schema.
        if reply.has_grammar and not (yield from source.sees('{"name": "')):
            return
        # Nothing marks the call, so only a tool's name tells it from an answer in JSON.
        if (yield from _read_object(reply, (), must_be_known=True)):
            yield from source.accept_after_space(";")

    def after_opener(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        return _object_rule(lark, tools, "parameters")

    def forced(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        call = self.after_opener(lark, tools, is_parallel)
        more = f' ("; " {call})*' if is_parallel else ""
        return f"{lark.marker(self.opener)}? {call}{more}"

    def free(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        # The lexer never goes back, so a call's start must be one lexeme that competes with text.
        lead = f"/\\s*/ {literal(self.opener)}?"
        starts = [literal(f'{{"name": "{tool.name}"') for tool in tools]
        text = lark.terminal(f"TEXT & ~({lead} ({' | '.join(starts)}) TEXT)")
        calls = []
        for tool, start in zip(tools, starts, strict=True):
            head = lark.terminal(f"{lead} {start}")
            calls.append(f"{head} {literal(_PARAMETERS)} {_arguments_rule(lark, tool)}")
        more = f' ("; " {self.after_opener(lark, tools, is_parallel)})*' if is_parallel else ""
        marker = lark.marker(self.opener) + "?" if lark.has_token(self.opener) else ""
        return lark.rule(f'{marker} {lark.rule(*calls)} "}}"{more}', text)


class Mistral(CallFormat):
    """`[TOOL_CALLS]f[ARGS]{...}` for each call. It reads the older `MistralList` too."""

    opener = "[TOOL_CALLS]"
    markers = (opener, "[ARGS]", "[CALL_ID]")

    def read(self, reply: Reply) -> Reading[None]:
        source = reply.source
        opener, arguments, call_id = (reply.markers[name] for name in self.markers)
        if not (yield from source.accept(opener)):
            return
        if (yield from source.accept_after_space("[")):
            yield from self._read_list(reply)
            return
        name = yield from source.span(NAME_RUN)
        if (yield from source.accept(call_id)):
            yield from source.span(NAME_RUN)
        is_marked = yield from source.accept(arguments)
        if (is_marked or (yield from source.sees("{"))) and reply.start_call(name):
            yield from read_arguments(reply, (opener,))

    def after_opener(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        middle = f"({lark.marker('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)? {lark.marker('[ARGS]')}"
        return lark.rule(*(f"{literal(t.name)} {middle} {_arguments_rule(lark, t)}" for t in tools))

    def _read_list(self, reply: Reply) -> Reading[None]:
        while (yield from _read_object(reply, ())):
            if not (yield from reply.source.accept_after_space(",")):
                yield from reply.source.accept("]")
                return


class MistralList(Mistral):
    """`[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]`"""

    def after_opener(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        call_id = f'(", " {literal(to_json("id"))} ": " /"[A-Za-z0-9]{{9}}"/)?'
        call = _object_rule(lark, tools, "arguments", call_id)
        more = f' (", " {call})*' if is_parallel else ""
        return f'" "? "[" {call}{more} "]"'


def read_arguments(reply: Reply, closers: tuple[str, ...]) -> Reading[bool]:
    """Read the JSON arguments of the call that has been started. Returns whether they are whole."""
    yield from reply.source.skip_space()
    if (yield from reply.source.sees("{")):
        is_whole = yield from copy_json(reply.source, reply.arguments, closers)
    else:
        text = yield from _read_value(reply, closers)
        is_whole = text is not None
        if text is not None:
            reply.arguments(_as_arguments(text))
    if is_whole:
        reply.end_call()
    return is_whole


def _read_object(
    reply: Reply, closers: tuple[str, ...], must_be_known: bool = False
) -> Reading[bool]:
    """Read a call's name and arguments, in either order. Returns whether it has started a call."""
    source = reply.source
    is_started = has_arguments = False
    early_arguments = None
    if not (yield from source.accept_after_space("{")):
        return False
    while True:
        key = yield from _read_value(reply, closers)
        if key is None or not (yield from source.accept_after_space(":")):
            break
        is_arguments = from_json(key) in _ARGUMENT_KEYS and not has_arguments
        has_arguments |= is_arguments
        if is_arguments and is_started:
            if not (yield from read_arguments(reply, closers)):
                break
        else:
            value = yield from _read_value(reply, closers)
            if value is None:
                break
            if is_arguments:
                early_arguments = value
            elif from_json(key) == "name" and not is_started:
                is_started = reply.start_call(from_json(value), must_be_known)
                if not is_started:
                    break
                if early_arguments is not None:
                    reply.arguments(_as_arguments(early_arguments))
                    reply.end_call()
        if not (yield from source.accept_after_space(",")):
            if (yield from source.accept("}")) and is_started and not has_arguments:
                reply.arguments("{}")
                reply.end_call()
            break
    return is_started


def _read_value(reply: Reply, closers: tuple[str, ...]) -> Reading[str | None]:
    """The text of the next JSON value, if that is complete."""
    pieces: list[str] = []
    yield from reply.source.skip_space()
    is_whole = yield from copy_json(reply.source, pieces.append, closers)
    return "".join(pieces) if is_whole else None


def _as_arguments(text: str) -> str:
    """Some models write null for no arguments, or put the arguments' JSON in a string."""
    value = from_json(text)
    if isinstance(value, str):
        return value or "{}"
    return "{}" if value is None else text


def _arguments_rule(lark: Lark, tool: Tool) -> str:
    return lark.json(arguments_schema(tool))


def _object_rule(lark: Lark, tools: Sequence[Tool], key: str, last_member: str = "") -> str:
    # The lexer takes the longest match and never goes back. In the pieces that JSON has, these
    # literals leave the way open for an answer that is JSON too.
    def pieces(*texts: str) -> str:
        return " ".join(map(literal, texts))

    calls = [
        f"{pieces(to_json(tool.name), ', ', to_json(key), ': ')} {_arguments_rule(lark, tool)}"
        for tool in tools
    ]
    start = pieces("{", to_json("name"), ": ")
    return lark.rule(f'{start} {lark.rule(*calls)} {last_member} "}}"')
