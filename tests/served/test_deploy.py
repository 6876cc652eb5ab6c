"""What `genloop deploy` writes: validated, and as much of it run as can be without a cluster."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from genloop import AsyncClient
from genloop.protocol.metrics import GAUGES
from tests.served.test_command import genloop, refusal
from tests.support.balancer import balancer, haproxy_version, stand_in
from tests.support.launcher import started
from tests.support.serving import eventually

IMAGE = "--image=example.com/team/tiny:1"
HOSTS = ["127.0.0.2", "127.0.0.3"]
needs_haproxy = pytest.mark.skipif(not shutil.which("haproxy"), reason="no haproxy")


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    flags = (IMAGE, "--gpus-per-pod=2", "--max-streams=10")
    assert genloop("deploy", tiny(), folder, *flags).returncode == 0
    return folder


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


def test_the_manifests_survive_a_rollout_and_keep_a_busy_service_large(built):
    spec = {(m["kind"], m["metadata"]["name"]): m.get("spec") for m in manifests(built)}
    assert spec["Deployment", "genloop"]["minReadySeconds"] > 30  # How long DNS caches.
    assert spec["Service", "genloop-replicas"]["publishNotReadyAddresses"]
    for name in ("genloop", "genloop-balancer"):
        assert spec["PodDisruptionBudget", name]["selector"] == spec["Deployment", name]["selector"]
    [haproxy] = spec["Deployment", "genloop-balancer"]["template"]["spec"]["containers"]
    assert haproxy["lifecycle"]["preStop"]["exec"]["command"][0] == "sleep"

    metrics = [each["pods"] for each in spec["HorizontalPodAutoscaler", "genloop"]["metrics"]]
    assert {each["metric"]["name"]: each["target"]["averageValue"] for each in metrics} == {
        GAUGES["waiting"][0]: "4",
        GAUGES["running"][0]: "14000m",
        GAUGES["cache_share"][0]: "1400m",
    }


def test_the_images_user_owns_what_it_reads(built):
    dockerfile = (built / "Dockerfile").read_text()
    [user] = re.findall(r"^USER (\d+)", dockerfile, re.M)
    assert re.findall(rf"^COPY --chown={user}:\d+ (\w+)", dockerfile, re.M) == [
        "packages",
        "models",
    ]


@needs_haproxy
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
    with balancer(haproxy_config(folder), folder) as front, contextlib.ExitStack() as stack:
        command += ["--http-port=0", "--metrics-port=0", "--drain-delay=4"]
        command += [f"--{service}-port={port}" for service, port in front.ports.items()]
        replicas = []
        for host in HOSTS:
            log = stack.enter_context((folder / f"{host}.log").open("w"))
            replica = started([*command, f"--host={host}"], cwd=folder / "packages", stdout=log)
            replicas.append(stack.enter_context(replica))
            assert "Started GRPCInferenceService" in Path(log.name).read_text()
        front.published += HOSTS
        eventually(lambda: front.get("health", "/ready")[0] == 200)
        yield f"127.0.0.1:{front.ports['grpc']}", replicas


@needs_haproxy
def test_the_balancer_sends_nothing_to_a_listed_replica_until_it_is_ready(built, tmp_path):
    with (
        balancer(haproxy_config(built), tmp_path) as front,
        stand_in(HOSTS[0], front.ports) as old,
        stand_in(HOSTS[1], front.ports) as new,
    ):
        front.published.append(old.host)
        eventually(lambda: old.checks)
        assert eventually(lambda: front.get("health", "/ready")[0] == 503)
        old.ready = True
        eventually(lambda: front.get("health", "/ready")[0] == 200)

        front.published.append(new.host)
        early = set()
        while new.checks < 6:
            early.add(front.get("openai", "/")[1])
        if haproxy_version() >= (3, 1):  # Older ones trust a new replica until its first check.
            assert early == {old.host}
        assert {front.get("openai", "/")[1] for _ in range(8)} == {old.host}

        new.ready, old.ready = True, False
        eventually(lambda: {front.get("openai", "/")[1] for _ in range(8)} == {new.host})
        # The balancer is ready only if the second replica passes the gRPC listener's check too.
        seen = old.checks
        eventually(lambda: old.checks > seen + 4)
        assert front.get("health", "/ready")[0] == 200


@pytest.mark.parametrize("flags", [[], ["--transport-cancels", "--restart-after=10"]], ids=str)
def test_a_short_soak(flags):
    script = Path(__file__).parents[2] / "scripts/soak.py"
    command = [sys.executable, script, "--requests=300", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 300  requests" in result.stdout
