"""`genloop serve` as a supervisor: readiness, restarts, draining, and what it leaves behind."""

import signal
from pathlib import Path

import psutil
import pytest

from genloop import Client, GenloopError, InvalidRequestError, OverloadedError, UnavailableError
from tests.support.launcher import launched
from tests.support.serving import eventually, stub

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
SLOW = {"n": 16, **ENDLESS}


def test_it_restarts_after_each_kind_of_fault_and_no_client_waits_on(tiny):
    with launched(tiny(), "--restart-after=3") as launcher, Client(launcher.url) as client:
        expected, pid = client.generate("a", seed=1), launcher.process.pid
        faults = {
            "The process of genloop has died": lambda: stub(pid, "genloop").kill(),
            "The process of genloop_step has died": lambda: stub(pid, "genloop_step").kill(),
            "genloop has not generated for 3 s": lambda: launcher.triton.suspend(),
            "Triton exited with status -9": lambda: launcher.triton.kill(),
        }
        for count, (message, cause) in enumerate(faults.items(), 1):
            next(stream := client.stream("a", **SLOW))
            processes = [launcher.triton, *launcher.triton.children()]
            cause()
            with pytest.raises(GenloopError):
                list(stream)
            eventually(lambda count=count: launcher.health() == (200, count))
            assert message in launcher.output
            assert not any(map(is_running, processes))
            assert eventually(lambda: attempt(client)) == expected


def attempt(client):
    try:
        return client.generate("a", seed=1)
    except UnavailableError:  # The channel has yet to reconnect.
        return None


def is_running(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_a_full_queue_is_ready_and_a_drain_lets_it_finish(tiny):
    flags = ("--max-streams=1", "--max-queue=1", "--drain-timeout=200", "--openai-port=0")
    with launched(tiny(), *flags) as launcher, Client(launcher.url) as client:
        next(running := client.stream("a", **ENDLESS))
        queued = client.stream("a", max_tokens=100, ignore_eos=True)
        eventually(lambda: launcher.metric("genloop_requests_waiting"))
        with pytest.raises(OverloadedError):
            client.generate("a")
        assert (launcher.health(), launcher.get("OpenAI", "/health")[0]) == ((200, 0), 200)

        launcher.process.terminate()
        eventually(lambda: launcher.health()[0] == 503)
        eventually(lambda: launcher.get("OpenAI", "/health")[0] == 503)
        with pytest.raises(UnavailableError, match="shutting down"):
            client.generate("a")
        running.cancel()
        assert list(running)[-1].finish_reason == "cancelled"
        assert sum(len(chunk.token_ids) for chunk in queued) == 100
        assert launcher.process.wait(30) == 0


@pytest.mark.parametrize(
    ("signals", "flags"),
    [
        ([signal.SIGTERM], ["--drain-timeout=0.2"]),
        ([signal.SIGINT, signal.SIGINT], ["--in-process"]),
        ([signal.SIGKILL], []),
    ],
    ids=["deadline", "twice", "killed"],
)
def test_however_it_ends_clients_hear_of_it_and_nothing_is_left(tiny, tmp_path, signals, flags):
    (scratch := tmp_path / "tmp").mkdir()
    with (
        launched(tiny(), "--name=tiny", "--max-context=3000", *flags, TMPDIR=scratch) as launcher,
        Client(launcher.url, model="tiny") as client,
    ):
        with pytest.raises(InvalidRequestError, match="max_context 3000"):
            client.generate([1] * 3000)
        processes = psutil.Process(launcher.process.pid).children(recursive=True)
        regions = [
            p for folder in scratch.iterdir() for p in Path("/dev/shm").glob(f"{folder.name}*")
        ]
        next(stream := client.stream("a", **SLOW))
        for number in signals:
            launcher.process.send_signal(number)
            eventually(lambda n=number: n == signal.SIGKILL or "Draining" in launcher.output)
        cause = None if signals == [signal.SIGKILL] else "shutting down"
        with pytest.raises(UnavailableError, match=cause):
            list(stream)
        assert launcher.process.wait(30) == (0 if cause else -9)
    eventually(lambda: not any(map(is_running, processes)))
    assert regions
    assert [path for path in (*regions, *scratch.iterdir()) if path.exists()] == []


@pytest.mark.parametrize(
    ("flags", "others", "http"),
    [
        ([], "127.0.0.1", "127.0.0.1"),
        (["--host=127.0.0.2"], "127.0.0.2", "127.0.0.1"),
        (["--host=127.0.0.2", "--expose-http"], "127.0.0.2", "127.0.0.2"),
    ],
)
def test_tritons_http_port_leaves_loopback_only_by_choice(tiny, flags, others, http):
    with launched(tiny(), "--openai-port=0", *flags) as launcher:
        owners = (psutil.Process(launcher.process.pid), launcher.triton)
        sockets = [c.laddr for p in owners for c in p.net_connections() if c.status == "LISTEN"]
    http_port = int(launcher.addresses["HTTP"].split(":")[1])
    hosts = sorted((port == http_port, ip.removeprefix("::ffff:")) for ip, port in sockets)
    assert hosts == [(False, others)] * 4 + [(True, http)]


def test_two_replicas_share_the_load_and_hear_every_cancel(tiny, device):
    placement = ["--gpus=0,0", "--cache-memory=64MB"] if device == "cuda" else ["--replicas=2"]
    with launched(tiny(), *placement, device=device) as launcher, Client(launcher.url) as client:
        results = [client.generate("a", seed=1, **ENDLESS | {"max_tokens": 8}) for _ in range(8)]
        assert results == results[:1] * 8
        streams = [client.stream("a", **ENDLESS) for _ in range(16)]
        for stream in streams:
            next(stream)
        for replica, step in enumerate(["genloop_step", "genloop_step_1"]):
            eventually(lambda r=replica: launcher.metric("genloop_requests_running", replica=r))
            assert launcher.metric("nv_inference_count", model=step) > 0
        streams += [client.stream("a", **ENDLESS) for _ in range(16)]
        for stream in reversed(streams):
            stream.cancel()
        assert [list(stream)[-1].finish_reason for stream in streams] == ["cancelled"] * 32
