"""What the clients return."""

from dataclasses import dataclass, field
from typing import Any

from genloop.protocol.request import FinishReason, Logprob, Segment


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A call that the model has made in a chat."""

    index: int
    """Its place among the reply's calls."""
    id: str
    name: str
    arguments: str
    """JSON. In a chunk, it is only what is new of this call's."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """What a sequence has made since its last chunk: usually one token, more when sending lags."""

    text: str
    """May be empty, while a character is incomplete or text could still be a stop string."""
    token_ids: list[int]
    num_input_tokens: int
    num_output_tokens: int
    finish_reason: FinishReason | None
    """Set on a sequence's last chunk, and on no other."""
    index: int = 0
    """Which of the `n` sequences it belongs to."""
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None
    """For the prompt's next tokens. They all come before the first new token, or with it."""
    num_cached_tokens: int | None = field(default=None, compare=False)
    """Set on a sequence's last chunk, unless the model is too old to say."""
    reasoning_content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    language: str | None = None
    segments: tuple[Segment, ...] = ()
    """The segments of a recording that have ended since the last chunk."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """A whole generation, without its prompt."""

    text: str
    token_ids: list[int]
    """Includes the token that ended the generation, which `text` leaves out."""
    num_input_tokens: int
    num_output_tokens: int
    finish_reason: FinishReason
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None
    """One for each token of the prompt. The first is None, since nothing comes before it."""
    num_cached_tokens: int | None = field(default=None, compare=False)
    """How many of the prompt's tokens came from the prefix cache. An older model does not say.
    It depends on earlier requests, so it plays no part in whether two results are equal."""
    reasoning_content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    alternatives: tuple["Completion", ...] = ()
    """With `n` above 1, the other sequences."""
    language: str | None = None
    """The code of the language that a recording is spoken in."""
    segments: tuple[Segment, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """A chat's reply as the assistant's message, for the next request's messages."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message
