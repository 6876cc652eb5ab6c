"""What `genloop deploy` writes: validated, and as much of it run as can be without a cluster."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from genloop import AsyncClient
from genloop.server.endpoints import Endpoints
from tests.served.test_command import genloop, refusal
from tests.support.launcher import PORTS, started
from tests.support.serving import eventually

IMAGE = "--image=example.com/team/tiny:1"


def manifests(folder):
    import yaml

    return list(yaml.safe_load_all((folder / "kubernetes.yaml").read_text()))


def haproxy_config(folder):
    return next(each for each in manifests(folder) if "data" in each)["data"]["haproxy.cfg"]


def test_the_manifests_fit_kubernetes_schemas(tiny, tmp_path):
    import kubernetes_validate

    flags = (IMAGE, "--name=My_Model", "--gpus-per-pod=2")
    assert genloop("deploy", tiny(), tmp_path, *flags).returncode == 0
    for manifest in manifests(tmp_path):
        kubernetes_validate.validate(manifest, "1.33", strict=True)
        assert manifest["metadata"]["name"].startswith("my-model")
    [container] = manifests(tmp_path)[0]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert "onnxruntime-gpu" in (tmp_path / "requirements.txt").read_text()
    report = genloop("doctor", tmp_path / "models").stdout
    assert ("My_Model calls My_Model_step_1" in report, "different GPUs" in report) == (True, False)
    assert "is not empty" in refusal("deploy", tiny(), tmp_path, IMAGE)
    assert "not the name of an image" in refusal("deploy", tiny(), tmp_path, '--image=a"\nb: c')


@pytest.mark.skipif(not shutil.which("haproxy"), reason="no haproxy")
async def test_a_replica_behind_haproxy_drains_under_load_and_no_request_is_lost(tiny, tmp_path):
    assert genloop("deploy", tiny(), tmp_path, IMAGE, "--device=cpu").returncode == 0
    with balanced(tmp_path) as (url, (first, second)):
        async with AsyncClient(url) as client:
            options = {"seed": 1, "max_tokens": 60, "ignore_eos": True}
            expected, answers = (await client.generate("a", **options)).token_ids, []

            async def user():
                while first.process.poll() is None:
                    stream = client.stream("a", **options)
                    answers.append([i async for chunk in stream for i in chunk.token_ids])

            def drain_when_both_have_served():
                for replica in (first, second):
                    eventually(lambda r=replica: r.metric("genloop_requests_total") > 2)
                first.process.terminate()

            users = [user() for _ in range(8)]
            await asyncio.gather(*users, asyncio.to_thread(drain_when_both_have_served))
            assert (await client.generate("a", **options)).token_ids == expected
        assert (first.process.returncode, answers) == (0, [expected] * len(answers))


@contextlib.contextmanager
def balanced(folder):
    """The image's command twice, behind the manifests' HAProxy, with all of it on loopback."""
    command = json.loads(re.search(r"^CMD (.*)", (folder / "Dockerfile").read_text(), re.M)[1])
    command = [{"python3": sys.executable, "/models": folder / "models"}.get(w, w) for w in command]
    command += ["--host=127.0.0.1", "--openai-port=0", "--drain-delay=4", *PORTS]
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(started(command, cwd=folder / "packages")) for _ in "ab"]
        front = stack.enter_context(Endpoints(metrics=None).reserved())
        config = haproxy_config(folder)
        (path := folder / "haproxy.cfg").write_text(config)
        subprocess.run(
            ["haproxy", "-c", "-f", path], check=True, env=os.environ | {"NAMESPACE": "a"}
        )

        for port, ours, theirs in ((8001, "grpc", "gRPC"), (8080, "http", "OpenAI")):
            line = re.search(
                rf'server-template .*:{port}" resolvers cluster init-addr none(.*)', config
            )
            health = {r: r.addresses["health"].split(":")[1] for r in replicas}
            servers = "\n    ".join(
                f"server r{check} {r.addresses[theirs]} port {check}{line[1]}"
                for r, check in health.items()
            )
            config = config.replace(line[0], servers).replace(
                f" :{port}", f" {front.address(ours)}"
            )
        path.write_text(re.sub(r"resolvers cluster\n(    .*\n)+", "", config))
        proxy = stack.enter_context(subprocess.Popen(["haproxy", "-db", "-f", path]))
        stack.callback(proxy.terminate)
        eventually(front.are_listening)
        yield front.address("grpc"), replicas


@pytest.mark.parametrize("flags", [[], ["--transport-cancels", "--restart-after=10"]], ids=str)
def test_a_short_soak(flags):
    script = Path(__file__).parents[2] / "scripts/soak.py"
    command = [sys.executable, script, "--requests=600", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 600  requests" in result.stdout
