"""The decoupled Triton model that clients call. One instance serves every stream."""

import logging
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from genloop.device.base import Device
from genloop.device.environment import check_cupy
from genloop.device.host import HostDevice
from genloop.engine.loop import Engine
from genloop.errors import GenerationError, GenloopError, SetupError, UnavailableError
from genloop.limits import DEFAULT_MAX_QUEUE, parse_count
from genloop.request import FinishReason, Output
from genloop.sampling import reference
from genloop.sampling.base import Sampler
from genloop.sampling.fused import FusedSampler
from genloop.steps.paged import PagedStep
from genloop.text.tokenizer import Tokenizer
from genloop.triton.bls import Callee
from genloop.triton.instance import Instance, loading
from genloop.triton.responder import Responder
from genloop.triton.tensors import to_arrays
from genloop.wire import vllm
from genloop.wire.step import decode_capacity

log = logging.getLogger(__name__)

_CANCEL_RECEIVED = Output("", np.empty(0, np.int32), 0, FinishReason.CANCELLED)


class GenerationModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args, ["step_model", "max_queue"]) as instance:
            if not instance.decoupled:
                raise SetupError(f"{instance.name} must be decoupled in its config.")
            if "step_model" not in instance.parameters:
                raise SetupError(f"{instance.name} needs the parameter step_model in its config.")
            self._step_name = instance.parameters["step_model"]
            max_queue = instance.parameters.get("max_queue", str(DEFAULT_MAX_QUEUE))
            self._max_queue = parse_count("max_queue", max_queue)
            self._tokenizer = Tokenizer.load(instance.folder)
            self._device, self._sampler = _device_and_sampler(instance.gpu)
        self._host_fallbacks = _HostFallbacks(instance, self._step_name)
        self._callee = Callee(self._step_name, ["logits"], host_outputs=instance.gpu is None)
        self._engine: Engine | None = None

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            tensors = to_arrays(request.inputs())
            outputs = vllm.wanted_outputs(tensors, request.requested_output_names())
            responder = Responder(request, outputs)
            try:
                call = vllm.decode_request(tensors, request.parameters())
                self._engine = self._engine or self._start_engine()
                if isinstance(call, vllm.Cancel):
                    self._engine.cancel(call.key)
                    responder.send(_CANCEL_RECEIVED)
                else:
                    self._engine.submit(call, responder)
            except GenloopError as error:
                responder.fail(error)
            except Exception as error:
                log.exception("A request could not be started")
                responder.fail(GenerationError(f"the request could not be started: {error!r}"))

    def finalize(self) -> None:
        if self._engine:
            self._engine.close()

    def _start_engine(self) -> Engine:
        """Done at the first request: only the step model knows what its cache holds, and Triton
        allows no call to it during `initialize`."""
        try:
            answer = Callee(self._step_name, ["capacity"]).call({"describe": np.array([True])})
        except GenerationError as error:
            raise UnavailableError(str(error)) from error
        step = PagedStep(self._callee, decode_capacity(answer["capacity"]))
        return Engine(
            step,
            self._device,
            self._sampler,
            self._tokenizer,
            self._max_queue,
            self._host_fallbacks.record,
        )


def _device_and_sampler(gpu: int | None) -> tuple[Device, Sampler]:
    if gpu is None:
        return HostDevice(), reference.sample
    check_cupy()
    from genloop.device.cuda import CudaDevice

    device = CudaDevice(gpu)
    return device, FusedSampler(device)


class _HostFallbacks:
    """Counts the steps whose logits reached a GPU loop through the host, and says why once."""

    def __init__(self, instance: Instance, step_name: str) -> None:
        self._step_name = step_name
        self._logged = False
        # The family must outlive its metric.
        self._family = pb_utils.MetricFamily(
            name="genloop_host_fallbacks_total",
            description="Steps whose logits came back in host memory although the loop is on a GPU",
            kind=pb_utils.MetricFamily.COUNTER,
        )
        self._counter = self._family.Metric({"model": instance.name, "version": instance.version})

    def record(self) -> None:
        self._counter.increment(1)
        if not self._logged:
            self._logged = True
            log.warning(
                "%s returned its logits in host memory, so they are copied to the GPU. The tokens "
                "are the same, and slower. Most likely it was exported with --device cpu; "
                "otherwise raise tritonserver's --cuda-memory-pool-byte-size.",
                self._step_name,
            )
