"""gpt-oss's format, in which reasoning, each call and the answer are messages with a header."""

import re
from collections.abc import Sequence

from genloop.protocol.chat import Tool
from genloop.text.replies.json_calls import read_arguments
from genloop.text.replies.lark import Lark, literal
from genloop.text.replies.reply import Reply, ReplyEndedError
from genloop.text.replies.schemas import arguments_schema
from genloop.text.replies.source import Reading, Sink, discard

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
_CALL = "<|call|>"
_RETURN = "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, _CALL, _RETURN)

_RECIPIENT = re.compile(r"\bto=([\w.:/-]+)")
_HEADER_STARTS = (START, CHANNEL, " to=")


def read(reply: Reply, reasoning: Sink, open_message: Sink | None) -> Reading[None]:
    """`open_message` is the sink of the message that the prompt ends in, if there is one."""
    source = reply.source
    ends = tuple(reply.markers[name] for name in (END, _CALL, _RETURN))
    sink = open_message
    while sink or (yield from source.peek()):
        sink = sink or (yield from _read_header(reply, reasoning, ends))
        if (yield from source.through(ends, sink)) in ends[1:]:
            raise ReplyEndedError  # A checkpoint may lack these among its end ids.
        sink = None


def _read_header(reply: Reply, reasoning: Sink, ends: tuple[str, ...]) -> Reading[Sink]:
    """Returns the sink of the message's text. A call's arguments are read here."""
    source = reply.source
    starts = [reply.markers[start] for start in _HEADER_STARTS]
    has_header = False
    for start in starts:
        has_header = has_header or (yield from source.sees(start))
    if not has_header:
        return discard if source.ends_within(*starts) else reply.text
    pieces: list[str] = []
    if not (yield from source.through((reply.markers[MESSAGE],), pieces.append)):
        return discard
    header = reply.markers.restore("".join(pieces))
    recipient = _RECIPIENT.search(header)
    if recipient and reply.tools and reply.start_call(recipient[1].removeprefix("functions.")):
        yield from read_arguments(reply, ends)
        return discard
    return reasoning if CHANNEL + "analysis" in header else reply.text


def message_end(lark: Lark) -> str:
    """The grammar of a message's text, up to the next header's channel."""
    return f'{lark.text_through(END)} {lark.marker(START)} "assistant"'


def message(lark: Lark, channel: str) -> str:
    header = f"{lark.marker(CHANNEL)} {literal(channel)} {lark.marker(MESSAGE)}"
    return lark.rule(f"{header} {message_end(lark)}")


def final_header(lark: Lark) -> str:
    constraint = f'(" " {lark.marker(CONSTRAIN)} /[A-Za-z]{{1,16}}/)?'
    return f'{lark.marker(CHANNEL)} "final" {constraint} {lark.marker(MESSAGE)}'


def call(lark: Lark, tools: Sequence[Tool]) -> str:
    """The model names the tool after the channel, and its template does so before."""
    channel = f'{lark.marker(CHANNEL)} "commentary"'
    kind = lark.rule(f'(" json" | " " {lark.marker(CONSTRAIN)} "json")? {lark.marker(MESSAGE)}')
    calls = []
    for tool in tools:
        recipient = f'" to=functions." {literal(tool.name)}'
        arguments = lark.json(arguments_schema(tool))
        calls.append(f"({channel} {recipient} | {recipient} {channel}) {kind} {arguments}")
    return lark.rule(*calls)
