"""Any ONNX graph on a GPU. Calls whose shapes repeat are replayed from CUDA graphs.

A decoder in standard operators has about a thousand nodes, and launching them one by one takes
several times as long as running them.
"""

import logging
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloop.device.arrays import is_on_gpu, to_host
from genloop.device.base import Array
from genloop.device.cuda import CudaDevice
from genloop.device.cuda_arrays import view
from genloop.device.environment import has_in_place_attention, runtime_version
from genloop.protocol.errors import SetupError
from genloop.worker.runtime.recurring import RecurringCall
from genloop.worker.runtime.session import NO_GRAPH, open_session, run_options

log = logging.getLogger(__name__)

_ONNX_NAMES = {"float": "float32", "double": "float64"}
# Unless it is known to recur, a call is captured once its shapes have come this often of late.
_REPEATS = 2
_LATEST_CALLS = 8
# ONNX Runtime keeps some pinned memory for every capture, so their number is bounded.
_MAX_GRAPHS = 256
_ALIGNMENT = 256
# ONNX Runtime's bits for flash, memory-efficient and unfused attention. That leaves out cuDNN's,
# which builds a plan for each new shape, and the shapes change as the past grows.
_ATTENTION_KERNELS = 1 | 2 | 16


class _Replay(NamedTuple):
    """A CUDA graph, the buffers to which its inputs are copied, and those that it writes."""

    graph: Any
    inputs: dict[str, Array]
    outputs: dict[str, Array]


class CudaSession:
    """It implements `PlainSession`, on the device's stream."""

    def __init__(self, graph: Path, device: CudaDevice, repeats_shapes: bool) -> None:
        self._name = graph.name
        self._device = device
        self._may_capture = repeats_shapes
        self._session = self._open(graph)
        self._options = run_options(NO_GRAPH)
        self._latest: deque[object] = deque(maxlen=_LATEST_CALLS)
        self._replays: dict[object, _Replay] = {}
        self._input_space = _SharedSpace(device)
        self._output_space = _SharedSpace(device)

    def __call__(self, inputs: Mapping[str, Array], outputs: list[str]) -> dict[str, Array]:
        is_recurring = isinstance(inputs, RecurringCall)
        in_place = inputs.in_place if isinstance(inputs, RecurringCall) else ()
        shapes = [(name, array.shape, array.dtype) for name, array in inputs.items()]
        key = (*shapes, *(inputs[name].data.ptr for name in in_place), *outputs)
        replay = self._replays.get(key)
        if replay:
            return self._replay(replay, inputs)
        results = self._run(inputs, outputs)
        self._latest.append(key)
        is_frequent = is_recurring or self._latest.count(key) >= _REPEATS
        if self._may_capture and is_frequent and len(self._replays) < _MAX_GRAPHS:
            self._try_capture(key, inputs, in_place, results)
        return results

    def _open(self, graph: Path) -> Any:
        options: dict[str, Any] = {
            "user_compute_stream": str(self._device.stream.ptr),
            "sdpa_kernel": str(_ATTENTION_KERNELS),
        }
        if self._may_capture and not has_in_place_attention():
            # Before 1.32, a captured Concat or Split reads host memory that has been freed.
            self._give_up(f"ONNX Runtime {runtime_version()} cannot capture it safely")
        if self._may_capture:
            # Asking for graphs makes ONNX Runtime refuse a model whose work is partly on the host.
            try:
                session = open_session(graph, self._device.index, enable_cuda_graph="1", **options)
            except SetupError as error:
                self._give_up(str(error))
            else:
                if any(place.name == "Cpu" for place in session.get_input_memory_infos()):
                    self._give_up("the host reads one of its inputs")
                return session
        return open_session(graph, self._device.index, **options)

    def _give_up(self, reason: str) -> None:
        self._may_capture = False
        log.info("%s runs without CUDA graphs: %s", self._name, reason)

    def _run(self, inputs: Mapping[str, Array], outputs: list[str]) -> dict[str, Array]:
        # Binding an input may copy it, on another stream.
        self._device.synchronize()
        binding = self._bind(inputs)
        for name in outputs:
            binding.bind_output(name, "cuda", self._device.index)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding, self._options)
        self._device.synchronize()
        return dict(zip(outputs, map(self._as_array, binding.get_outputs()), strict=True))

    def _bind(self, inputs: Mapping[str, Array]) -> Any:
        binding = self._session.io_binding()
        for name, array in inputs.items():
            if is_on_gpu(array) and array.size:
                place = ("cuda", array.data.device_id)
                binding.bind_input(name, *place, array.dtype.type, array.shape, array.data.ptr)
            else:
                binding.bind_cpu_input(name, np.ascontiguousarray(to_host(array)))
        return binding

    def _try_capture(
        self,
        key: object,
        inputs: Mapping[str, Array],
        in_place: Collection[str],
        like_outputs: Mapping[str, Array],
    ) -> None:
        """A capture runs nothing, so the results of the call before it stand."""
        try:
            copied = {name: array for name, array in inputs.items() if name not in in_place}
            copies = self._input_space.arrays_like(copied)
            outputs = self._output_space.arrays_like(like_outputs)
            binding = self._bind({**inputs, **copies})
            for name, array in outputs.items():
                place = ("cuda", self._device.index)
                binding.bind_output(name, *place, array.dtype.type, array.shape, array.data.ptr)
            graph = self._device.capture(
                lambda: self._session.run_with_iobinding(binding, self._options)
            )
        except Exception as error:  # ONNX Runtime's and CuPy's errors share no narrower base.
            self._give_up(str(error))
        else:
            self._replays[key] = _Replay(
                graph, {n: a for n, a in copies.items() if a.size}, outputs
            )

    def _replay(self, replay: _Replay, inputs: Mapping[str, Array]) -> dict[str, Array]:
        for name, copy in replay.inputs.items():
            if is_on_gpu(inputs[name]):
                self._device.copy(copy, inputs[name])
            else:
                self._device.write(copy, inputs[name])
        replay.graph.launch(self._device.stream)
        return dict(replay.outputs)

    def _as_array(self, value: Any) -> Array:
        name = value.data_type().removeprefix("tensor(").removesuffix(")")
        dtype, shape = np.dtype(_ONNX_NAMES.get(name, name)), tuple(value.shape())
        if 0 in shape:
            return np.empty(shape, dtype)
        return view(value.data_ptr(), shape, dtype, self._device.index, owner=value)


class _SharedSpace:
    """Memory in which the graphs' buffers overlap, since only one graph runs at a time."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._bytes = device.empty((0,), np.uint8)

    def arrays_like(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]
        if sum(sizes) > self._bytes.size:
            # Earlier graphs keep the old memory. Doubling bounds all of that by the new size.
            size = max(sum(sizes), 2 * self._bytes.size)
            self._bytes = self._device.empty((size,), np.uint8)
        made, start = {}, 0
        for (name, like), size in zip(arrays.items(), sizes, strict=True):
            made[name] = (
                self._bytes[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
            )
            start += size
        return made
