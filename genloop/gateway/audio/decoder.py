"""Decodes uploads off the event loop, and bounds the memory that their samples take."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from starlette.requests import Request

from genloop.client.audio_files import decode_audio
from genloop.client.speech import SpeechQuestion
from genloop.gateway.access import CLIENT_LEFT
from genloop.gateway.errors import ApiError, as_api_error
from genloop.protocol.errors import GenloopError, OverloadedError

THREADS = 2
MAX_OPEN_SECONDS = 4 * 3600
"""The audio of all open requests together. An hour of it takes 230 MB."""


class Decoder:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "gateway-audio")
        self._open: set[SpeechQuestion] = set()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def load(self, request: Request, file: BinaryIO, question: SpeechQuestion) -> None:
        """Give the question its recording, which counts against the budget until `release`."""
        stop = threading.Event()
        decoding: asyncio.Future[Any] = asyncio.get_running_loop().run_in_executor(
            self._threads, lambda: question.load(decode_audio(file, "file", stop))
        )
        # The body has been read, so what comes next is the disconnect.
        leaving = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([decoding, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not decoding.done():
                raise ApiError(CLIENT_LEFT, "The client left before its file had been decoded.")
            decoding.result()
        except GenloopError as error:
            raise as_api_error(error, ["file"]) from None
        finally:
            decoding.cancel()
            leaving.cancel()
            stop.set()
        if sum(each.seconds for each in (question, *self._open)) > MAX_OPEN_SECONDS:
            raise OverloadedError(
                f"The gateway is at its limit of {MAX_OPEN_SECONDS} s of audio in open requests."
            )
        self._open.add(question)

    def release(self, question: SpeechQuestion) -> None:
        self._open.discard(question)
