"""`genloop front`, and the flags that `serve` has for such models and for Triton."""

import subprocess
import sys
from pathlib import Path

import pytest

from genloop.launcher.endpoints import Endpoints
from genloop.launcher.installation import Installation
from genloop.launcher.launch import Deployment
from genloop.launcher.process import run_server
from genloop.launcher.triton_flags import check_triton_flags
from genloop.protocol.errors import SetupError
from genloop.protocol.model_config import read_config
from genloop.repository.front_models import dialect_config, dialect_models, write_front_model
from tests.support.launcher import PORTS, started
from tests.support.serving import infer

EXAMPLES = Path(__file__).parents[2] / "model_repository"


def genloop(*arguments):
    command = [sys.executable, "-m", "genloop", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "genloop").symlink_to(EXAMPLES / "genloop")
    return tmp_path


def test_the_command_writes_the_callees_tensors_and_keeps_a_model_file(repository):
    assert genloop("front", repository, "guard").returncode == 0
    ours, theirs = read_config(repository / "guard"), read_config(repository / "genloop")
    assert (ours.input, ours.output) == (theirs.input, theirs.output)
    source = repository / "guard/1/model.py"
    assert 'Model("genloop")' in source.read_text()
    source.write_text("mine")
    with pytest.raises(SetupError, match="--overwrite"):
        write_front_model(repository, "guard")
    write_front_model(repository, "guard", dialect="trtllm", overwrite=True)
    assert read_config(repository / "guard").max_batch_size
    assert source.read_text() == "mine"
    assert dialect_models(repository) == ["genloop", "guard"]
    assert sorted(path.name for path in repository.iterdir()) == ["genloop", "guard"]


def test_the_examples_config_is_what_the_command_writes():
    assert (EXAMPLES / "guard/config.pbtxt").read_text() == dialect_config("guard")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("genloop", None, None, True), "is a genloop export"),
        (("../guard",), "will not do"),
        (("guard", 'a") or evil("'), "will not do"),
        (("guard", "guard"), "cannot forward to itself"),
        (("guard", "nobody"), "has no model nobody"),
        (("guard", None, "trtllm"), "genloop speaks vllm"),
    ],
)
def test_a_wrong_front_model_is_refused_and_nothing_is_written(repository, arguments, message):
    with pytest.raises(SetupError, match=message):
        write_front_model(repository, *arguments)
    assert [path.name for path in repository.iterdir()] == ["genloop"]


def test_an_offered_front_model_is_probed_and_an_unknown_one_refused():
    deployment = Deployment({"genloop": 40}, start=None, front_models=["guard", "router"])
    assert deployment.offering([]).models == ["genloop"]
    assert deployment.offering(["guard"]).step_timeouts == {"genloop": 40, "guard": 40}
    with pytest.raises(SetupError, match=r"gaurd .* genloop, guard, router"):
        deployment.offering(["gaurd"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--http-address=0.0.0.0", "--expose-http"),
        ("--log-verbose 1 --grpc-addr 0.0.0.0", "--grpc-address cannot"),
        ("--allow-sagemaker=true", "every network interface"),
        ("--metrics-port=9", "Give --metrics-port before"),
        ("--model-store=/models", "as MODEL"),
        ("--backend-config python,shm-region-prefix-name=a", "/dev/shm"),
        ("--trace-config=triton,file=trace.json", "absolute path"),
        ("another-model", "is not a flag"),
    ],
)
def test_a_flag_that_clashes_or_opens_a_port_is_refused(flags, message):
    with pytest.raises(SetupError, match=message):
        check_triton_flags(flags.split())


def test_serve_checks_its_flags_before_anything_else():
    harmless = ["--log-verbose", "1", "--trace-config=triton,file=/t", "--allow-gpu-metrics=false"]
    result = genloop("serve", "--", *harmless, "--grpc-port=1")
    assert result.stderr.startswith("genloop: --grpc-port cannot be passed on")
    assert "needs --openai-port" in genloop("serve", "--openai-model=guard").stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--nope", "unrecognized option '--nope'"), ("--log-info=maybe", "--log-info.*maybe")],
)
def test_a_flag_that_triton_refuses_is_named(tmp_path, flag, message):
    with (
        pytest.raises(SetupError, match=message),
        run_server(Installation.find(), tmp_path, Endpoints(), tmp_path / "log", [flag]),
    ):
        pass


def test_a_model_runs_on_a_backend_from_the_backend_directory(tmp_path):
    """Triton takes a folder with a model.py as a backend that is written in Python."""
    (tmp_path / "backends/mine").mkdir(parents=True)
    for folder, message in (("absent", "not a folder"), ("backends", "has no backend")):
        with pytest.raises(SetupError, match=message):
            Installation.find(more_backends=tmp_path / folder)
    (tmp_path / "backends/mine/model.py").symlink_to(EXAMPLES / "counter/1/model.py")
    (tmp_path / "models/counter/1").mkdir(parents=True)
    config = (EXAMPLES / "counter/config.pbtxt").read_text()
    (tmp_path / "models/counter/config.pbtxt").write_text(config.replace('"python"', '"mine"'))
    command = [sys.executable, "-m", "genloop", "serve", tmp_path / "models", *PORTS]
    with started([*command, "--backend-directory", tmp_path / "backends"]) as server:
        assert infer(server, model="counter", frames=1) == [{"frame": list(range(8))}]
