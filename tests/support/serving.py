"""Real Triton servers, and the ways that other people's clients talk to them."""

import contextlib
import json
import os
import queue
import re
import time
import urllib.request
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from genloop.gateway.hosting import run_gateway
from genloop.launcher.endpoints import Endpoints, listen
from genloop.launcher.installation import Installation
from genloop.launcher.launch import launch
from genloop.launcher.process import run_server
from genloop.launcher.served import Served
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import Target
from genloop.protocol.settings import Settings
from genloop.repository.exports import export_repository

# Loopback needs no proxy, whatever the environment says.
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serve(checkpoint, device, precision=None, quantization=None, **given):
    # A small cache, so that several servers fit on one GPU.
    given = {"max_streams": 16, "max_context": 1024} | given
    limits = Limits(**{name: given.pop(name) for name in Limits.names() if name in given})
    precision = precision or ("fp16" if device == "cuda" else None)
    settings = Settings(limits=limits, **given)
    served = Served(str(checkpoint), settings, device, precision, quantization=quantization)
    with launch(served, installation()) as running:
        yield running[0]


@contextlib.contextmanager
def gateway(server, api_key=None):
    """The gateway's base URL."""
    with (
        listen("127.0.0.1", 0, "") as listener,
        run_gateway(listener, server.url, ["genloop"], api_key, drain=1),
    ):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


def installation():
    """The server under test, with the backends of pytest's --backend-directory."""
    more = os.environ.get("GENLOOP_TEST_BACKENDS")
    return replace(Installation.find(), more_backends=Path(more) if more else None)


@contextlib.contextmanager
def serve_repository(folder):
    with launch(Served(str(folder)), installation()) as (server, _):
        yield server


def export(
    checkpoint, folder, device="cpu", name="genloop", backend="python", bundle=False, **more
):
    settings = Settings(name=name, limits=Limits(max_streams=16, max_context=1024), **more)
    target = Target(device, "fp16" if device == "cuda" else None, backend)
    export_repository(checkpoint, folder, settings, target, bundle)
    return folder


def serve_stock(repository, *flags):
    """tritonserver with its default settings, on a repository as it stands."""
    log = repository.with_suffix(".log")
    return run_server(installation(), repository, Endpoints(), log, flags)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def tensors(**values):
    """tritonclient inputs from Python values."""
    inputs = []
    for name, value in values.items():
        value = json.dumps(value) if isinstance(value, dict) else value
        array = np.atleast_1d(np.array(value, object if isinstance(value, str | bytes) else None))
        array = array.astype({"i": np.int32, "U": object}.get(array.dtype.kind, array.dtype))
        tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        inputs.append(tensor.set_data_from_numpy(array))
    return inputs


@contextlib.contextmanager
def plain_stream(server):
    """A tritonclient with one open stream, and the queue of its results and errors."""
    results = queue.SimpleQueue()
    with triton.InferenceServerClient(server.url) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        yield client, results


def infer(server, outputs=None, parameters=None, model="genloop", request_id="", **inputs):
    """Every response to one plain tritonclient request, each a dict of lists or an error's text."""
    requested = outputs and [triton.InferRequestedOutput(name) for name in outputs]
    with plain_stream(server) as (client, results):
        client.async_stream_infer(
            model,
            tensors(**inputs),
            outputs=requested,
            parameters=parameters,
            request_id=request_id,
        )
    return [as_dict(results.get()) for _ in range(results.qsize())]


def as_dict(result):
    if isinstance(result, Exception):
        return str(result)
    names = [output.name for output in result.get_response().outputs]
    return {name: result.as_numpy(name).tolist() for name in names}


def post(server, path, body=None):
    url = f"http://{server.endpoints.address('http')}/v2/{path}"
    headers = {"Content-Type": "application/json"}
    return _http.open(
        urllib.request.Request(url, json.dumps(body or {}).encode(), headers), timeout=60
    )


def metrics(server):
    """Each sample's value, by its name and labels as they are printed."""
    with _http.open(f"http://{server.endpoints.address('metrics')}/metrics", timeout=60) as page:
        lines = [line for line in page.read().decode().splitlines() if not line.startswith("#")]
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}


def metric(server, name, model="genloop", **labels):
    wanted = [f"{name}{{", *(f'{k}="{v}"' for k, v in {"model": model, **labels}.items())]
    if name.startswith("genloop"):
        time.sleep(0.5)  # They are published five times a second.
    found = [v for k, v in metrics(server).items() if all(part in k for part in wanted)]
    assert found
    return sum(found)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def stub(pid, model):
    """The process of that model, under this server or launcher."""
    children = psutil.Process(pid).children(recursive=True)
    return next(child for child in children if f"/{model}/1/model.py" in " ".join(child.cmdline()))


def steps_run(server):
    return metric(server, "nv_inference_count", model="genloop_step")


def steps_when_idle(server):
    """The number of steps run so far, once it has stopped growing."""
    last = None
    while last != (last := steps_run(server)):
        time.sleep(0.3)
    return last


def logged_errors(server):
    """Triton's error lines since it became ready. Without a GPU, those before mean nothing."""
    text = server.log.read_text(errors="replace").rpartition("Started GRPCInferenceService")[2]
    return re.findall(r"^E\d{4} .*", text, re.M)
