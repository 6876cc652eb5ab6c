"""The routes."""

import asyncio
import contextlib
import hmac
import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from genloop.client import AsyncClient
from genloop.client.inspection import probe
from genloop.errors import GenloopError, InvalidRequestError
from genloop.gateway.errors import ApiError, as_api_error
from genloop.gateway.exchange import Exchange, json_response
from genloop.gateway.requests import read_task

MAX_BODY_BYTES = 8 << 20
_PROBE_SECONDS = 60


class Gateway:
    def __init__(self, url: str, models: Sequence[str], api_key: str | None) -> None:
        self._clients = {name: AsyncClient(url, model=name, token_ids=False) for name in models}
        self._url = url
        self._api_key = api_key
        self._created = int(time.time())
        self.app = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/v1/models", self._models),
                Route("/v1/models/{model:path}", self._models),
                Route("/v1/completions", self._complete, methods=["POST"]),
                Route("/v1/chat/completions", self._complete, methods=["POST"]),
            ],
            exception_handlers=dict.fromkeys((ApiError, GenloopError, HTTPException), _refuse),
            lifespan=self._lifespan,
        )

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        for client in self._clients.values():
            await client.close()

    async def _health(self, _: Request) -> Response:
        for name in self._clients:
            await asyncio.to_thread(probe, self._url, name, _PROBE_SECONDS)
        return json_response({"ready": True})

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        about = {"object": "model", "created": self._created, "owned_by": "genloop"}
        if "model" in request.path_params:
            return json_response({"id": self._model(request.path_params["model"]), **about})
        return json_response(
            {"object": "list", "data": [{"id": n, **about} for n in self._clients]}
        )

    async def _complete(self, request: Request) -> Response:
        self._authorize(request)
        body = await _read_body(request)
        model = self._model(body.get("model"))
        try:
            task = read_task(body, is_chat=request.url.path.endswith("/chat/completions"))
        except InvalidRequestError as error:
            raise as_api_error(error, body) from None
        return Exchange(self._clients[model], task, model, body)

    def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        ):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _model(self, name: object) -> str:
        if name in (None, "") and len(self._clients) == 1:
            return next(iter(self._clients))
        if isinstance(name, str) and name in self._clients:
            return name
        message = f"There is no model {name!r:.100}. This server has: {', '.join(self._clients)}."
        raise ApiError(404, message, "model", "model_not_found")


async def _read_body(request: Request) -> dict[str, Any]:
    too_large = ApiError(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > MAX_BODY_BYTES:
                raise too_large
        body = json.loads(data)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return body


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    failure = as_api_error(error)
    return json_response(failure.body, failure.status)
