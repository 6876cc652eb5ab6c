"""Builds chat messages from a conversation that arrives as a list of items or blocks."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str | None = None


class History:
    """Neighbours of one role become one message, since many templates refuse two in a row."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        self._turn_of(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn_of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], call_id=call_id))

    def messages(self) -> list[dict[str, Any]]:
        """In the form of OpenAI's chat completions."""
        return [_message(turn) for turn in self._turns]

    def _turn_of(self, role: str) -> _Turn:
        if not (self._turns and self._turns[-1].role == role):
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _message(turn: _Turn) -> dict[str, Any]:
    optional = {
        "reasoning_content": "\n".join(turn.reasoning),
        "tool_calls": turn.calls,
        "tool_call_id": turn.call_id,
    }
    message = {"role": turn.role, "content": "\n".join(filter(None, turn.texts))}
    return message | {key: value for key, value in optional.items() if value}
