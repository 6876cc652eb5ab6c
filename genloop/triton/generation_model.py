"""The decoupled Triton model that clients call. One instance serves every stream."""

import gc
import logging
from typing import Any, cast

import msgspec
import triton_python_backend_utils as pb_utils

from genloop.device.choice import open_device
from genloop.engine.breakdown import Breakdown
from genloop.engine.loop import Engine
from genloop.engine.runner import Runner, runner_thread
from genloop.errors import GenerationError, GenloopError, ModelError, SetupError, UnavailableError
from genloop.limits import DEFAULT_MAX_QUEUE, Limits, parse_count, parse_switch
from genloop.manifest import GenerationManifest, read_manifest
from genloop.request import FinishReason
from genloop.sampling import reference
from genloop.sampling.base import Sampler
from genloop.sampling.fused import FusedSampler
from genloop.steps.convention import Overrides
from genloop.text.tokenizer import Tokenizer
from genloop.triton.instance import Instance, loading
from genloop.triton.link import BlsLink, Link, LocalLink
from genloop.triton.sink import StreamSink
from genloop.triton.stream import ResponseStream
from genloop.wire.dialects import DEFAULT_DIALECT, dialect_named
from genloop.wire.inputs import Cancel, Describe
from genloop.wire.outputs import Call
from genloop.wire.report import Report

log = logging.getLogger(__name__)

_DEFAULTS = {
    "dialect": DEFAULT_DIALECT,
    "max_queue": str(DEFAULT_MAX_QUEUE),
    "prefix_cache": "true",
    "profile": "false",
}


class GenerationModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as instance:
            callee = read_manifest(instance.folder, GenerationManifest).callee
            in_process = "step_file" in instance.parameters
            names = ["step_file" if in_process else "step_model", *_DEFAULTS]
            # The limits belong to whichever model has the cache.
            names += Limits.names() if callee or in_process else []
            instance.check_stateful(names + (Overrides.names() if callee else []))
            if not instance.decoupled:
                raise SetupError(f"{instance.name} must be decoupled in its config.")
            parameters = _DEFAULTS | instance.parameters
            self._dialect = dialect_named(parameters["dialect"])
            self._max_queue = parse_count("max_queue", parameters["max_queue"])
            self._prefix_cache = parse_switch("prefix_cache", parameters["prefix_cache"])
            self._breakdown = Breakdown()
            profiled = parse_switch("profile", parameters["profile"])
            self._profile = self._breakdown if profiled else None
            self._tokenizer = Tokenizer.load(instance.folder)
            self._device = device = open_device(instance.gpu)
            self._sampler: Sampler = (
                FusedSampler(cast(Any, device)) if device.is_gpu else reference.sampler
            )
            self._thread = runner_thread(device)
            kind = LocalLink if in_process else BlsLink
            self._link: Link = self._thread.submit(
                lambda: kind(instance, callee, self._tokenizer.size, device, self._profile)
            ).result()
        self._host_fallbacks = _HostFallbacks(instance)
        self._engine: Engine | None = None
        gc.freeze()  # Or each full collection would walk all that was imported, between two steps.

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            stream = ResponseStream(request)
            try:
                requested = request.requested_output_names()
                call = self._dialect.decode(stream.inputs, request.parameters(), requested)
                self._dispatch(call, stream)
            except GenloopError as error:
                stream.fail(error)
            except Exception as error:
                log.exception("A request could not be started")
                stream.fail(GenerationError(f"the request could not be started: {error!r}"))

    def finalize(self) -> None:
        if self._engine:
            self._engine.close()
        self._thread.shutdown()

    def _dispatch(self, call: Call, stream: ResponseStream) -> None:
        self._engine = self._engine or self._start_engine()
        match call.action:
            case list(requests):
                sequences = sum(request.options.n for request in requests)
                self._engine.submit(requests, StreamSink(stream, call.reply, sequences))
            case Cancel(key):
                self._engine.cancel(key)
                StreamSink(stream, call.reply).answer("", FinishReason.CANCELLED)
            case Describe():
                report = Report(
                    step_model=self._link.name,
                    loop_on_gpu=self._device.is_gpu,
                    last_call=self._link.last_call,
                    steps=self._breakdown.steps,
                    reused_tokens=self._engine.reused_tokens,
                    seconds=self._profile.seconds if self._profile else None,
                )
                text = msgspec.json.encode(report).decode()
                StreamSink(stream, call.reply).answer(text, FinishReason.STOP)

    def _start_engine(self) -> Engine:
        """Done at the first request: it takes calls to the step model, and Triton allows none
        during `initialize`."""
        try:
            step = self._thread.submit(self._link.connect).result()
        except ModelError as error:
            raise UnavailableError(str(error)) from error
        in_process = self._link.name is None
        runner = Runner(
            step,
            self._device,
            self._sampler,
            self._thread,
            self._breakdown,
            inline=in_process,
            step_is_queued=self._link.queues,
            on_host_logits=self._host_fallbacks.record,
        )
        # Other conventions keep no cache between sequences, and read them while they run.
        paged = self._link.convention is None
        return Engine(
            runner,
            self._tokenizer,
            self._max_queue,
            prefix_cache=paged and self._prefix_cache,
            look_ahead=paged and self._device.is_gpu and (self._link.queues or not in_process),
        )


class _HostFallbacks:
    """Counts the steps whose logits reached a GPU loop through the host, and says why once."""

    def __init__(self, instance: Instance) -> None:
        self._step_name = instance.parameters.get("step_model")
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
                "are the same, and slower. Most likely it runs on the CPU; `genloop doctor --url` "
                "says which setting would cure it.",
                self._step_name,
            )
