"""Runs one short generation to find out where a running server's tensors really are."""

import re
from collections.abc import Iterator

import numpy as np

from genloop.client import Client
from genloop.client.inspection import describe, model_config
from genloop.doctor.finding import Finding
from genloop.doctor.placement import remedies, takes_host_inputs
from genloop.protocol.errors import InvalidRequestError, lacks_audio
from genloop.protocol.model_config import kinds_of
from genloop.protocol.report import Traffic
from genloop.protocol.request import SAMPLING_RATE

_CHOSEN_ID_BYTES = 4


def check_server(url: str, name: str) -> Iterator[Finding]:
    """Describe the server's latest step, which is this check's own if the server is idle."""
    with Client(url, model=name) as client:
        _generate(client)
    report = describe(url, name)
    yield Finding("ok", f"{name} generates, with its loop on the {_place(report.loop_on_gpu)}.")
    if not report.step_model:
        yield Finding("ok", "Its network runs in process, so no tensor passes through Triton.")
        return
    config = model_config(url, name)
    step_config = model_config(url, report.step_model)
    step_on_gpu = "KIND_GPU" in kinds_of(step_config)
    if report.samples_in_step_model:
        place = _place(step_on_gpu)
        yield Finding("ok", f"{report.step_model} samples, so its logits stay on the {place}.")
        for remedy in remedies(name, config, report.step_model, step_config):
            yield Finding("warning", remedy)
        return
    to_host = _CHOSEN_ID_BYTES if report.loop_on_gpu else 0
    for label, tensors in _grouped(report.last_call).items():
        first = tensors[0]
        size = sum(tensor.size for tensor in tensors)
        # These say whether the tensor was on a GPU when it was sent, and when it arrived.
        if first.is_input:
            sent = first.on_gpu
            arrived = first.on_gpu and not takes_host_inputs(step_config)
        else:
            sent = step_on_gpu or first.on_gpu
            arrived = first.on_gpu
        if sent and not arrived:
            to_host += size
        towards = f"{'to' if first.is_input else 'from'} {report.step_model}"
        route = _place(sent) if sent == arrived else "GPU, copied to the host"
        yield Finding(
            "ok" if sent == arrived else "warning", f"{label} {towards}: {size:,} bytes, {route}"
        )
    yield Finding("ok", f"{to_host:,} bytes a token cross from the GPU to the host.")

    advice = list(remedies(name, config, report.step_model, step_config))
    if not advice and report.loop_on_gpu and to_host > _CHOSEN_ID_BYTES:
        advice = [
            f"{report.step_model} is on a GPU yet answers in host memory. A Python model must "
            "return device tensors; otherwise raise --cuda-memory-pool-byte-size."
        ]
    yield from (Finding("warning", remedy) for remedy in advice)


def _generate(client: Client) -> None:
    try:
        client.generate([1, 2, 3], max_tokens=3, ignore_eos=True)
    except InvalidRequestError as error:
        if not lacks_audio(error):
            raise
        client.transcribe(np.zeros(SAMPLING_RATE, np.float32), max_tokens=3)


def _grouped(call: list[Traffic]) -> dict[str, list[Traffic]]:
    """Group a cache's many tensors under one label, if they are on the same device."""
    groups: dict[tuple[str, bool], list[Traffic]] = {}
    for tensor in call:
        stem = re.split(r"[._]\d", tensor.name)[0]
        groups.setdefault((stem, tensor.on_gpu), []).append(tensor)
    return {
        group[0].name + (f" and {len(group) - 1} more" if len(group) > 1 else ""): group
        for group in groups.values()
    }


def _place(on_gpu: bool) -> str:
    return "GPU" if on_gpu else "host"
