"""A checkpoint's chat templates, rendered as transformers' `apply_chat_template` renders them."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import Chat
from genloop.text.control_tokens import ControlTokens

if TYPE_CHECKING:
    from genloop.text.sandbox import Template

TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_CONFIG_FILE = "tokenizer_config.json"

# The budget of a render, in the sandbox's steps. It grows with the size of the request.
_BASE_STEPS = 100_000
_STEPS_PER_MESSAGE = 256
_CHARACTERS_PER_STEP = 16

# Clients and templates have three names for a turn's reasoning. The first that a message has wins.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# This is appended to a message that is to be continued, to find its end in the rendered text. The
# space shows whether the template trims the message. A template can see the mark, so it is the same
# one that transformers uses.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG "

Variables = dict[str, Any]


class ChatTemplate:
    """Turns a chat's messages into a prompt, with the default template or a named one."""

    def __init__(
        self,
        source: bytes | None = None,
        config: bytes = b"{}",
        named: Mapping[str, bytes] | None = None,
    ) -> None:
        """Nothing is compiled yet: a template that is broken must not stop plain prompts."""
        self._sources = ({} if source is None else {"default": source}) | dict(named or {})
        self._config_json = config
        self._added_tokens: list[Any] = []
        self._template = functools.cache(self._compile)
        self._control_tokens = functools.cache(self._find_control_tokens)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the templates of an export's tokenizer folder."""
        default = folder / TEMPLATE_FILE
        config = folder / _CONFIG_FILE
        return cls(
            default.read_bytes() if default.exists() else None,
            config.read_bytes() if config.exists() else b"{}",
            {path.stem: path.read_bytes() for path in folder.glob(_NAMED_TEMPLATES)},
        )

    def bind(self, backend: Any) -> Self:
        """Join the template to the `tokenizers.Tokenizer` that will encode what it renders."""
        self._added_tokens = list(backend.get_added_tokens_decoder().values())
        # tokenizer.json cannot record this setting, so it comes from the config that is read here.
        # A broken config is reported to requests with messages, and does not stop plain prompts.
        with contextlib.suppress(InvalidRequestError):
            backend.encode_special_tokens = bool(self._config.get("split_special_tokens"))
        return self

    def render(self, chat: Chat, fit: Callable[[Variables], Variables] | None = None) -> str:
        """Return the prompt's text. It is a `MarkedText` if control tokens are sanitized.

        `fit` is for a chat with tools, whose results come from anywhere. Such a chat is sanitized
        by default, and `fit` then rewrites the variables, so that what it adds is not marked.
        """
        name = self.name_for(chat.variables)
        variables = dict(chat.variables)
        variables.pop("chat_template", None)
        if "messages" in variables:
            raise InvalidRequestError("chat_template_kwargs cannot hold messages")
        continued_key = _take_continued_key(variables)
        sanitize = variables.pop("sanitize_control_tokens", None)
        if sanitize is None:
            sanitize = fit is not None or self._config.get("sanitize_control_tokens")
        variables["messages"] = [_with_reasoning_aliases(message) for message in chat.messages]
        try:
            if sanitize:
                variables = self._control_tokens(name).mark(variables, in_keys=fit is not None)
            if fit:
                variables = fit(variables)
            if continued_key:
                text = self._run_to_continue(name, variables, continued_key)
            else:
                text = self._run(name, variables)
            text.encode()  # This fails on half of a surrogate pair, which JSON can carry.
        except InvalidRequestError:
            raise
        except Exception as error:  # A template can raise whatever Python can.
            raise InvalidRequestError(f"the chat template failed on messages: {error}") from error
        return self._control_tokens(name).marked_text(text) if sanitize else text

    def source(self, name: str) -> str:
        return self._sources[name].decode("utf-8-sig", errors="replace")

    def name_for(self, variables: Variables) -> str:
        """The name of the template that a chat with these variables gets."""
        name, tools = variables.get("chat_template"), variables.get("tools")
        if not self._sources:
            raise InvalidRequestError(
                f"this model has no chat template, so it cannot take messages. Send a plain "
                f"prompt, or put a {TEMPLATE_FILE} beside its tokenizer"
            )
        if name is None:
            name = "tool_use" if tools is not None and "tool_use" in self._sources else "default"
        # transformers would also take a template's source here, but a client must not send code.
        if not (isinstance(name, str) and name in self._sources):
            raise InvalidRequestError(
                "chat_template in chat_template_kwargs must name one of this model's templates: "
                + ", ".join(sorted(self._sources))
            )
        return name

    def _run(self, name: str, variables: dict[str, Any]) -> str:
        steps = _BASE_STEPS + _STEPS_PER_MESSAGE * len(variables["messages"])
        steps += len(json.dumps(variables)) // _CHARACTERS_PER_STEP
        defaults = self._special_tokens | {"tools": None, "documents": None}
        return self._template(name).render(defaults | variables, steps)

    def _run_to_continue(self, name: str, variables: dict[str, Any], key: str) -> str:
        """Render up to the end of the final message's `key`, and leave that message open."""
        *earlier, final = variables["messages"]
        start = final.get(key)
        if not isinstance(start, str):
            raise InvalidRequestError(
                f"continue_final_message needs a text under {key!r:.64} in the final message"
            )
        # The template may read reasoning under any of its names.
        keys = _REASONING_KEYS if key in _REASONING_KEYS else (key,)
        final = final | {alias: start + _END_MARK for alias in keys if final.get(alias) == start}
        rendered = self._run(name, variables | {"messages": [*earlier, final]})
        text, found, after = rendered.rpartition(_END_MARK.strip())
        if not found or start.strip() not in rendered:
            raise InvalidRequestError(
                "continue_final_message cannot be used here: the chat template changes the final "
                f"message's {key!r:.64} or leaves it out"
            )
        return text if after.startswith(" ") else text.rstrip()

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._config_json))
        except (ValueError, TypeError) as error:
            raise InvalidRequestError(f"this model's {_CONFIG_FILE} is broken: {error}") from error

    @functools.cached_property
    def _special_tokens(self) -> dict[str, str]:
        """The variables that name tokens, such as `bos_token`."""
        named = {key: value for key, value in self._config.items() if key.endswith("_token")}
        named |= self._config.get("model_specific_special_tokens") or {}
        return {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if isinstance(token, str | dict)
        }

    def _compile(self, name: str) -> "Template":
        from genloop.text.sandbox import Template  # Jinja is imported only if it is needed.

        return Template(self._sources[name].decode("utf-8-sig"))

    def _find_control_tokens(self, name: str) -> ControlTokens:
        """Find the tokens that a message must not be able to write.

        These are the special tokens, and the added tokens that the config lists. If it has no list,
        they are the added tokens that the template spells out.
        """
        listed = self._config.get("chat_control_tokens")
        literals = "\0".join(self._template(name).literals)

        def is_control(text: str) -> bool:
            if listed is not None:
                return text in listed
            return text in literals and not text.isspace()

        added = self._added_tokens
        return ControlTokens([t.content for t in added if t.special or is_control(t.content)])


def _take_continued_key(variables: dict[str, Any]) -> str | None:
    """Remove `continue_final_message`, and set the default of `add_generation_prompt` to suit.

    Returns the key of the final message whose text is to be continued, if any.
    """
    given = variables.pop("continue_final_message", None)
    if not isinstance(given, bool | str | None):
        raise InvalidRequestError("continue_final_message must be true, false or a message's key")
    adds_prompt = variables.setdefault("add_generation_prompt", not given)
    if not given:
        return None
    if adds_prompt:
        raise InvalidRequestError(
            "continue_final_message and add_generation_prompt cannot both be true"
        )
    return given if isinstance(given, str) else "content"


def _with_reasoning_aliases(message: dict[str, Any]) -> dict[str, Any]:
    """Give a turn's reasoning under both of the names that templates read."""
    for key in _REASONING_KEYS:
        if message.get(key) is not None:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message
