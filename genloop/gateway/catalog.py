"""The names that a request's `model` can have: the gateway's models, and their LoRA adapters."""

import asyncio
import contextlib
import math
import reprlib
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from genloop.client.inspection import adapters_of
from genloop.gateway.errors import ApiError
from genloop.protocol.errors import UnavailableError

_FRESH_SECONDS = 1
_TIMEOUT_SECONDS = 5


class Catalog:
    """Adapters are asked of the server, since a model that is reloaded may have others."""

    def __init__(self, url: str, models: Mapping[str, str]) -> None:
        """`models` has the model in Triton for each name that the gateway offers."""
        self._url = url
        self._models = models
        self._adapters: dict[str, tuple[str, ...]] = dict.fromkeys(models.values(), ())
        self._asking: asyncio.Future[None] | None = None
        self._asked_at = -math.inf

    def name_in(self, body: Mapping[str, Any]) -> Any:
        """It may be left out where there is one model."""
        name = body.get("model")
        if name in (None, "") and len(self._adapters) == 1:
            return next(iter(self._models))
        return name

    def is_model(self, name: str) -> bool:
        return name in self._models

    async def parents(self) -> dict[str, str | None]:
        """Every name on offer. An adapter's comes with the name of its base model."""
        await self._refresh()
        return self._parents()

    async def find(self, name: object) -> str:
        """The model in Triton that serves this name."""
        if isinstance(name, str):
            if name in self._models:
                return self._models[name]
            parent = self._parents().get(name) or (await self.parents()).get(name)
            if parent:
                return self._models[parent]
        shown = repr(name[:100]) if isinstance(name, str) else reprlib.repr(name)
        message = f"There is no model {shown}. This server has: {', '.join(self._parents())}."
        raise ApiError(404, message, "model", "model_not_found")

    def _parents(self) -> dict[str, str | None]:
        parents: dict[str, str | None] = dict.fromkeys(self._models)
        for name, model in self._models.items():
            for adapter in self._adapters[model]:
                parents.setdefault(adapter, name)
        return parents

    async def _refresh(self) -> None:
        """Callers share one question, which takes a thread and a connection."""
        is_stale = time.monotonic() - self._asked_at > _FRESH_SECONDS
        if self._asking is None or (self._asking.done() and is_stale):
            self._asking = asyncio.ensure_future(asyncio.to_thread(self._ask))
        await asyncio.shield(self._asking)

    def _ask(self) -> None:
        for model in self._adapters:
            # A model that is away keeps what it had, and one of a user's may describe nothing.
            with contextlib.suppress(UnavailableError, msgspec.DecodeError):
                self._adapters[model] = adapters_of(self._url, model, _TIMEOUT_SECONDS)
        self._asked_at = time.monotonic()
