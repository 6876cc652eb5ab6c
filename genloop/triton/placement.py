"""Where a generation model's worker runs, and how its engine reaches it."""

from typing import Protocol

import msgspec

from genloop.device.choice import open_device
from genloop.protocol import step_tensors
from genloop.protocol.errors import SetupError, UnavailableError
from genloop.protocol.manifest import Callee, require_file
from genloop.protocol.processors import split_reference
from genloop.protocol.profile import StepProfile
from genloop.protocol.settings import Settings
from genloop.protocol.step import Placement, StepPlan, StepReply, WorkerHandle, WorkerInfo
from genloop.text.tokenizer import Tokenizer
from genloop.triton import runners
from genloop.triton.generator_setup import Setup
from genloop.triton.instance import Instance
from genloop.triton.step_client import StepClient
from genloop.worker.grammar.compiler import Compiler
from genloop.worker.processors.loading import load_processors
from genloop.worker.worker import Worker, start_worker_thread


class WorkerSite(Protocol):
    """It is made while the model loads, and outlives the engines that use it."""

    placement: Placement
    client: StepClient | None
    """For calls to the step model. None where there are none."""

    def connect(self) -> WorkerHandle:
        """A worker for a new engine. It may make BLS calls, and raise ModelError."""

    def close(self) -> None: ...


def open_worker_site(setup: Setup) -> WorkerSite:
    callee, settings = setup.callee, setup.settings
    if callee and settings.speculate:
        raise SetupError("speculate needs a step model with genloop's own graph.")
    # Exports of format 1 have no `sample_in`, and their step models have no worker.
    if settings.sample_in != "step_model":
        return LocalWorkerSite(setup)
    if callee:
        raise SetupError("sample_in can be step_model only with genloop's own step model.")
    return StepModelWorker(setup.instance, settings)


class StepModelWorker:
    """The worker is in the step model. A BLS call carries a plan there, and a reply back."""

    placement = Placement.STEP_MODEL
    info: WorkerInfo

    def __init__(self, instance: Instance, settings: Settings) -> None:
        self._processors = tuple(split_reference(each)[1] for each in settings.logits_processors)
        self._client = StepClient(instance, "step_model", host_outputs=instance.gpu is None)
        self.client: StepClient | None = self._client
        self._outputs = list(step_tensors.REPLY_OUTPUTS)
        # Ids and logits come back as device tensors, and no request should wait for CUDA to start.
        open_device(instance.gpu)

    def connect(self) -> WorkerHandle:
        self.info = msgspec.json.decode(self._client.claim("worker"), type=WorkerInfo)
        # Otherwise a processor that was added to the wrong config would silently do nothing.
        if self._processors and self._processors != self.info.logits_processors:
            raise UnavailableError(
                f"{self._client.name} samples, so it must have the logits processors "
                f"{', '.join(self._processors)} in its own config, and it has "
                f"{', '.join(self.info.logits_processors) or 'none'}"
            )
        return self

    def execute(self, plan: StepPlan) -> StepReply:
        outputs = self._client.call(step_tensors.encode_plan(plan), self._outputs)
        return step_tensors.decode_reply(outputs)

    def close(self) -> None:
        """The worker belongs to the step model."""


class LocalWorkerSite:
    """The worker is in the generation model. Its model is behind BLS calls, or here as well."""

    def __init__(self, setup: Setup) -> None:
        instance, settings = setup.instance, setup.settings
        callee, tokenizer = setup.callee, setup.tokenizer
        in_process = settings.in_process
        self.placement = Placement.IN_PROCESS if in_process else Placement.GENERATION_MODEL
        self.client: StepClient | None = None
        self._instance = instance
        self._profile = StepProfile()
        self._thread, self._device = start_worker_thread(instance.gpu)
        loading = self._thread.submit(load_processors, instance.folder, setup.processors)
        self._processors = loading.result()
        self._compiler = Compiler(tokenizer)
        self._worker: Worker | None = None
        self._connect_draft: runners.ConnectPaged | None = None
        has_draft_model = bool(settings.draft_model)
        if in_process:
            opening = self._thread.submit(self._open_graphs, callee, tokenizer, has_draft_model)
            self._connect_model = opening.result()
        else:
            profile = self._profile if settings.profile else None
            self._connect_model = self._open_clients(callee, tokenizer, has_draft_model, profile)

    def connect(self) -> WorkerHandle:
        self._close_worker()
        runner = self._thread.submit(self._connect_model).result()
        self._worker = Worker(
            runner,
            self._device,
            self._thread,
            self._compiler,
            self._profile,
            self._connect_draft,
            processors=self._processors,
        )
        return self._worker

    def close(self) -> None:
        self._close_worker()
        self._thread.shutdown()
        self._compiler.close()

    def _close_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def _open_graphs(
        self, callee: Callee | None, tokenizer: Tokenizer, has_draft_model: bool
    ) -> runners.Connect:
        instance, device = self._instance, self._device
        # The draft model first, since the other takes most of the memory that is left.
        if has_draft_model:
            self._connect_draft = runners.local_draft(instance, device)
        name = instance.parameters["step_file"]
        if callee:
            # Only ONNX Runtime can look for it, since the stub's Python reads paths as ASCII.
            graph = instance.folder / name
            return runners.local_onnx_file(graph, callee, instance, tokenizer.size, device)
        return runners.local_export(require_file(instance.folder, name).parent, instance, device)

    def _open_clients(
        self,
        callee: Callee | None,
        tokenizer: Tokenizer,
        has_draft_model: bool,
        profile: StepProfile | None,
    ) -> runners.Connect:
        instance, host_outputs = self._instance, not self._device.is_gpu
        if has_draft_model:
            self._connect_draft = runners.own_draft_model(instance, self._device, profile)
        self.client = StepClient(instance, "step_model", host_outputs)
        if callee:
            return runners.deployed_model(
                self.client, callee, instance, tokenizer.size, self._device
            )
        return runners.own_step_model(self.client, profile)
