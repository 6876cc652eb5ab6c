"""A checkpoint's chat template, rendered as transformers renders it.

A template is a program from whoever made the checkpoint, so it runs in Jinja's sandbox.
"""

import functools
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

from genloop.errors import InvalidRequestError
from genloop.request import Chat

TEMPLATE_FILE = "chat_template.jinja"
_CONFIG_FILE = "tokenizer_config.json"
_MOST_CHARACTERS = 1 << 24
# These tags mark the assistant's words for training, and print nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: bytes | None = None, config: bytes = b"{}") -> None:
        """Nothing is compiled yet: a template that is broken must not stop plain prompts."""
        self._source = source
        self._config = config

    @classmethod
    def load(cls, folder: Path) -> Self:
        template, config = folder / TEMPLATE_FILE, folder / _CONFIG_FILE
        return cls(template.read_bytes(), config.read_bytes()) if template.exists() else cls()

    def render(self, chat: Chat) -> str:
        if self._source is None:
            raise InvalidRequestError(
                f"this model has no chat template, so it cannot take messages. Send a plain "
                f"prompt, or put a {TEMPLATE_FILE} beside its tokenizer"
            )
        if "messages" in chat.variables:
            raise InvalidRequestError("chat_template_kwargs cannot hold messages")
        pieces, length = [], 0
        try:
            variables = self._variables | chat.variables | {"messages": chat.messages}
            for piece in self._template.generate(variables):
                pieces.append(piece)
                if (length := length + len(piece)) > _MOST_CHARACTERS:
                    _raise(f"it has made more than {_MOST_CHARACTERS} characters")
            text = "".join(pieces)
            text.encode()  # JSON can carry half of a surrogate pair.
        except Exception as error:  # A template can raise whatever Python can.
            raise InvalidRequestError(f"the chat template failed on messages: {error}") from error
        return text

    @functools.cached_property
    def _variables(self) -> dict[str, Any]:
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in json.loads(self._config).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        return special | {"add_generation_prompt": True, "tools": None, "documents": None}

    @functools.cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own filter escapes for HTML.
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda style: datetime.now().strftime(style)
        assert self._source is not None
        source = _GENERATION_TAG.sub(
            lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}",
            self._source.decode("utf-8-sig"),
        )
        return environment.from_string(source)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
