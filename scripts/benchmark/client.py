"""The levels of load that a server is timed at, over gRPC or through OpenAI's routes."""

import contextlib
import functools
import itertools
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from contender import FAILED, Figures, Work

from genloop.bench import summary
from genloop.bench.load import Load, Run
from genloop.bench.openai_target import OpenAITarget
from genloop.bench.summary import Objectives, Summary
from genloop.bench.target import Target
from genloop.bench.workload import Job, Lane, Lengths, Workload, concurrent
from genloop.client.exchange import is_http

Plan = dict[str, Callable[[], Any]]
"""The name of each figure, and the function that measures it."""

LONG_PROMPTS = ((32, 1024), (8, 4096))
"""Streams, and the tokens of each prompt."""
_REQUESTS_A_STREAM = 4


class RequestsFailedError(Exception):
    pass


class Client(contextlib.ExitStack):
    def __init__(self, work: Work, url: str, log: Path, adapters: Sequence[str] = ()) -> None:
        """`log` is the server's. Its end is shown if a request fails."""
        super().__init__()
        self._work = work
        self._log = log
        self._adapters = adapters
        if is_http(url):
            self._targets: dict[bool, Any] = {False: OpenAITarget(url)}
        else:
            self._targets = {ids: Target(url, "genloop", ids) for ids in (False, True)}
        processes = 6 if work.on_gpu else 1
        self._load = self.enter_context(Load(url, processes, timeout=work.patience / 3))

    def follow(self, plan: Plan) -> Iterator[Figures]:
        """Warms the server up, yields to say that it is ready, and then yields each figure."""
        for streams in self._work.levels:
            self.level(streams, streams, tokens_out=16)
        yield {}
        for name, measure in plan.items():
            try:
                figure = msgspec.to_builtins(measure())
            except RequestsFailedError as error:
                yield {FAILED: [f"{name}: {error}"]}
            else:
                yield {name: figure}

    def levels(self) -> Plan:
        return {
            f"streams_{streams}": functools.partial(self.steady_level, streams)
            for streams in self._work.levels
        }

    def sweep(self) -> Plan:
        return self.levels() | {"idle_ttft_ms": self._idle_first_token}

    def with_ids(self) -> Plan:
        return {
            f"with_ids_{streams}": functools.partial(self.steady_level, streams, token_ids=True)
            for streams in (1, self._work.batch)
        }

    def long_prompts(self) -> Plan:
        return {
            f"long_{streams}_x_{tokens}": functools.partial(
                self.steady_level, streams, requests_a_stream=2, tokens_in=tokens
            )
            for streams, tokens in (LONG_PROMPTS if self._work.on_gpu else ())
        }

    def contexts(self) -> Plan:
        def tpot(context: int) -> float:
            return self.level(1, 3, tokens_in=context - 24, tokens_out=48).tpot_ms.p50

        contexts = (200, 2000) if self._work.on_gpu else ()
        return {f"tpot_ms_at_{context}": functools.partial(tpot, context) for context in contexts}

    def prefill(self) -> Plan:
        def ttft(requests: int, **lengths: int) -> float:
            return self.level(1, requests, tokens_out=1, **lengths).ttft_ms.p50

        if not self._work.on_gpu:
            return {}
        return {
            "uncached_ttft_ms": lambda: ttft(5, tokens_in=2016),
            "cached_ttft_ms": lambda: ttft(11, tokens_in=16, shared_prefix=2000),
            "joined_gap_ms": self._long_prompt_joins,
        }

    def steady_level(
        self, streams: int, requests_a_stream: int = _REQUESTS_A_STREAM, **kind: Any
    ) -> Summary:
        """A level after a short one of its kind, so that little in it runs for the first time."""
        self.level(streams, streams, tokens_out=4, **kind)
        return self.level(streams, requests_a_stream * streams, **kind)

    def level(self, streams: int, requests: int, token_ids: bool = False, **lengths: int) -> Any:
        run = self._run(concurrent(self._jobs(requests, **lengths), streams), token_ids)
        result = summary.summarize(run, Objectives())
        result.concurrency = streams
        return result

    def _jobs(
        self, count: int, tokens_in: int = 0, tokens_out: int = 0, shared_prefix: int = 0
    ) -> list[Job]:
        tokens_in = tokens_in or self._work.tokens
        tokens_out = tokens_out or self._work.tokens
        workload = Workload(
            tokens_in=Lengths(tokens_in, tokens_in),
            tokens_out=Lengths(tokens_out, tokens_out),
            shared_prefix=shared_prefix,
        )
        jobs = list(itertools.islice(workload.jobs(random.Random(), as_ids=True), count))
        if not self._adapters:
            return jobs
        turns = zip(jobs, itertools.cycle(self._adapters))
        return [Job(job.prompt, {**job.options, "lora_name": name}) for job, name in turns]

    def _run(self, lanes: list[Lane], token_ids: bool = False) -> Run:
        """Raises unless every request made all of its tokens."""
        run = self._load.run(self._targets[token_ids], lanes)
        errors = [trace.error for trace in run.traces if trace.error]
        asked = sum(job.options["max_tokens"] for lane in lanes for job in lane.jobs)
        made = sum(trace.output_tokens for trace in run.traces)
        if errors:
            print(log_tail(self._log), file=sys.stderr)
            raise RequestsFailedError(f"{len(errors)} of {len(run.traces)} failed: {errors[0]}")
        if made != asked:
            raise RequestsFailedError(f"the server made {made} tokens of the {asked} asked for")
        return run

    def _idle_first_token(self) -> summary.Percentiles | None:
        """Short requests, spaced so that the server has nothing to do when each one comes."""
        spacing = 0.02 + 1.5 * self.level(1, 2, tokens_out=4).seconds / 2
        jobs = self._jobs(25 if self._work.on_gpu else 7, tokens_out=4)
        lanes = [Lane(spacing * number, [job]) for number, job in enumerate(jobs, 1)]
        return summary.summarize(self._run(lanes), Objectives()).ttft_ms

    def _long_prompt_joins(self) -> summary.Percentiles | None:
        """The gaps of 32 streams, when a prompt of 4,000 tokens arrives halfway through them."""
        alone = self._run(concurrent(self._jobs(32), 32))
        halfway = statistics.median(trace.ended - trace.sent for trace in alone.traces) / 2
        late = Lane(halfway, self._jobs(1, tokens_in=4000, tokens_out=1))
        traces = self._run([*concurrent(self._jobs(32), 32), late]).traces
        # Gaps count from when all 32 are live, so that their own prompts are not measured.
        live = max(trace.chunks[0] for trace in traces if trace.prompt_tokens != 4000)
        tails = [t._replace(chunks=[each for each in t.chunks if each >= live]) for t in traces]
        return summary.percentiles([gap for trace in tails for gap in summary.gaps(trace)])


def log_tail(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return "\n".join([f"The end of {log.name}:", *(line[:300] for line in lines[-40:])])
