"""gRPC clients for a generation model."""

from genloop.client.asynchronous import AsyncClient, AsyncStream
from genloop.client.blocking import Client, Stream
from genloop.client.results import Chunk, Completion, ToolCall

__all__ = ["AsyncClient", "AsyncStream", "Chunk", "Client", "Completion", "Stream", "ToolCall"]
