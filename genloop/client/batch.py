"""Many prompts at once, with their results in order."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from genloop.client.asynchronous import AsyncClient
from genloop.client.prompts import Line
from genloop.client.results import Completion
from genloop.protocol.errors import GenloopError, OverloadedError
from genloop.protocol.request import Chat

# How long to wait before each new try when the server's queue is full.
_PAUSES = (0.1, 0.3, 1, 3, 10, 30, 60)


async def run_lines(
    client: AsyncClient,
    lines: Sequence[Line],
    options: Mapping[str, Any],
    concurrency: int,
    on_done: Callable[[], None],
) -> AsyncIterator[dict[str, Any]]:
    """A record for each line, which has either its result or an error."""
    loop, waiting = asyncio.get_running_loop(), iter(enumerate(lines))
    records = [loop.create_future() for _ in lines]

    async def work() -> None:
        for index, line in waiting:
            head = {"line": line.number} | ({} if line.id is None else {"id": line.id})
            try:
                result = {"error": line.fault} if line.fault else await _run(client, line, options)
            except GenloopError as error:
                result = {"error": str(error)}
            records[index].set_result(head | result)
            on_done()

    async with asyncio.TaskGroup() as workers:
        for _ in range(min(concurrency, len(lines))):
            workers.create_task(work())
        for record in records:
            yield await asyncio.shield(record)


async def _run(client: AsyncClient, line: Line, options: Mapping[str, Any]) -> dict[str, Any]:
    async def ask() -> dict[str, Any]:
        merged: Any = {**options, **line.options}
        if isinstance(line.prompt, Chat):
            return _record(await client.chat(line.prompt.messages, **merged))
        return _record(await client.generate(line.prompt, **merged))

    for pause in _PAUSES:
        try:
            return await ask()
        except OverloadedError:
            await asyncio.sleep(pause)
    return await ask()


def _record(result: Completion) -> dict[str, Any]:
    fields = asdict(result, dict_factory=_json_fields) | {
        "alternatives": [*map(_record, result.alternatives)]
    }
    fields.pop("num_cached_tokens", None)  # It would make two runs of one file differ.
    return {
        key: value
        for key, value in fields.items()
        if value not in (None, [], ()) and (value or key != "reasoning_content")
    }


def _json_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A token's bytes become a list of numbers, and are left out where it has none."""
    return {
        name: list(value) if isinstance(value, bytes) else value
        for name, value in fields
        if value is not None
    }
