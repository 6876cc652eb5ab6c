#!/usr/bin/env python3
"""Send `genloop serve` mixed traffic at ten times its stream limit, and check its promise: every
request ends exactly once, and none harms another. Exits with 1 if that does not hold."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import psutil
import tokenizers
from benchmark.weights import SHAPES, write_checkpoint
from tritonclient.grpc import service_pb2_grpc

import genloop
from genloop.client.inspection import describe
from genloop.client.protobuf import infer_request
from genloop.dialects import vllm
from genloop.protocol.errors import untag
from genloop.repository.source import DEFAULT_MODEL

STREAMS = 8
PATIENCE = 120
SEEDS = range(16)
BAD = [{"top_p": 2}, {"temprature": 1}, {"logit_bias": {10**9: 1}}, {"max_tokens": "many"}]
# Each structure, and a pattern that every output of it matches.
STRUCTURES = [
    ({"regex": "[a-f]{2,6}-[0-9]{2}"}, "[a-f]{2,6}-[0-9]{2}"),
    ({"choice": ["left", "right"]}, "left|right"),
    (
        {"json": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3}},
        r"\[([12](, ?[12])*)?\]",
    ),
    ({"grammar": 'start: "(" ("x" | "y") ")"'}, r"\([xy]\)"),
]
# So ambiguous that each mask is slower than the last, until the engine gives the request up.
SLOW_GRAMMAR = {"grammar": "start: x+\nx: /[a-z ]/ | x x"}
END_TOKEN = "<end>"
# With the default model's. They are banned there, so that the text grows long enough to be slow.
END_TOKENS = [END_TOKEN, "<|im_end|>"]
# The growth that counts as flat, from the end of the run's first quarter to its end.
FLAT_MEBIBYTES = 32


class Broken(Exception):
    """The promise does not hold."""


class Traffic:
    """Each kind of request is a method, which says how the request ended."""

    def __init__(self, addresses: dict[str, str], exact: bool, transport_cancels: bool) -> None:
        self._addresses = addresses
        self._exact = exact
        self._client = genloop.AsyncClient(addresses["gRPC"])
        self._channel = grpc.aio.insecure_channel(addresses["gRPC"])
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._expected: dict[int, list[int]] = {}
        self._expected_beams: dict[int, list[int]] = {}
        self._chance = random.Random(0)
        self._kinds = [self.seeded] * 3 + [self.counted] * 2 + [self.cancelled, self.bad]
        self._kinds += [self.http, self.gateway] + [self.torn] * (3 * transport_cancels)
        self._kinds += [self.structured, self.scored, self.drafted, self.completed, self.searched]
        self.endings: Counter[str] = Counter()
        self.overloads = 0

    async def learn(self) -> None:
        for seed in SEEDS:
            self._expected[seed] = await self._seeded_ids(seed)
            self._expected_beams[seed] = await self._searched_ids(seed)

    async def send(self, requests: int) -> None:
        async def worker() -> None:
            for turn in turns:
                # A slow grammar delays every stream until it is given up, so it is rare.
                is_slow = turn % 50 == 10
                kind = self.ambiguous if is_slow else self._chance.choice(self._kinds)
                try:
                    ending = await self._until_admitted(kind)
                except TimeoutError:
                    ending = "BROKEN: hung"
                except Broken as error:
                    ending = f"BROKEN: {error}"
                except (genloop.GenloopError, grpc.RpcError, OSError) as error:
                    ending = f"FAILED: {type(error).__name__}"
                    await asyncio.sleep(1)
                self.endings[f"{kind.__name__}: {ending}"] += 1

        turns = iter(range(requests))
        await asyncio.gather(*(worker() for _ in range(10 * STREAMS)))

    async def _until_admitted(self, kind: Callable[[], Awaitable[str]]) -> str:
        while True:
            try:
                return await asyncio.wait_for(kind(), PATIENCE)
            except genloop.OverloadedError:
                self.overloads += 1
                await asyncio.sleep(self._chance.random() / 2)

    async def close(self) -> None:
        await self._client.close()
        await self._channel.close()

    async def seeded(self) -> str:
        seed = self._chance.choice(SEEDS)
        if await self._seeded_ids(seed) == self._expected[seed]:
            return "unchanged"
        if self._exact:
            raise Broken("a seeded output changed")
        return "changed in half precision"

    async def searched(self) -> str:
        seed = self._chance.choice(SEEDS)
        if await self._searched_ids(seed) == self._expected_beams[seed]:
            return "unchanged"
        if self._exact:
            raise Broken("a beam search's output changed")
        return "changed in half precision"

    async def _searched_ids(self, seed: int) -> list[int]:
        stream = self._client.stream([64 + seed] * 3, num_beams=2 + seed % 3, max_tokens=8)
        return [token async for chunk in stream for token in chunk.token_ids]

    async def counted(self) -> str:
        """Read to the stream's close, so that anything after the end would be seen."""
        count = self._chance.randint(1, 12)
        messages = [message async for message in self._plain_call(count)]
        ends = [bool(message.error_message) or _is_final(message) for message in messages]
        if ends != [False] * (len(ends) - 1) + [True]:
            raise Broken(f"it ended {sum(ends)} times")
        if error := messages[-1].error_message:
            raise untag(error) or genloop.UnavailableError(error)
        sizes = [output.shape[0] for m in messages for output in m.infer_response.outputs]
        if sum(sizes) != count:
            raise Broken("tokens were lost or repeated")
        return "whole"

    async def cancelled(self) -> str:
        stream = self._client.stream(self._prompt(), max_tokens=200, ignore_eos=True, n=2)
        await asyncio.sleep(self._chance.random() / 10)
        stream.cancel()
        if sum([chunk.finish_reason is not None async for chunk in stream]) != 2:
            raise Broken("a sequence did not end once")
        return "ended"

    async def bad(self) -> str:
        with contextlib.suppress(genloop.InvalidRequestError):
            await self._client.generate(self._prompt(), **self._chance.choice(BAD))
            raise Broken("bad input was accepted")
        return "refused"

    async def structured(self) -> str:
        structure, pattern = self._chance.choice(STRUCTURES)
        answer = await self._client.generate(
            self._prompt(), structured_outputs=structure, max_tokens=32
        )
        if answer.finish_reason != "stop" or not re.fullmatch(pattern, answer.text):
            raise Broken(f"an output is not of the form {pattern}")
        return "well formed"

    async def ambiguous(self) -> str:
        """It may be given up, but no other request may fail with it."""
        try:
            answer = await self._client.generate(
                self._prompt(),
                structured_outputs=SLOW_GRAMMAR,
                max_tokens=200,
                bad_words=END_TOKENS,
            )
        except genloop.GenerationError as error:
            if "structured_outputs" not in str(error):
                raise
            return "given up"
        if not re.fullmatch("[a-z ]+", answer.text):
            raise Broken("an output is not in its grammar")
        return "well formed"

    async def scored(self) -> str:
        count = self._chance.randint(0, 20)
        answer = await self._client.generate(
            self._prompt(), logprobs=count, max_tokens=8, ignore_eos=True, n=2
        )
        for each in (answer, *answer.alternatives):
            if [token.token_id for token in each.logprobs] != each.token_ids:
                raise Broken("the logprobs are not of the tokens")
            if any(token.logprob > 0 or len(token.top) != count for token in each.logprobs):
                raise Broken("a token's logprobs are wrong")
        return "whole"

    async def drafted(self) -> str:
        """With two tokens to choose from, the text repeats itself, and so gets n-gram drafts."""
        pair = self._chance.sample(range(64, 96), 2)
        answer = await self._client.generate(
            pair * 8, logit_bias=dict.fromkeys(pair, 100), max_tokens=16
        )
        if len(answer.token_ids) != 16 or not set(answer.token_ids) <= set(pair):
            raise Broken("tokens were lost, or a wrong draft was kept")
        return "whole"

    async def completed(self) -> str:
        """A whole answer from the gateway, with logprobs."""
        count = self._chance.randint(1, 12)
        fields = {"prompt": self._prompt(), "max_tokens": count, "ignore_eos": True, "logprobs": 2}
        async with self._posted("OpenAI", "/v1/completions", fields) as reader:
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        status = head[9:12].decode()
        if status == "429":
            raise genloop.OverloadedError
        if status != "200":
            return f"FAILED: status {status}"
        [choice] = json.loads(body)["choices"]
        if len(choice["logprobs"]["tokens"]) != count:
            raise Broken("tokens were lost or repeated")
        return "whole"

    async def http(self) -> str:
        path = "/v2/models/genloop/generate_stream"
        return await self._leave_early("HTTP", path, {"input_ids": self._prompt()})

    async def gateway(self) -> str:
        return await self._leave_early("OpenAI", "/v1/completions", {"prompt": self._prompt()})

    async def torn(self) -> str:
        """A gRPC cancel, often racing the last response."""
        call = self._plain_call(self._chance.randint(1, 4))
        for _ in range(self._chance.randint(0, 4)):
            await call.read()
        call.cancel()
        return "cancelled"

    def _prompt(self) -> list[int]:
        return self._chance.choices(range(256), k=self._chance.randint(1, 40))

    async def _seeded_ids(self, seed: int) -> list[int]:
        prompt = [*range(20), *[seed] * seed]
        stream = self._client.stream(prompt, seed=seed, max_tokens=8, top_k=50, temperature=0.1)
        return [token async for chunk in stream for token in chunk.token_ids]

    def _plain_call(self, count: int) -> Any:
        inputs = {"input_ids": self._prompt(), "max_tokens": [count]}
        inputs |= {"stream": [True], "ignore_eos": [True]}
        return self._stub.ModelStreamInfer(
            iter([infer_request("genloop", vllm.INPUTS, inputs, ["token_ids"])])
        )

    @contextlib.asynccontextmanager
    async def _posted(
        self, service: str, path: str, fields: dict[str, Any]
    ) -> AsyncIterator[asyncio.StreamReader]:
        body = json.dumps(fields)
        head = f"POST {path} HTTP/1.1\r\nHost: soak\r\nContent-Type: application/json\r\n"
        head += f"Connection: close\r\nContent-Length: {len(body)}\r\n"
        reader, writer = await asyncio.open_connection(*self._addresses[service].split(":"))
        with contextlib.closing(writer):
            writer.write(f"{head}\r\n{body}".encode())
            yield reader

    async def _leave_early(self, service: str, path: str, prompt: dict[str, Any]) -> str:
        fields = prompt | {"stream": True, "max_tokens": 60, "ignore_eos": True}
        async with self._posted(service, path, fields) as reader:
            if self._chance.random() < 0.3:
                await asyncio.sleep(self._chance.random() / 50)
                return "left at once"
            status = (await reader.readline())[9:12].decode()
        if status == {"OpenAI": "429", "HTTP": "400"}[service]:
            raise genloop.OverloadedError
        return "left in mid-stream" if status == "200" else f"FAILED: status {status}"


def _is_final(message: Any) -> bool:
    return bool(message.infer_response.parameters["triton_final_response"].bool_param)


def write_model(shape: str, folder: Path) -> None:
    """Random weights, with a tokenizer that has what grammars need: all bytes and an end token."""
    write_checkpoint(shape, folder)
    config = json.loads((folder / "config.json").read_text())
    end_id = config["vocab_size"] - 1
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"\u0120w{i}" for i in range(len(pieces), end_id)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END_TOKEN])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": end_id}))


@contextlib.contextmanager
def serving(model: str, flags: list[str]) -> Iterator[tuple[psutil.Process, dict[str, str]]]:
    ports = [f"--{name}-port=0" for name in ("http", "grpc", "metrics", "openai", "health")]
    limits = [f"--max-streams={STREAMS}", f"--max-queue={8 * STREAMS}", "--max-context=256"]
    command = [sys.executable, "-m", "genloop", "serve", model, *ports, *limits, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            addresses: dict[str, str] = {}
            while "OpenAI" not in addresses:
                if not (line := process.stderr.readline()):
                    sys.exit("The server did not start.")
                print(line, end="", file=sys.stderr)
                addresses |= re.findall(r"^  (\w+) +(?:http://)?([\d.:]+)", line)
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
            yield psutil.Process(process.pid), addresses
        finally:
            process.terminate()
            process.wait()


def memory(launcher: psutil.Process, on_gpu: bool) -> dict[str, float]:
    """In MiB, of the launcher with its gateway, the server and the stubs."""
    processes = [launcher, *launcher.children(recursive=True)]
    used = {"host": sum(process.memory_info().rss for process in processes) / 2**20}
    if on_gpu:
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader"]
        rows = re.findall(r"(\d+), (\d+)", subprocess.check_output(query, text=True))
        pids = {str(process.pid) for process in processes}
        used["GPU"] = sum(int(size) for pid, size in rows if pid in pids)
    return used


async def soak(launcher: psutil.Process, addresses: dict[str, str], args: Any) -> list[str]:
    on_gpu = args.device == "cuda"
    traffic, samples = Traffic(addresses, not on_gpu, args.transport_cancels), []
    await traffic.learn()
    for _ in range(4):
        await traffic.send(args.requests // 4)
        samples.append(memory(launcher, on_gpu))
    await traffic.close()

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    restarts = json.load(opener.open(f"http://{addresses['health']}/live"))["restarts"]
    for ending, count in sorted(traffic.endings.items()):
        print(f"{count:7,}  {ending}")
    print(f"{traffic.endings.total():7,}  requests; restarts: {restarts}")
    print(f"{traffic.overloads:7,}  times one was refused as overloaded, and sent again")
    faults = [ending for ending in traffic.endings if "BROKEN" in ending]
    if not restarts:  # A restart sets the counts back to 0.
        report = describe(addresses["gRPC"], "genloop")
        print(f"{report.drafted_tokens:7,}  drafts, of which {report.accepted_tokens:,} held")
        if args.speculate != "none" and not report.accepted_tokens:
            faults.append("no draft was accepted")
    for place in samples[0]:
        print(f"{place} MiB after each quarter:", *(f"{each[place]:.0f}" for each in samples))
        if samples[-1][place] - samples[0][place] > FLAT_MEBIBYTES and not args.transport_cancels:
            faults.append(f"{place} memory grew")
    if not (args.transport_cancels and restarts):
        faults += [ending for ending in traffic.endings if "FAILED" in ending]
    return faults + (["the server restarted"] if restarts and not args.transport_cancels else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to serve.")
    parser.add_argument("--requests", type=int, default=20000)
    parser.add_argument("--transport-cancels", action="store_true", help="restarts are allowed")
    parser.add_argument("--shape", choices=SHAPES, default="tiny", help="of the random weights")
    parser.add_argument("--default-model", action="store_true", help="in place of random weights")
    parser.add_argument("--speculate", default="ngram", help="as for serve, or none")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args, flags = parser.parse_known_args()
    if args.speculate != "none":
        # A fixed length, or a full batch would seldom get drafts. A later flag overrides it.
        flags = [f"--speculate={args.speculate}", "--draft-tokens=3", *flags]
    with tempfile.TemporaryDirectory() as scratch:
        model = DEFAULT_MODEL
        if not args.default_model:
            os.environ["GENLOOP_CACHE"] = scratch
            model = str(Path(scratch, "checkpoint"))
            write_model(args.shape, Path(model))
        with serving(model, [f"--device={args.device}", *flags]) as (launcher, addresses):
            faults = asyncio.run(soak(launcher, addresses, args))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
