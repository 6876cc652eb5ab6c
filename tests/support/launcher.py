"""`genloop serve`, as a process."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil

from tests.support.serving import eventually, metric

PORTS = [f"--{name}-port=0" for name in ("http", "grpc", "metrics", "health")]


class Launcher:
    def __init__(self, process):
        self.process, self.output = process, ""
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    @property
    def addresses(self):
        return dict(re.findall(r"^  (\w+) +(?:http://)?([\d.:]+)", self.output, re.M))

    @property
    def url(self):
        return self.addresses["gRPC"]

    @property
    def triton(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if child.name() == "tritonserver")

    def get(self, service, path):
        connection = http.client.HTTPConnection(self.addresses[service], timeout=60)
        with contextlib.closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, json.load(response)

    def health(self):
        status, body = self.get("health", "/ready")
        return status, body["restarts"]

    def metric(self, name, **labels):
        endpoints = SimpleNamespace(address=self.addresses.get)
        return metric(SimpleNamespace(endpoints=endpoints), name, **labels)

    def _read(self):
        while data := os.read(self.process.stderr.fileno(), 65536):
            self.output += data.decode()


@contextlib.contextmanager
def started(command, **more):
    with subprocess.Popen(command, stderr=subprocess.PIPE, **more) as process:
        launcher = Launcher(process)
        try:
            eventually(lambda: "health" in launcher.addresses or process.poll() is not None, 120)
            assert process.poll() is None, launcher.output
            yield launcher
        finally:
            process.kill()
            launcher.reader.join()


def launched(model, *flags, device="cpu", **environment):
    command = [sys.executable, "-m", "genloop", "serve", model, f"--device={device}", *PORTS]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return started([*command, *flags], env=environment)
