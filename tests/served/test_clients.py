import asyncio
import gc
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from genloop import (
    AsyncClient,
    Client,
    FinishReason,
    InvalidRequestError,
    OverloadedError,
    SetupError,
    UnavailableError,
)
from tests.support.oracle import Oracle
from tests.support.serving import logged_errors, serve, steps_when_idle

SEEDED = {"seed": 3, "max_tokens": 20, "ignore_eos": True}
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
# A tiny model runs hundreds of steps a second, even on a machine that is slow to cancel.
SOON = 1000


def joined(chunks):
    assert [chunk.finish_reason is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    return "".join(c.text for c in chunks), [i for chunk in chunks for i in chunk.token_ids]


@pytest.fixture
def stops_soon(server):
    before = steps_when_idle(server)
    return lambda: steps_when_idle(server) - before < SOON


def test_streaming_gives_what_generate_gives(client):
    whole = client.generate("héllo", **SEEDED)
    assert (len(whole.token_ids), whole.num_input_tokens) == (20, 6)
    assert whole.finish_reason is FinishReason.LENGTH
    assert joined(list(client.stream("héllo", **SEEDED))) == (whole.text, whole.token_ids)


async def test_the_async_client_gives_the_same(server, client):
    expected = client.generate("héllo", **SEEDED)
    async with AsyncClient(server.url) as async_client:
        assert await async_client.generate("héllo", **SEEDED) == expected
        chunks = [chunk async for chunk in async_client.stream("héllo", **SEEDED)]
    assert joined(chunks) == (expected.text, expected.token_ids)


def test_token_ids_and_numpy_values_are_taken(client):
    expected = client.generate("!#", **SEEDED)
    assert client.generate([0, 2], **SEEDED) == expected
    assert client.generate(np.array([0, 2]), **SEEDED | {"seed": np.int64(3)}) == expected
    assert client.generate([], **SEEDED) == client.generate("", **SEEDED)


def test_a_stop_string_ends_the_stream(client):
    text = client.generate("a", seed=1, max_tokens=200, ignore_eos=True).text
    stop = next(text[i : i + 2] for i in range(10, len(text)) if text[i : i + 2].isalnum())
    chunks = list(client.stream("a", seed=1, stop=stop, **ENDLESS))
    assert (joined(chunks)[0], chunks[-1].finish_reason) == (text.partition(stop)[0], "stop")


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda n: client.generate("a", max_tokens=n, min_tokens=n), range(1, 41))
        )
    assert [len(result.token_ids) for result in results] == list(range(1, 41))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"top_p": 1.01}, "^top_p must be from 0 to 1, not 1.01$"),
        ("a", {"tempreature": 1}, "did you mean temperature"),
        ("a", {"stop": object()}, "cannot be a object"),
        ("a" * 4096, {}, "text_input has 4096 tokens; the limit is 4095"),
        ([260], {}, "token id 260; ids run from 0 to 259"),
        ([2**31], {}, "not an INT32"),
        ([1.5], {}, "must be text or token ids"),
        (["two", "prompts"], {}, "must be text or token ids"),
        (b"bytes", {}, "must be text or token ids"),
        ("\ud800", {}, "must be text or token ids"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_request_is_refused_and_harms_no_other(client, prompt, options, message):
    neighbour = client.stream("a", **SEEDED)
    with pytest.raises(InvalidRequestError, match=message):
        client.generate(prompt, **options)
    assert joined(list(neighbour))[1] == client.generate("a", **SEEDED).token_ids


def test_cancel_ends_the_stream_with_a_last_chunk(client, stops_soon):
    stream = client.stream("a", **ENDLESS)
    chunks = [next(stream), next(stream)]
    stream.cancel()
    stream.cancel()
    chunks += stream
    assert chunks[-1].finish_reason is FinishReason.CANCELLED
    assert len(joined(chunks)[1]) < SOON
    assert stops_soon()


def test_breaking_out_of_a_stream_cancels_it(client, stops_soon):
    for _ in client.stream("a", **ENDLESS):
        break
    assert stops_soon()


def test_closing_a_client_cancels_its_streams(server, stops_soon):
    with Client(server.url) as client:
        stream = client.stream("a", **ENDLESS)
    assert list(stream)[-1].finish_reason is FinishReason.CANCELLED
    assert stops_soon()
    with pytest.raises(UnavailableError, match="closed"):
        client.generate("a")


async def test_every_way_of_leaving_an_async_call_cancels_it(server, stops_soon):
    async with AsyncClient(server.url) as client:
        async for _ in client.stream("a", **ENDLESS):
            break
        async with client.stream("a", **ENDLESS) as stream:
            await anext(stream)
        assert [chunk async for chunk in stream][-1].finish_reason is FinishReason.CANCELLED
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.generate("a", **ENDLESS), 0.05)
        gc.collect()
        assert await asyncio.to_thread(stops_soon)
        kept = client.stream("a", **ENDLESS)
    assert [chunk async for chunk in kept][-1].finish_reason is FinishReason.CANCELLED


async def test_a_storm_of_cancels_that_race_the_end(server):
    async def race(client, i):
        stream = client.stream("a", max_tokens=1 + i % 4, ignore_eos=True)
        chunks = [await anext(stream)] if i % 2 else []
        stream.cancel()
        return joined(chunks + [chunk async for chunk in stream])

    async with AsyncClient(server.url) as client:
        for _ in range(5):
            await asyncio.gather(*(race(client, i) for i in range(200)))
        assert len((await client.generate("a", **SEEDED)).token_ids) == 20
    assert logged_errors(server) == []


async def test_an_unknown_model_and_an_absent_server_are_unavailable(server):
    with (
        Client(server.url, model="absent") as client,
        pytest.raises(UnavailableError, match="absent"),
    ):
        client.generate("a")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        with Client(url) as client, pytest.raises(UnavailableError, match=url):
            client.generate("a")
        async with AsyncClient(url) as client:
            with pytest.raises(UnavailableError, match=url):
                await client.generate("a")


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_an_http_address_is_refused(kind):
    with pytest.raises(SetupError, match="Give Triton's gRPC address"):
        kind("http://127.0.0.1:8080/v1")


async def test_a_full_queue_refuses_and_a_cancel_frees_the_slot(tiny, device):
    with serve(tiny(), device, max_streams=1, max_queue=1, max_context=4096) as server:
        async with AsyncClient(server.url) as client:
            running = client.stream("a", **ENDLESS)
            await anext(running)
            others = [asyncio.create_task(client.generate("a", **SEEDED)) for _ in range(2)]
            [refused], [queued] = await asyncio.wait(others, return_when=asyncio.FIRST_COMPLETED)
            assert isinstance(refused.exception(), OverloadedError)
            running.cancel()
            assert len((await queued).token_ids) == 20
        assert steps_when_idle(server) < SOON


async def test_slots_and_cache_are_reused_without_changing_what_is_sent(tiny, device):
    """On a GPU two of these fill the cache as they grow, so the younger is preempted."""
    prompts = [[i] * (230 + i) for i in range(8)]
    limits = {"max_context": 512, "max_streams": 2, "cache_memory": 3 * 256 * 512}
    oracle = Oracle(tiny())
    with serve(
        tiny(), device, **limits | ({"cache_memory": 2**20} if device == "cpu" else {})
    ) as server:
        async with AsyncClient(server.url) as client:

            async def read(prompt):
                return joined(
                    [c async for c in client.stream(prompt, temperature=0, max_tokens=60)]
                )

            results = await asyncio.gather(*map(read, prompts))
    for prompt, (text, ids) in zip(prompts, results, strict=True):
        oracle.check_greedy(device, prompt, ids, 60)
        assert text == oracle.tokenizer.decode(ids, skip_special_tokens=True)
