"""The Triton model that runs the network and keeps its cache. By default it samples too."""

import gc
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import triton_python_backend_utils as pb_utils

from genloop.device.base import Array, Device
from genloop.device.environment import check_runtime
from genloop.protocol import step_tensors
from genloop.protocol.convention import Overrides
from genloop.protocol.errors import (
    GenerationError,
    GenloopError,
    InvalidRequestError,
    ModelError,
    SetupError,
)
from genloop.protocol.lease import Lease
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import GenerationManifest, StepManifest, read_manifest
from genloop.protocol.processors import PARAMETER, processors_in
from genloop.protocol.profile import StepProfile
from genloop.text.tokenizer import Tokenizer
from genloop.triton import runners
from genloop.triton.instance import Instance, exit_soon, loading
from genloop.triton.stream import error_response
from genloop.triton.tensors import as_arrays, as_numpy, to_tensor
from genloop.worker.checks import check_plan
from genloop.worker.grammar.compiler import Compiler
from genloop.worker.processors.loading import load_processors
from genloop.worker.runners.base import ModelRunner
from genloop.worker.runners.paged import PagedRunner
from genloop.worker.worker import Worker, start_worker_thread

if TYPE_CHECKING:
    from genloop.worker.runtime.host import ExportedModel


class StepModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as instance:
            if instance.replicas != 1:
                raise SetupError(
                    f"{instance.name} must have exactly one instance, because the cache lives "
                    "there. In its instance_group, set count to 1 and name at most one GPU."
                )
            self._worker: Worker | None = None
            self._host: ExportedModel | None = None
            if "file" in instance.parameters:
                self._load_onnx_file(instance)
            else:
                self._load_export(instance)
        self._lease = Lease()
        gc.freeze()  # Otherwise each full collection would walk all that was imported.

    def execute(self, requests: list[Any]) -> list[Any]:
        [request] = requests  # The config has no batching.
        try:
            return [pb_utils.InferenceResponse(self._answer(request))]
        except GenloopError as error:
            return [error_response(error)]

    def finalize(self) -> None:
        if self._worker:
            self._worker.close()
            self._compiler.close()
        exit_soon()

    def _load_export(self, instance: Instance) -> None:
        """genloop's own graph."""
        instance.check_parameters([*Limits.names(), "speculate", PARAMETER])
        model = read_manifest(instance.folder, StepManifest)
        check_runtime(model.device)
        gpu = (instance.gpu or 0) if model.device == "cuda" else None
        self._thread, device = start_worker_thread(gpu)
        host = self._thread.submit(runners.load_export, instance.folder, instance, device).result()
        self._host = host
        # Format 1 and a separate draft model have no such input, and only return logits.
        if "plan" in instance.inputs:
            has_draft_model = bool(instance.parameters.get("speculate"))
            connect_draft = runners.own_draft_model(instance, device) if has_draft_model else None
            tokenizer = Tokenizer.for_step_model(instance.folder, model.end_ids)
            runner = PagedRunner.in_process(host, device.is_gpu)
            self._start_worker(instance, runner, device, tokenizer, connect_draft)
        elif instance.parameters.get(PARAMETER):
            raise SetupError(
                f"{instance.name} does not sample, so {PARAMETER} belongs in its caller's config."
            )

    def _load_onnx_file(self, instance: Instance) -> None:
        """Any other graph. Its cache stays with the worker, and so never passes through Triton."""
        instance.check_parameters([*Limits.names(), *Overrides.names(), "file", PARAMETER])
        model = read_manifest(instance.folder, GenerationManifest)
        assert model.callee
        check_runtime("cpu" if instance.gpu is None else "cuda")
        graph = instance.folder / instance.parameters["file"]
        tokenizer = Tokenizer.for_step_model(instance.folder, model.end_ids)
        self._thread, device = start_worker_thread(instance.gpu)
        arguments = (graph, model.callee, instance, tokenizer.size, device)
        connect = self._thread.submit(runners.local_onnx_file, *arguments).result()
        try:
            runner = self._thread.submit(connect).result()
        except (ModelError, GenerationError) as error:
            raise SetupError(str(error)) from error
        self._start_worker(instance, runner, device, tokenizer)

    def _start_worker(
        self,
        instance: Instance,
        runner: ModelRunner,
        device: Device,
        tokenizer: Tokenizer,
        connect_draft: runners.ConnectPaged | None = None,
    ) -> None:
        references = processors_in(instance.parameters)
        processors = self._thread.submit(load_processors, instance.folder, references).result()
        self._compiler = Compiler(tokenizer)
        self._worker = Worker(
            runner,
            device,
            self._thread,
            self._compiler,
            StepProfile(),
            connect_draft,
            processors=processors,
        )

    def _answer(self, request: Any) -> list[Any]:
        inputs = {tensor.name(): tensor for tensor in request.inputs()}
        requested = request.requested_output_names()
        if "describe" in inputs:
            self._lease.claim(request.request_id())
            return _tensors(self._describe(), requested)
        self._lease.check(request.request_id())
        if self._worker and "plan" in inputs:
            plan = step_tensors.decode_plan(as_numpy(inputs["plan"]))
            check_plan(plan, self._worker.info.capacity)
            return _tensors(step_tensors.encode_reply(self._worker.execute(plan)), requested)
        return self._thread.submit(self._compute_logits, request).result()

    def _describe(self) -> dict[str, Array]:
        described = {}
        if self._host:
            described["capacity"] = step_tensors.encode_json(self._host.capacity)
        if self._worker:
            described["worker"] = step_tensors.encode_json(self._worker.info)
        return described

    def _compute_logits(self, request: Any) -> list[Any]:
        """For a caller that samples for itself.

        Triton copies the logits before it makes the next call, which overwrites them.
        """
        if not self._host:
            raise InvalidRequestError("a step of an ONNX file needs a plan")
        start = time.perf_counter()
        requested = request.requested_output_names()
        # Held to the end, since dropping a device input waits for the GPU.
        inputs = as_arrays(request.inputs())
        tensors = _tensors(self._host(inputs), requested)
        return tensors + _tensors({"seconds": time.perf_counter() - start}, requested)


def _tensors(outputs: Mapping[str, object], requested: list[str]) -> list[Any]:
    return [to_tensor(name, value) for name, value in outputs.items() if name in requested]
