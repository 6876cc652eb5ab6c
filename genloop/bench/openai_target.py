"""A model behind OpenAI's routes, on genloop's gateway or on any other server."""

import importlib.util
import json
from typing import Any

import msgspec

from genloop.bench.workload import Job
from genloop.protocol.errors import SetupError, UnavailableError
from genloop.protocol.request import Chat


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class OpenAITarget:
    takes_ids = True

    def __init__(self, url: str, name: str | None = None, api_key: str | None = None) -> None:
        """Without a name, it is the server's only model."""
        if not importlib.util.find_spec("aiohttp"):
            raise SetupError(
                "Loading an OpenAI-compatible server needs aiohttp. "
                "Install it, or genloop's openai extra."
            )
        if api_key and not api_key.isprintable():
            raise SetupError("The API key has a line end or another control character in it.")
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        names = self._model_names()
        listed = ", ".join(names) or "none"
        if name is None and len(names) != 1:
            raise SetupError(f"Choose a model with --name. Those of {url} are: {listed}.")
        if name is not None and name not in names:
            raise SetupError(f"{url} has no model {name}. Its models are: {listed}.")
        self.name = name or names[0]

    def report(self) -> None:
        """OpenAI's routes say nothing of the cache, drafts or steps."""

    def encode(self, job: Job) -> Any:
        from genloop.bench.http_transport import Request

        body = {
            **job.options,
            "model": self.name,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if not body["ignore_eos"]:
            del body["ignore_eos"]  # It is vLLM's extension, which some servers refuse.
        if isinstance(job.prompt, Chat):
            route = "chat/completions"
            body["messages"] = job.prompt.messages
        else:
            route = "completions"
            body["prompt"] = job.prompt
        headers = {**self._headers, "Content-Type": "application/json"}
        return Request(f"{self._url}/{route}", headers, json.dumps(body).encode())

    def _model_names(self) -> list[str]:
        # Imported here, because aiohttp is optional.
        from genloop.bench.http_transport import describe_refusal, get

        url = f"{self._url}/models"
        try:
            status, body = get(url, self._headers)
        except ConnectionError as error:
            raise UnavailableError(f"{url} did not answer: {error}") from None
        if status != 200:
            advice = {
                401: " Give the server's key in GENLOOP_API_KEY.",
                404: " --url must be the base of OpenAI's routes, which usually ends in /v1.",
            }
            refusal = describe_refusal(status, body).rstrip(".")
            raise SetupError(f"{url} answered {refusal}.{advice.get(status, '')}")
        try:
            return [model.id for model in msgspec.json.decode(body, type=_Models).data]
        except ValueError as error:
            raise SetupError(f"{url} did not answer with a list of models: {error}") from None
