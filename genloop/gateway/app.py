"""The routes."""

import asyncio
import contextlib
import functools
import hmac
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from genloop.client.channel import AsyncChannel
from genloop.client.inspection import probe
from genloop.client.speech import SpeechQuestion
from genloop.gateway import access
from genloop.gateway.answers import Answer
from genloop.gateway.audio.body import read_transcription
from genloop.gateway.audio.decoder import Decoder
from genloop.gateway.audio.form import check_upload_size, parse_form
from genloop.gateway.bodies import BodyReader
from genloop.gateway.catalog import Catalog
from genloop.gateway.errors import ApiError, as_api_error
from genloop.gateway.exchange import Exchange, json_response
from genloop.gateway.keys import UnknownKeys
from genloop.gateway.messages.answer import anthropic_error
from genloop.gateway.messages.body import read_count_tokens, read_message
from genloop.gateway.model_lists import ModelLists
from genloop.gateway.openai_bodies import read_chat_completion, read_completion
from genloop.gateway.pacing import Pacer
from genloop.gateway.responses.body import STATELESS, read_input_tokens, read_response
from genloop.gateway.scores import ScoreBudget
from genloop.gateway.settings import Settings
from genloop.gateway.tokenizing import read_detokenize, read_tokenize
from genloop.protocol.errors import GenloopError, InvalidRequestError

_PROBE_SECONDS = 60

Reader = Callable[[dict[str, Any], str, UnknownKeys], Answer]
"""Reads a route's body, given the name of its model."""


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self._catalog = Catalog(settings.url, settings.models)
        self._channels = {
            model: AsyncChannel(settings.url, model, ends_early=True)
            for model in settings.models.values()
        }
        self._pacer = Pacer()
        self._scores = ScoreBudget()
        self._bodies = BodyReader()
        self._decoder = Decoder()
        self._unknown_keys = UnknownKeys()
        self._probing: asyncio.Future[None] | None = None
        self._url = settings.url
        self._api_key = settings.api_key
        self._lists = ModelLists()
        self.app = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/v1/models", self._models),
                Route("/v1/models/{model:path}", self._models),
                self._generating("/v1/completions", read_completion),
                self._generating("/v1/chat/completions", read_chat_completion),
                self._generating("/v1/responses", read_response),
                self._generating("/v1/responses/input_tokens", read_input_tokens),
                Route("/v1/responses/{id:path}", self._stored, methods=["GET", "POST", "DELETE"]),
                self._generating("/v1/messages", read_message),
                self._generating("/v1/messages/count_tokens", read_count_tokens),
                self._transcribing("/v1/audio/transcriptions", "transcribe"),
                self._transcribing("/v1/audio/translations", "translate"),
                self._generating("/tokenize", read_tokenize),
                self._generating("/detokenize", read_detokenize),
            ],
            exception_handlers=dict.fromkeys((ApiError, GenloopError, HTTPException), _refuse),
            lifespan=self._lifespan,
        )

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        self._bodies.close()
        self._decoder.close()
        for channel in self._channels.values():
            await channel.close()

    async def _health(self, _: Request) -> Response:
        # Checks that overlap share one probe, which takes a thread and a connection.
        if self._probing is None or self._probing.done():
            self._probing = asyncio.ensure_future(asyncio.to_thread(self._probe))
        await asyncio.shield(self._probing)
        return json_response({"ready": True})

    def _probe(self) -> None:
        for name in self._channels:
            probe(self._url, name, _PROBE_SECONDS)

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        parents = await self._catalog.parents()
        if "model" not in request.path_params:
            return json_response(self._lists.page(parents, _is_anthropics(request)))
        name = self._catalog.name_in(request.path_params)
        await self._catalog.find(name)
        return json_response(self._lists.entry(name, parents.get(name), _is_anthropics(request)))

    async def _stored(self, request: Request) -> Response:
        self._authorize(request)
        raise ApiError(404, f"There is no such response: {STATELESS}.")

    def _generating(self, path: str, reader: Reader) -> Route:
        return Route(path, functools.partial(self._generate, reader), methods=["POST"])

    async def _generate(self, reader: Reader, request: Request) -> Response:
        self._authorize(request)
        name, answer = await self._bodies.read(request, functools.partial(self._read_body, reader))
        channel = self._channels[await self._catalog.find(name)]
        if isinstance(answer, ApiError):
            raise answer
        return Exchange(channel, answer, request.state.connection, self._pacer, self._scores)

    def _transcribing(self, path: str, task: str) -> Route:
        reader = functools.partial(read_transcription, task)
        return Route(path, functools.partial(self._transcribe, reader), methods=["POST"])

    async def _transcribe(self, reader: Reader, request: Request) -> Response:
        self._authorize(request)
        connection = request.state.connection
        parser = functools.partial(parse_form, request.headers.get("content-type", ""))
        # An upload keeps its share of the bodies' budget while it waits for a decoding thread.
        async with self._bodies.received(request, check_upload_size) as data:
            form = await self._bodies.parse(data, parser)
            name, answer = self._read_body(reader, form)
            channel = self._channels[await self._catalog.find(name)]
            if isinstance(answer, ApiError):
                raise answer
            [question] = answer.task.questions
            assert isinstance(question, SpeechQuestion)
            with connection.generating():
                await self._decoder.load(request, form["file"], question)
        access.note(request.scope, audio_seconds=round(question.seconds, 2))
        release = functools.partial(self._decoder.release, question)
        return Exchange(channel, answer, connection, self._pacer, self._scores, release)

    def _read_body(self, reader: Reader, body: dict[str, Any]) -> tuple[Any, Answer | ApiError]:
        """An error is returned and not raised, because one for an unknown model comes first."""
        name = self._catalog.name_in(body)
        try:
            answer = reader(body, name, self._unknown_keys)
            if isinstance(name, str) and not self._catalog.is_model(name):
                answer.task.choose_adapter(name)
        except InvalidRequestError as error:
            return name, as_api_error(error, {key for key in body if body[key] is not None})
        return name, answer

    def _authorize(self, request: Request) -> None:
        if not self._api_key:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        keys = (bearer, request.headers.get("x-api-key", ""))  # Anthropic's SDK sends the second.
        expected = self._api_key.encode()
        if not any(hmac.compare_digest(key.strip().encode("latin-1"), expected) for key in keys):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")


def _is_anthropics(request: Request) -> bool:
    """Whether the client expects Anthropic's JSON. On a route that both have, a header shows it."""
    path: str = request.scope["path"]
    if path.startswith("/v1/models"):
        return "anthropic-version" in request.headers
    return path.startswith("/v1/messages")


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    failure = as_api_error(error)
    access.note(request.scope, error=failure.code)
    body = anthropic_error(failure) if _is_anthropics(request) else failure.body
    return json_response(body, failure.status)
