"""The step with no server, and what the card itself can do."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from contender import Figures, Work, median_seconds
from weights import bytes_read

from genloop.device.host import HostDevice
from genloop.protocol.manifest import StepManifest, read_manifest
from genloop.protocol.sampling import SamplingParams
from genloop.repository.cache import cached_export
from genloop.worker.runtime.spans import Spans
from genloop.worker.sampling.base import SampleRows


def exported(work: Work) -> tuple[Path, StepManifest]:
    folder = cached_export(str(work.checkpoint), work.target) / "genloop_step/1"
    return folder, read_manifest(folder, StepManifest)


def step(work: Work) -> Iterator[Figures]:
    return _on_gpu(work) if work.on_gpu else _on_cpu(work)


def spans(rows: int, start: int, tokens: int, width: int = 1) -> Spans:
    starts, counts, logits = np.repeat([[start], [tokens], [1]], rows, axis=1).astype(np.int32)
    blocks = np.arange(rows * width, dtype=np.int32).reshape(rows, -1)
    return Spans(starts, counts, logits, blocks, slots=np.arange(rows, dtype=np.int32))


def _on_cpu(work: Work) -> Iterator[Figures]:
    from genloop.worker.runtime.cpu import CpuRuntime

    folder, model = exported(work)
    runtime = CpuRuntime(folder, model, work.limits, HostDevice())

    def generate(rows: int) -> None:
        ids, start = work.prompts(rows), 0
        for _ in range(work.tokens):
            logits = runtime.step(ids.ravel().astype(np.int32), spans(rows, start, ids.shape[1]))
            ids, start = logits.argmax(axis=1)[:, None], start + ids.shape[1]

    generate(1)
    yield {}
    for rows in (1, work.batch):
        seconds = median_seconds(lambda rows=rows: generate(rows), 5)
        yield {f"tokens_per_second_{rows}": rows * work.tokens / seconds}


def _on_gpu(work: Work) -> Iterator[Figures]:
    import cupy

    from genloop.device.cuda import CudaDevice
    from genloop.worker.runtime.cuda import CudaRuntime
    from genloop.worker.sampling.fused import FusedSampler

    folder, model = exported(work)
    device = CudaDevice()
    runtime = CudaRuntime(folder, model, work.limits, device)
    sampler = FusedSampler(device, slots=64)

    def ids(count: int) -> Any:
        return cupy.asarray(np.random.default_rng().integers(256, size=count, dtype=np.int32))

    def milliseconds(action: Callable[[], object], times: int = 1) -> float:
        def run() -> None:
            for _ in range(times):
                action()
            device.synchronize()

        run()
        return 1000 * median_seconds(run, 0.2) / times

    # A cache of zeros would be faster than a real one.
    for row in range(runtime.capacity.blocks):
        runtime.step(ids(256), spans(1, 0, 256)._replace(blocks=np.array([[row]], np.int32)))
    device.synchronize()
    yield {}

    for rows, context in ((1, 200), (8, 200), (64, 200), (256, 200), (1, 2000)):
        inputs = ids(rows), spans(rows, context, 1, width=context // 256 + 1)
        for name, run in (("step", runtime.step), ("onnx", runtime.step_in_onnx_runtime)):
            # Steps are queued back to back, as a busy worker queues them.
            yield {f"{name}_ms_{rows}_at_{context}": milliseconds(partial(run, *inputs), 10)}

    source, target = (device.empty((1 << 28,), np.float32) for _ in range(2))
    source[:] = cupy.arange(source.size, dtype=np.float32)
    bandwidth = 2 * source.nbytes / milliseconds(lambda: device.copy(target, source), 10) * 1000
    yield {
        "card": cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(),
        "bytes_per_second": bandwidth,
        "floor_ms": 1000 * bytes_read(work.shape) / bandwidth,
    }

    table = device.zeros((64, 2), np.int32)
    for slot in range(64):
        sampler.add(slot, SamplingParams(seed=slot, top_k=50, top_p=0.9))
    for rows in (1, 64):
        scores = np.random.default_rng().normal(0, 3, (rows, model.vocabulary))
        logits = cupy.asarray(scores.astype(np.float16))
        slots = np.arange(rows, dtype=np.int32)
        places = SampleRows(slots, np.ones_like(slots), np.zeros(rows, np.bool_))
        # The kernel uses its output's memory until it ends, so every output is kept.
        outputs = []

        def sample(logits: Any = logits, places: Any = places, outputs: Any = outputs) -> None:
            outputs.append(sampler(logits, places, table))

        yield {f"sampler_us_{rows}": 1000 * milliseconds(sample, 100)}
