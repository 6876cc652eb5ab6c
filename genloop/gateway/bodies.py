"""Reads requests' bodies, within limits of size and time."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from genloop.gateway.errors import ApiError

T = TypeVar("T")

MAX_BODY_BYTES = 8 << 20
MAX_BUFFERED_BYTES = 256 << 20
MAX_COMMAS = 1 << 20
MAX_NESTING_MARKS = 1 << 17
BODY_SECONDS = 60
_SMALL_BODY_BYTES = 64 << 10


class BodyReader:
    """Large bodies share one memory budget and one thread, so small ones never wait for them."""

    def __init__(self) -> None:
        self._buffered = 0
        self._thread = ThreadPoolExecutor(1, "gateway-bodies")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def read(self, request: Request, interpret: Callable[[dict[str, Any]], T]) -> T:
        """What `interpret` makes of the request's JSON object. It may run on another thread."""
        async with self.received(request, _check_size) as data:
            return await self.parse(data, lambda data: interpret(_parse(data)))

    @contextlib.asynccontextmanager
    async def received(
        self, request: Request, check_size: Callable[[int], None]
    ) -> AsyncIterator[bytearray]:
        """The request's body, which counts against the budget until the block ends."""
        data = bytearray()
        try:
            await self._receive(request, data, check_size)
            yield data
        finally:
            self._buffered -= len(data)

    async def parse(self, data: bytearray, parser: Callable[[bytearray], T]) -> T:
        if len(data) <= _SMALL_BODY_BYTES:
            return parser(data)
        return await asyncio.get_running_loop().run_in_executor(self._thread, parser, data)

    async def _receive(
        self, request: Request, data: bytearray, check_size: Callable[[int], None]
    ) -> None:
        check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    data += piece
                    self._buffered += len(piece)
                    check_size(len(data))
                    if len(data) > _SMALL_BODY_BYTES and self._buffered > MAX_BUFFERED_BYTES:
                        message = "The gateway is receiving too many large bodies at once."
                        raise ApiError(503, message, code="unavailable")
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
        except ClientDisconnect:
            raise ApiError(400, "The client left before it had sent the body.") from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.")


def _parse(data: bytearray) -> dict[str, Any]:
    # The parser holds the GIL throughout, for a time that grows with the number of values.
    # Counting punctuation bounds that quickly. Lists, objects and keys cost the most.
    if data.count(b",") > MAX_COMMAS:
        raise ApiError(413, f"The body has more than {MAX_COMMAS} commas.")
    if sum(map(data.count, b":[{")) > MAX_NESTING_MARKS:
        message = f"The body has more than {MAX_NESTING_MARKS} colons and opening brackets."
        raise ApiError(413, message)
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return body
