"""Time genloop beside its floor and its peers, on the same random weights and the same work.

Each contender gets ready in a process of its own, and they are then timed in turn while the rest
stand idle. transformers needs torch, built for CUDA on a GPU. On the CPU, install
onnxruntime-genai too.
"""

import argparse
import contextlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bare
import peers
import report
import served
from contender import Contender, Figures, Work
from weights import SHAPES, write_checkpoint

from genloop.server.launch import choose_device

CONTENDERS = {
    "bare": bare.step,
    "bls": served.through_bls,
    "in-process": served.in_process,
    "transformers": peers.transformers_generate,
    "genai": peers.genai,
}


def main() -> None:
    parser = argparse.ArgumentParser("python scripts/benchmark", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=["1b"])
    parser.add_argument("--only", choices=CONTENDERS, nargs="+")
    parser.add_argument("--tokens", type=int, help="in, and out; 128 on a GPU and 64 on the CPU")
    parser.add_argument("--one-at-a-time", action="store_true", help="for less memory")
    parser.add_argument("--json", type=Path, help="write every figure here")
    parser.add_argument("--plot", type=Path, help="draw the first shape's sweep here")
    args = parser.parse_args()

    device = choose_device(print)
    names = args.only or [name for name in CONTENDERS if name != "genai" or device == "cpu"]
    tokens = args.tokens or (128 if device == "cuda" else 64)
    figures: dict[str, dict[str, Figures]] = {shape: {} for shape in args.shape}
    with tempfile.TemporaryDirectory() as scratch:
        works = [Work(shape, device, tokens, Path(scratch, shape)) for shape in args.shape]
        with ThreadPoolExecutor() as threads:
            list(threads.map(write_checkpoint, args.shape, [work.checkpoint for work in works]))
        entries = [(work, name) for work in works for name in names]
        for wave in [[entry] for entry in entries] if args.one_at_a_time else [entries]:
            with contextlib.ExitStack() as stack:
                ready = [stack.enter_context(Contender(n, CONTENDERS[n], w)) for w, n in wave]
                for contender in ready:
                    contender.wait_until_ready()
                for (work, name), contender in zip(wave, ready, strict=True):
                    figures[work.shape][name] = contender.measure()
                    if args.json:
                        args.json.write_text(json.dumps(figures, indent=1))
    report.print_tables(figures, device, tokens)
    if args.plot:
        report.plot(args.shape[0], figures[args.shape[0]], args.plot)


if __name__ == "__main__":
    main()
