"""Time genloop beside its floor and its peers, on the same random weights and the same work.

Each contender gets ready in a process of its own, and they are then timed in turn while the rest
stand idle. transformers needs torch, built for CUDA on a GPU. On the CPU, install
onnxruntime-genai too.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import bare
import onnx_files
import openai_servers
import peers
import psutil
import report
import served
from contender import FAILED, Contender, Figures, Work
from weights import SHAPES, write_checkpoint

from genloop.launcher.served import choose_device

CONTENDERS = {
    "bare": bare.step,
    "bls": served.through_bls,
    "gateway": openai_servers.gateway,
    "dlpack": served.by_dlpack,
    "in-process": served.in_process,
    **{kind: functools.partial(served.quantized, kind) for kind in report.QUANTIZED},
    "processor": served.with_processor,
    "lora": served.with_lora,
    "converted": onnx_files.converted,
    "hosted": onnx_files.hosted,
    "deployed": onnx_files.deployed,
    "vllm": openai_servers.vllm,
    "by-hand": served.by_hand,
    "transformers": peers.transformers_generate,
    "genai": peers.genai,
}
_SLOW_TO_START = ("vllm", "transformers")
_VLLM_HELP = """a shell command that serves OpenAI's routes on loopback, in the foreground, such as
"vllm serve {checkpoint} --host 127.0.0.1 --port {port} --kv-cache-memory-bytes {cache_bytes}".
Give vLLM its cache's size: it cannot measure free memory while the others load"""


def main() -> None:
    parser = argparse.ArgumentParser("python scripts/benchmark", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=["1b"])
    parser.add_argument("--only", choices=CONTENDERS, nargs="+")
    parser.add_argument("--tokens", type=int, help="in, and out; 128 on a GPU and 64 on the CPU")
    parser.add_argument("--json", type=Path, help="write every figure here")
    parser.add_argument("--plot", type=Path, help="draw each server's speed against its load here")
    parser.add_argument("--vllm", metavar="COMMAND", help=_VLLM_HELP)
    args = parser.parse_args()
    if "vllm" in (args.only or []) and not args.vllm:
        parser.error("the contender vllm needs --vllm COMMAND")
    if args.vllm and "{port}" not in args.vllm:
        parser.error("--vllm must have {port} where the server's port goes")
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir():
            parser.error(f"{path} cannot be written, because its folder does not exist")

    device = choose_device(print)
    possible = {"genai": device == "cpu", "fp8": device == "cuda", "vllm": bool(args.vllm)}
    names = args.only or [name for name in CONTENDERS if possible.get(name, True)]
    tokens = args.tokens or (128 if device == "cuda" else 64)
    figures: dict[str, dict[str, Figures]] = {shape: {} for shape in args.shape}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GENLOOP_CACHE"] = scratch
        works = [Work(shape, device, tokens, Path(scratch, shape), args.vllm) for shape in figures]
        try:
            run(works, list(dict.fromkeys(names)), figures, args.json)
        finally:  # What was measured outlasts a Ctrl-C.
            report.print_tables(figures, device, tokens)
    if args.plot:
        report.plot(figures, args.plot)
    sys.exit(any(FAILED in own for results in figures.values() for own in results.values()))


def run(
    works: list[Work],
    names: list[str],
    figures: dict[str, dict[str, Figures]],
    json_file: Path | None,
) -> None:
    """Adds each figure to `figures`, by shape and contender, and to the file as it comes."""
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda work: write_checkpoint(work.shape, work.checkpoint), works))
    exporters = ProcessPoolExecutor(len(works), multiprocessing.get_context("spawn"))
    exporters.map(bare.exported, works)
    for wave in waves(works, names):
        with contextlib.ExitStack() as stack:
            contenders = [
                stack.enter_context(Contender(name, CONTENDERS[name], work)) for work, name in wave
            ]
            # The slow ones come last, so that the others are reported as they get ready.
            for contender in sorted(contenders, key=lambda each: each.name in _SLOW_TO_START):
                contender.wait_until_ready()
            exporters.shutdown()
            for contender in contenders:
                own = figures[contender.work.shape].setdefault(contender.name, {})
                for more in contender.measure():
                    if FAILED in more:
                        own.setdefault(FAILED, []).extend(more.pop(FAILED))
                    own.update(more)
                    if json_file:
                        json_file.write_text(json.dumps(figures, indent=1))


def waves(works: list[Work], names: list[str]) -> Iterator[list[tuple[Work, str]]]:
    """As many contenders at a time as there is memory for, the slowest to get ready first."""
    memory = psutil.virtual_memory().available
    if works[0].on_gpu:
        query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
        memory = int(subprocess.check_output(query).split()[0]) << 20
    entries = [(work, name) for work in works for name in names]
    wave, left = [], memory
    for work, name in sorted(entries, key=lambda entry: entry[1] not in _SLOW_TO_START):
        if wave and work.memory(name) > left:
            yield wave
            wave, left = [], memory
        wave.append((work, name))
        left -= work.memory(name)
    yield wave


if __name__ == "__main__":
    main()
