"""Opens the model that a worker runs: behind BLS calls, or as a graph in this process.

Each function checks at load all that can be read from files. It returns a second function, which
makes the runner and does what needs a call, since Triton allows no BLS while a model loads.
"""

import functools
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from genloop.device.base import Array, Device
from genloop.device.environment import check_in_place_attention, check_runtime
from genloop.protocol.convention import Convention, Overrides, capacity_for, detect
from genloop.protocol.errors import ModelError, SetupError
from genloop.protocol.limits import RECURRENT_LIMIT, Capacity, Limits
from genloop.protocol.manifest import Callee, DeviceKind, StepManifest, read_manifest, require_file
from genloop.protocol.profile import StepProfile
from genloop.protocol.tensor import Signature
from genloop.text.tokenizer import check_same_tokens
from genloop.triton.instance import Instance
from genloop.triton.step_client import StepClient
from genloop.triton.tensors import to_tensor
from genloop.worker.runners.base import Infer, ModelRunner
from genloop.worker.runners.encoder import Encoder
from genloop.worker.runners.full_sequence import FullSequenceRunner
from genloop.worker.runners.paged import PagedRunner
from genloop.worker.runners.past_kv import PastKvRunner

if TYPE_CHECKING:
    from genloop.worker.runtime.host import ExportedModel
    from genloop.worker.runtime.plain import PlainSession

log = logging.getLogger(__name__)

Connect = Callable[[], ModelRunner]
ConnectPaged = Callable[[], PagedRunner]
_OutputsFor = Callable[[Mapping[str, Array]], list[str]]


def own_step_model(client: StepClient, profile: StepProfile | None) -> ConnectPaged:
    """genloop's step model, asked for its logits: device ids in, device logits out."""
    outputs = ["logits", "seconds"] if profile else ["logits"]

    def infer(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        start = time.perf_counter()
        answer = client.call(inputs, outputs)
        if profile:
            # The worker counts the whole call as the step, and this much of it was transport.
            transport = time.perf_counter() - start - float(answer.pop("seconds")[0])
            profile.merge({"call": transport, "step": -transport})
        client.note_traffic(inputs, answer)
        return answer

    return lambda: PagedRunner(infer, msgspec.json.decode(client.claim("capacity"), type=Capacity))


def deployed_model(
    client: StepClient, callee: Callee, instance: Instance, tokenizer_size: int, device: Device
) -> Connect:
    """Any other model in the server, such as a TensorRT plan or one on a native backend."""
    from genloop.protocol.resolution import as_loaded  # It imports gRPC.

    callee = as_loaded(callee, client.folder.parent)
    encoder_client = None
    if callee.encoder:
        encoder_client = StepClient(instance, "encoder_model", host_outputs=not device.is_gpu)
        encoder = as_loaded(callee.encoder, encoder_client.folder.parent)
        callee = msgspec.structs.replace(callee, encoder=encoder)
    convention = _detect(client.name, callee, instance, tokenizer_size)
    infer = _calling(client, convention.inputs, convention.outputs_for)
    encode = None
    if encoder_client and convention.encoder:
        outputs = list(convention.encoder.outputs.values())
        encode = _calling(encoder_client, convention.encoder.inputs, lambda _: outputs)
    return _standard_runner(infer, encode, convention, callee, instance, device)


def local_onnx_file(
    graph: Path, callee: Callee, instance: Instance, tokenizer_size: int, device: Device
) -> Connect:
    """Any ONNX file, in this process. Call this on the worker's thread."""
    check_runtime(_kind_of(device))
    from genloop.worker.runtime.plain import open_plain_session  # It needs what was just checked.

    convention = _detect(graph.name, callee, instance, tokenizer_size)
    encode = None
    if convention.encoder:
        file = graph.parent / instance.parameters["encoder_file"]
        outputs = list(convention.encoder.outputs.values())
        reads_windows = bool(convention.encoder.audio_features)
        encode = _running(file, open_plain_session(file, device, reads_windows), lambda _: outputs)
    session = open_plain_session(graph, device, bool(convention.caches))
    run = _running(graph, session, convention.outputs_for)

    def infer(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        outputs = dict(run(inputs))
        if device.is_gpu and convention.caches:
            # A step may make several calls, and each may overwrite the last one's outputs.
            outputs[convention.logits] = outputs[convention.logits].copy()
        return outputs

    return _standard_runner(infer, encode, convention, callee, instance, device, device.is_gpu)


def _calling(client: StepClient, signature: Signature, outputs_for: _OutputsFor) -> Infer:
    bf16_inputs = [name for name, tensor in signature.items() if tensor.dtype == "BF16"]

    def infer(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        narrowed = {name: to_tensor(name, inputs[name], "BF16") for name in bf16_inputs}
        answer = client.call({**inputs, **narrowed}, outputs_for(inputs))
        client.note_traffic(inputs, answer)
        return answer

    return infer


def _running(graph: Path, session: "PlainSession", outputs_for: _OutputsFor) -> Infer:
    def infer(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        try:
            return session(inputs, outputs_for(inputs))
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise ModelError(f"{graph.name} failed: {error}", graph.name) from error

    return infer


def local_export(
    folder: Path, instance: Instance, device: Device, is_draft: bool = False
) -> ConnectPaged:
    """genloop's own graph, in this process. Call this on the worker's thread."""
    host = load_export(folder, instance, device, is_draft)
    return functools.partial(PagedRunner.in_process, host, device.is_gpu)


def own_draft_model(
    instance: Instance, device: Device, profile: StepProfile | None = None
) -> ConnectPaged:
    """The draft model in the server that the instance's parameter `speculate` names."""
    client = StepClient(instance, "speculate", host_outputs=not device.is_gpu)
    check_same_tokens(instance.folder, client.folder)
    return own_step_model(client, profile)


def local_draft(instance: Instance, device: Device) -> ConnectPaged:
    """The draft model whose graph the instance's parameter `speculate` names."""
    folder = require_file(instance.folder, instance.parameters["speculate"]).parent
    check_same_tokens(instance.folder, folder)
    return local_export(folder, instance, device, is_draft=True)


def load_export(
    folder: Path, instance: Instance, device: Device, is_draft: bool = False
) -> "ExportedModel":
    kind = _kind_of(device)
    check_runtime(kind)
    check_in_place_attention()
    from genloop.worker.runtime.host import ExportedModel  # It needs what was just checked.

    model = read_manifest(folder, StepManifest)
    if model.device != kind:
        raise SetupError(
            f"{instance.name} was exported for {model.device}, and its instance_group puts it "
            f"on {kind}. Change that, or export it with --device {kind}."
        )
    limits = Limits.from_parameters(instance.parameters)
    if is_draft:
        limits = limits.for_draft_model(model.context)
    host = ExportedModel(folder, model, limits, device)
    log.info("%s on %s in %s: %s", instance.name, kind, model.precision, host.capacity)
    if host.capacity.is_recurrent:
        log.info("The prefix cache is off, because %s.", RECURRENT_LIMIT)
    return host


def _kind_of(device: Device) -> DeviceKind:
    return "cuda" if device.is_gpu else "cpu"


def _detect(name: str, callee: Callee, instance: Instance, tokenizer_size: int) -> Convention:
    return detect(name, callee, Overrides.from_parameters(instance.parameters), tokenizer_size)


def _standard_runner(
    infer: Infer,
    encode: Infer | None,
    convention: Convention,
    callee: Callee,
    instance: Instance,
    device: Device,
    is_async: bool = False,
) -> Connect:
    capacity = capacity_for(convention, callee, Limits.from_parameters(instance.parameters))

    def connect() -> ModelRunner:
        encoder = Encoder(encode, convention, capacity, device) if encode else None
        if convention.caches:
            return PastKvRunner(infer, convention, capacity, device, is_async, encoder).connect()
        return FullSequenceRunner(infer, convention, capacity, encoder).connect()

    return connect
