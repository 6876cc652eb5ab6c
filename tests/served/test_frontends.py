"""Several frontend processes in front of one engine behave as one model."""

import contextlib
import os
import signal

import psutil
import pytest

from genloop import Client, GenloopError, OverloadedError, SetupError, UnavailableError
from genloop.client.inspection import describe
from genloop.protocol.model_config import read_config
from genloop.repository.frontends import choose_frontends
from tests.support.agreement import check_alone_and_among_16
from tests.support.faults import Faults
from tests.support.serving import edit, eventually, export, metric, post, serve, serve_stock

ENDLESS = {"max_tokens": 1000, "ignore_eos": True}
GIB = 1 << 30


@pytest.fixture(scope="module")
def three(tiny, tmp_path_factory):
    """Three frontends, and room for 16 streams and 2 that wait."""
    repository = tmp_path_factory.mktemp("frontends") / "models"
    faults = Faults(export(tiny(), repository, frontends=3, max_queue=2))
    flags = ("--model-control-mode=explicit", "--load-model=*")
    with serve_stock(repository, *flags) as server, Client(server.url) as client:
        yield server, client, faults, repository


def stubs(server):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):  # One that is being unloaded.
            found += [child] if "/genloop/1/model.py" in " ".join(child.cmdline()) else []
    return found


def test_the_metrics_and_the_report_count_all_frontends_together(three):
    server, client, *_ = three
    names = ("genloop_output_tokens_total", "genloop_requests_total")
    before = [metric(server, name) for name in names]
    steps = describe(server.url, "genloop").steps
    assert len({client.generate("a", seed=1, min_tokens=16).text for _ in range(9)}) == 1
    assert [metric(server, name) for name in names] == [before[0] + 9 * 16, before[1] + 9]
    assert describe(server.url, "genloop").steps == steps + 9 * 16
    assert len(stubs(server)) == 4


def test_the_queue_is_one_for_all_and_a_cancellation_finds_any_frontend(three):
    server, client, faults, _ = three
    client.generate("a")
    with faults.during("hang", "genloop_step"):
        streams = [client.stream("a", n=6, **ENDLESS) for _ in range(4)]
        eventually(lambda: metric(server, "genloop_requests_total", outcome="overloaded") == 1)
        endings = []
        for stream in streams:
            stream.cancel()
            try:
                endings.append({chunk.finish_reason for chunk in stream})
            except OverloadedError as error:
                endings.append(str(error))
    assert endings.count({"cancelled"}) == 3
    assert any("18 requests are running or queued" in each for each in endings)
    eventually(lambda: metric(server, "genloop_requests_running") == 0)
    assert client.generate("a", n=18, max_tokens=2)


def test_every_frontend_and_the_metrics_outlive_a_reload_of_either_model(three):
    server, client, _, repository = three
    expected = client.generate("a", seed=1)
    before = metric(server, "genloop_requests_total")
    (repository / "genloop/1/touched").touch()
    post(server, "repository/models/genloop/load").close()
    eventually(lambda: len(stubs(server)) == 4)
    assert [client.generate("a", seed=1) for _ in range(6)] == [expected] * 6
    # The old instances have gone, and have not taken the metrics with them.
    assert metric(server, "genloop_requests_total") == before + 6
    edit(repository / "genloop_step/config.pbtxt", '"1024"', '"1020"')
    post(server, "repository/models/genloop_step/load").close()
    with pytest.raises(UnavailableError, match="has been replaced; ask again"):
        client.generate("a")
    for _ in range(6):
        assert eventually(lambda: answer_or_none(client)) == expected


def answer_or_none(client):
    with contextlib.suppress(UnavailableError):
        return client.generate("a", seed=1)


def test_open_streams_end_with_an_error_when_the_engines_process_dies(tiny):
    with (
        serve(tiny(), "cpu", frontends=2, max_context=4096) as server,
        Client(server.url) as client,
    ):
        stream = client.stream("a", max_tokens=4000, ignore_eos=True)
        next(stream)
        [engine] = [stub for stub in stubs(server) if "genloop_0_0" in stub.cmdline()]
        os.kill(engine.pid, signal.SIGKILL)
        with pytest.raises(GenloopError, match="the engine's process cannot be reached"):
            list(stream)
        server.kill()


@pytest.mark.parametrize(
    "placement",
    [{"in_process": True}, {"sample_in": "generation_model", "gpus": (0, 0)}],
    ids=["in process", "two replicas by dlpack"],
)
async def test_in_other_placements(tiny, device, placement):
    with serve(tiny(), device, frontends=2, cache_memory=1 << 25, **placement) as server:
        await check_alone_and_among_16(server, tiny(), device)


def test_a_config_whose_groups_do_not_pair_up_is_refused(tiny, tmp_path):
    repository = export(tiny(), tmp_path / "models", frontends=2)
    groups = read_config(repository / "genloop").instance_group
    assert [(group.count, group.passive) for group in groups] == [(1, True), (2, False)]
    edit(repository / "genloop/config.pbtxt", "count: 1", "count: 2")
    with pytest.raises(SetupError, match="2 passive instance"), serve_stock(repository):
        pass


@pytest.mark.parametrize(
    ("cores", "memory", "streams", "frontends"),
    [
        (16, 80 * GIB, 256, 4),
        (8, 80 * GIB, 256, 2),
        (2, 80 * GIB, 256, 1),
        (64, 15 * GIB, 256, 1),
        (64, 23 * GIB, 256, 2),
        (64, 80 * GIB, 16, 1),
    ],
)
def test_the_default_follows_the_cores_the_card_and_the_streams(cores, memory, streams, frontends):
    assert choose_frontends(cores, memory, streams) == frontends


def test_a_speech_model_gets_more_frontends_for_its_spectrograms():
    assert choose_frontends(16, 80 * GIB, 32) == 2
    assert choose_frontends(16, 80 * GIB, 32, is_speech=True) == 4
