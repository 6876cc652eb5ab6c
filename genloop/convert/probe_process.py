"""Reads a `Probe` from standard input, and writes its logits to the file that is its argument."""

import os
import sys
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


class _File:
    def __init__(self, probe: Probe) -> None:
        self._session = open_session(Path(probe.path), probe.gpu)
        inputs = self._session.get_inputs()
        self._types = {value.name: _numpy_type(value.type) for value in inputs}
        self._empty_pasts = {}
        for value in inputs:
            if value.name.startswith("past_key_values."):
                length = probe.empty_pasts[int(value.name.split(".")[1])]
                shape = (1, value.shape[1], length, probe.head_size)
                self._empty_pasts[value.name] = np.zeros(shape, self._types[value.name])

    def logits(self, text: list[int]) -> Floats:
        pasts, rows = self._empty_pasts, []
        outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
        for start, end in steps(len(text)):
            first = start if pasts else 0
            inputs = {
                "input_ids": text[first:end],
                "position_ids": list(range(first, end)),
                "attention_mask": [1] * end,
            }
            taken = inputs.keys() & self._types
            feed = {name: np.array([inputs[name]], self._types[name]) for name in taken}
            logits, *presents = self._session.run(outputs, feed | pasts)
            pasts = dict(zip(pasts, presents, strict=True))
            rows.append(logits[0, -min(ROWS_A_CHUNK, end - start) :].astype(np.float32))
        return np.concatenate(rows)


class _Export:
    def __init__(self, probe: Probe) -> None:
        folder = Path(probe.path)
        limits = Limits(max_context=max(map(len, probe.texts)), max_streams=1)
        self._device = open_device(probe.gpu)
        manifest = read_manifest(folder, StepManifest)
        self._model = ExportedModel(folder, manifest, limits, self._device)

    def logits(self, text: list[int]) -> Floats:
        blocks, rows = range(self._model.capacity.blocks), []
        for start, end in steps(len(text)):
            span = [start, end - start, min(ROWS_A_CHUNK, end - start), *blocks]
            ids = np.array(text[start:end], np.int32)
            outputs = self._model({"input_ids": ids, "spans": np.array([span], np.int32)})
            self._device.synchronize()
            rows.append(to_host(outputs["logits"]).astype(np.float32))
        return np.concatenate(rows)


def _numpy_type(onnx_type: str) -> str:
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return _ONNX_NAMES.get(name, name)


def main() -> None:
    probe = msgspec.json.decode(sys.stdin.buffer.read(), type=Probe)
    model = _File(probe) if probe.side == "file" else _Export(probe)
    np.savez(sys.argv[1], *map(model.logits, probe.texts))
    # A session must not outlive the CUDA stream that it runs on, and Python frees in any order.
    os._exit(0)


if __name__ == "__main__":
    main()
