"""Reads a `Probe` from standard input, and writes its logits to the file that is its argument."""

import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from genloop.convert.graph import Floats
from genloop.convert.probes import ROWS_A_CHUNK, Probe, steps
from genloop.device.arrays import to_host
from genloop.device.choice import open_device
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import StepManifest, read_manifest
from genloop.worker.runtime.host import ExportedModel
from genloop.worker.runtime.session import open_session

_ONNX_NAMES = {"float": "float32"}


def file_logits(probe: Probe) -> Iterator[Floats]:
    session = open_session(Path(probe.path), probe.gpu)
    types = {value.name: _numpy_type(value.type) for value in session.get_inputs()}
    empty = {}
    for value in session.get_inputs():
        if value.name.startswith("past_key_values."):
            length = probe.empty_pasts[int(value.name.split(".")[1])]
            shape = (1, value.shape[1], length, probe.head_size)
            empty[value.name] = np.zeros(shape, types[value.name])
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in empty)]
    for text in probe.texts:
        pasts, rows = empty, []
        for start, end in steps(len(text)):
            first = start if pasts else 0
            inputs = {
                "input_ids": text[first:end],
                "position_ids": list(range(first, end)),
                "attention_mask": [1] * end,
            }
            feed = {name: np.array([inputs[name]], types[name]) for name in inputs.keys() & types}
            logits, *presents = session.run(outputs, feed | pasts)
            pasts = dict(zip(empty, presents, strict=True))
            rows.append(logits[0, -min(ROWS_A_CHUNK, end - start) :].astype(np.float32))
        yield np.concatenate(rows)


def export_logits(probe: Probe) -> Iterator[Floats]:
    folder, device = Path(probe.path), open_device(probe.gpu)
    limits = Limits(max_context=max(map(len, probe.texts)), max_streams=1)
    model = ExportedModel(folder, read_manifest(folder, StepManifest), limits, device)
    blocks = range(model.capacity.blocks)
    for text in probe.texts:
        rows = []
        for start, end in steps(len(text)):
            span = [start, end - start, min(ROWS_A_CHUNK, end - start), *blocks]
            ids = np.array(text[start:end], np.int32)
            logits = model({"input_ids": ids, "spans": np.array([span], np.int32)})["logits"]
            device.synchronize()
            rows.append(to_host(logits).astype(np.float32))
        yield np.concatenate(rows)


def _numpy_type(onnx_type: str) -> str:
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return _ONNX_NAMES.get(name, name)


def main() -> None:
    probe = msgspec.json.decode(sys.stdin.buffer.read(), type=Probe)
    logits = file_logits(probe) if probe.side == "file" else export_logits(probe)
    np.savez(sys.argv[1], *logits)


if __name__ == "__main__":
    main()
