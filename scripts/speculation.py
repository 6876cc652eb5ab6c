#!/usr/bin/env python3
"""Time speculation and structured output on real weights, at the gRPC client.

Every server is started first. They then answer each prompt in turn, so that a drift in the
machine's speed falls on all alike. Answers are greedy, and the time includes the prompt's.
"""

import argparse
import contextlib
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from genloop.bench.load import Load
from genloop.bench.session import Bench
from genloop.bench.summary import Summary
from genloop.bench.target import Target
from genloop.bench.workload import Lengths, Workload
from genloop.client.prompts import Line
from genloop.launcher.installation import Installation
from genloop.launcher.launch import launch
from genloop.launcher.served import Served, choose_device
from genloop.protocol.limits import Limits
from genloop.protocol.request import Chat
from genloop.protocol.settings import Settings
from genloop.repository.source import DEFAULT_MODEL

LETTER = """Dear Ms Harper,

Thank you for your order of twelve garden chairs, which we recieved on Monday. The chairs are \
made of oak and will be oiled before they leave our workshop. We expect to deliver them in the \
second week of May, and our driver will telephone you on the day before. If the date does not suit \
you, please tell us and we will find another. The invoice is enclosed, and payment is due within \
thirty days of delivery.

Yours sincerely,
The workshop"""
CODE = '''def summarize(rows):
    """Count the orders and add up their prices, by customer."""
    result = {}
    for row in rows:
        if row["status"] == "cancelled":
            continue
        entry = result.setdefault(row["customer"], {"orders": 0, "total": 0.0})
        entry["orders"] += 1
        entry["total"] += row["price"] * row["quantity"]
    return sorted(result.items(), key=lambda item: item[1]["total"], reverse=True)'''
LOG = """09:01:12 INFO the scheduler started with four workers
09:01:40 ERROR could not open the file reports/march.csv: permission denied
09:02:05 INFO the nightly backup finished in 212 seconds
09:03:31 ERROR the connection to the billing database timed out after 30 seconds
09:04:10 INFO 18 invoices were sent to the printer
09:05:47 ERROR the disk /var/spool is 97 percent full and new jobs are refused"""
WORK = {
    "quoting": [
        f"Correct the spelling in this letter, and give the whole letter back.\n\n{LETTER}",
        f"Rename the variable `result` to `totals` in this function.\n\n```python\n{CODE}\n```",
        f"Copy the lines of this log that contain ERROR, word for word.\n\n{LOG}",
    ],
    "open-ended": [
        "Write a short story about a lighthouse keeper who finds a map.",
        "Explain why the sky is blue.",
        "What should I think about before adopting a dog?",
    ],
}
# More people than fit in an answer, so that both kinds of stream run to their full length.
PEOPLE = "List forty imaginary people in JSON, each with a name, an age and a hobby."
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "hobby": {"type": "string"}}
SCHEMA = {
    "type": "array",
    "minItems": 40,
    "items": {"properties": PERSON, "required": [*PERSON], "type": "object"},
}
STREAMS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default=DEFAULT_MODEL)
    parser.add_argument("--in-process", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    args = parser.parse_args()

    kinds = {
        "plain": {},
        "ngram": {"speculate": "ngram"},
        "draft model": {"speculate": args.draft},
        "draft model, 3 tokens": {"speculate": args.draft, "draft_tokens": 3},
    }
    with servers(args, kinds) as benches:
        print(f"\n| Tokens a second, one stream | {' | '.join(WORK)} |\n|---|---|---|")
        results = [one_stream(benches, prompts, args) for prompts in WORK.values()]
        for kind in kinds:
            print(f"| {kind} | {' | '.join(cell(runs[kind], runs['plain']) for runs in results)} |")
        free, guided = many_streams(benches["plain"], args)
        print(f"\n{STREAMS} streams: {free:,.0f} free, {guided:,.0f} with a schema", end=" ")
        print(f"({guided / free:.0%})")


Server = tuple[Target, Load]


@contextlib.contextmanager
def servers(args: argparse.Namespace, kinds: dict[str, dict]) -> Iterator[dict[str, Server]]:
    device = choose_device(print)

    def start(speculation: dict) -> Server:
        # Without the prefix cache, or a repeat would skip its prompt.
        settings = Settings(
            limits=Limits(max_context=512, max_streams=STREAMS),
            in_process=args.in_process,
            prefix_cache=False,
            **speculation,
        )
        served = Served(args.model, settings, device)
        server, [name] = stack.enter_context(launch(served, Installation.find()))
        load = stack.enter_context(Load(server.url, 2 if device == "cuda" else 1, timeout=600))
        return Target(server.url, name), load

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        yield dict(zip(kinds, threads.map(start, kinds.values()), strict=True))


def ask(server: Server, prompt: str, tokens: int, streams: int = 1, **options: object) -> Summary:
    line = Line(1, Chat([{"role": "user", "content": prompt}]), options)
    workload = Workload(lines=[line], tokens_out=Lengths(tokens, tokens))
    summary = Bench(*server, workload).at_concurrency(streams, streams)
    assert not summary.errors, summary.errors
    return summary


def one_stream(
    benches: dict[str, Server], prompts: list[str], args: argparse.Namespace
) -> dict[str, list[Summary]]:
    """For each kind of server, the median run of each prompt."""
    medians = defaultdict(list)
    for prompt in prompts:
        runs = defaultdict(list)
        for _ in range(args.repeats):
            for kind in random.sample(list(benches), len(benches)):
                runs[kind].append(ask(benches[kind], prompt, args.tokens))
        for kind, summaries in runs.items():
            medians[kind].append(sorted(summaries, key=lambda s: s.seconds)[args.repeats // 2])
    return medians


def many_streams(server: Server, args: argparse.Namespace) -> list[float]:
    cases = [{"ignore_eos": True}, {"structured_outputs": {"json": SCHEMA}}]
    ask(server, PEOPLE, 2, **cases[1])  # The schema is compiled once.
    rounds = [
        [ask(server, PEOPLE, args.tokens, STREAMS, temperature=0.7, **case) for case in cases]
        for _ in range(args.repeats)
    ]
    return [
        statistics.median(run.tokens_per_second for run in runs)
        for runs in zip(*rounds, strict=True)
    ]


def cell(runs: list[Summary], plain: list[Summary]) -> str:
    def rate(summaries: list[Summary]) -> float:
        return sum(s.output_tokens for s in summaries) / sum(s.seconds for s in summaries)

    drafted = sum(s.drafted_tokens or 0 for s in runs)
    accepted = sum(s.accepted_tokens or 0 for s in runs)
    gain = f" ({rate(runs) / rate(plain):.2f}x; {accepted} of {drafted} drafts held)"
    return f"{rate(runs):,.1f}{'' if runs is plain else gain}"


if __name__ == "__main__":
    main()
