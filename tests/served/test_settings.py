"""Each setting's flag reaches the configs that a command writes, and the model that it serves."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from genloop import Client, InvalidRequestError, OverloadedError, SetupError
from genloop.cli import app
from genloop.cli.groups import with_groups
from genloop.client.inspection import describe, model_config
from genloop.protocol.declaration import COUNT, Setting, flag_of, settings_of, write_parameters
from genloop.protocol.limits import Limits
from genloop.protocol.model_config import parameters_of, read_config
from genloop.protocol.settings import Settings
from tests.served.test_deploy import IMAGE, haproxy_config, manifests
from tests.support.launcher import PORTS, launched, started
from tests.support.serving import eventually

FLAGS = [
    "--no-prefix-cache",
    "--queue-timeout=2.5",
    "--step-timeout=200",
    "--max-queue=1",
    "--speculate=ngram",
    "--max-context=48",
]
PARAMETERS = {
    "prefix_cache": "false",
    "queue_timeout": "2.5",
    "step_timeout": "200",
    "max_queue": "1",
    "speculate": "ngram",
}
SETTINGS = settings_of(Settings) | settings_of(Limits)


def run(*arguments):
    result = CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def parameters(model):
    return parameters_of(read_config(model))


def flags_of(command):
    declared = typer.main.get_command(app).commands[command].params
    return {flag for each in declared for flag in each.opts if flag.startswith("--")}


def image_command(folder):
    return json.loads(re.search(r"^CMD (.*)", (folder / "Dockerfile").read_text(), re.M)[1])


@pytest.fixture(params=["export", "deploy"])
def write(request, tiny, tmp_path):
    """Runs the command with some flags, and returns the repository that it wrote."""

    def written(*flags):
        is_deploy = request.param == "deploy"
        run(request.param, tiny(), tmp_path, "--device=cpu", *flags, *[IMAGE] * is_deploy)
        return tmp_path / "models" if is_deploy else tmp_path

    return written


@pytest.mark.parametrize("sample_in", [None, "step_model", "generation_model"])
def test_flags_reach_the_configs(write, sample_in):
    models = write(*FLAGS, *([f"--sample-in={sample_in}"] if sample_in else []))
    expected = PARAMETERS | {"sample_in": sample_in or "step_model"}
    assert parameters(models / "genloop").items() >= expected.items()
    assert parameters(models / "genloop_step")["max_context"] == "48"
    step_inputs = {tensor.name for tensor in read_config(models / "genloop_step").input}
    assert ("plan" in step_inputs) == (sample_in != "generation_model")


def test_in_process_one_config_has_them_all(write):
    models = write(*FLAGS, "--in-process")
    written = parameters(models / "genloop")
    expected = PARAMETERS | {"max_context": "48", "step_file": "step/model.onnx"}
    assert written.items() >= expected.items()
    assert "sample_in" not in written
    assert not (models / "genloop_step").exists()


def test_attach_takes_the_settings_that_apply_to_it(tiny, tmp_path):
    run("export", tiny(), tmp_path, "--device=cpu", "--backend=onnxruntime", "--name=theirs")
    flags = ["--queue-timeout=2.5", "--step-timeout=7", "--max-queue=3", "--max-context=48"]
    run("attach", tmp_path, "theirs_step", f"--tokenizer={tiny()}", *flags)
    settings = Settings.from_parameters(parameters(tmp_path / "genloop"))
    assert settings == Settings(queue_timeout=2.5, step_timeout=7, max_queue=3, limits=Limits(48))
    useless = {"--speculate", "--in-process", "--sample-in", "--fused-kernels"}
    assert not flags_of("attach") & useless


@pytest.mark.parametrize(("step_timeout", "drain"), [(None, 120), (5, 120), (4000, 4090)])
def test_the_images_drain_outlasts_a_step(tiny, tmp_path, step_timeout, drain):
    flags = [f"--step-timeout={step_timeout}"] if step_timeout else []
    run("deploy", tiny(), tmp_path, IMAGE, "--device=cpu", *flags)
    assert {"--drain-delay=10", f"--drain-timeout={drain}"} <= set(image_command(tmp_path))
    deployments = [each for each in manifests(tmp_path) if each["kind"] == "Deployment"]
    pods = [each["spec"]["template"]["spec"] for each in deployments]
    assert [pod["terminationGracePeriodSeconds"] for pod in pods] == [drain + 40] * 2
    silences = re.findall(r"timeout (?:client|server) (\d+)s", haproxy_config(tmp_path))
    assert [int(each) > 300 + (step_timeout or 30) for each in silences] == [True, True]


def test_the_images_command_serves_with_the_settings(tiny, tmp_path):
    flags = ["--max-streams=1", "--queue-timeout=0.3", "--step-timeout=3"]
    run("deploy", tiny(), tmp_path, IMAGE, "--device=cpu", *flags)
    local = {"python3": sys.executable, "/models": tmp_path / "models"}
    command = [local.get(word, word) for word in image_command(tmp_path)]
    command += ["--host=127.0.0.1", "--openai-port=0", "--api-server-count=1", *PORTS]
    with started(command, cwd=tmp_path / "packages") as server, Client(server.url) as client:
        with client.stream("a", max_tokens=4000, ignore_eos=True) as running:
            next(running)
            with pytest.raises(OverloadedError, match=r"waited for 0\.3 s"):
                client.generate("b")
        server.triton.suspend()
        eventually(lambda: "genloop has not generated for 18 s. Restarting" in server.output)


@pytest.mark.parametrize("placement", ["--in-process", "--sample-in=generation_model"])
def test_flags_reach_the_running_model(tiny, placement):
    with (
        launched(tiny(), *FLAGS, "--draft-tokens=2", placement) as server,
        Client(server.url) as client,
    ):
        loaded = parameters_of(model_config(server.url, "genloop"))
        assert loaded.items() >= PARAMETERS.items()
        with pytest.raises(InvalidRequestError, match="48"):
            client.generate([1] * 48)
        for _ in range(2):
            # The bias makes it repeat one token, which is what ngram can draft.
            client.generate([7] * 24, temperature=0, max_tokens=20, logit_bias={7: 100})
        report = describe(server.url, "genloop")
    assert report.drafted_tokens > 0
    assert (report.reused_tokens, report.samples_in_step_model) == (0, False)
    assert report.step_model == (None if placement == "--in-process" else "genloop_step")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--in-process", "--sample-in=step_model"], "needs a step model, and --in-process has"),
        (["--backend=onnxruntime", "--sample-in=step_model"], "needs genloop's own graph"),
        (["--max-queue=0"], "--max-queue must be a whole number above 0, not '0'"),
        (["--max-context=1"], "--max-context must be a whole number above 1"),
        (["--queue-timeout=nan"], "--queue-timeout must be a number of seconds above 0"),
        (["--step-timeout=inf"], "--step-timeout must be a number of seconds above 0"),
        ([f"--cache-memory={'9' * 400}"], "--cache-memory must be a size"),
        (["--speculate=ngram", "--draft-tokens=16"], "--draft-tokens must be .* at most 15"),
    ],
)
def test_a_bad_flag_is_named_and_nothing_is_written(tiny, tmp_path, flags, cause):
    with pytest.raises(SetupError, match=cause):
        run("export", tiny(), tmp_path, "--device=cpu", *flags)
    assert not list(tmp_path.glob("*/config.pbtxt"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, Settings(sample_in=None)),
        ({"prefix_cache": " False", "profile": "TRUE"}, Settings(prefix_cache=False, profile=True)),
        (
            {"step_timeout": ".5", "queue_timeout": "1e+06"},
            Settings(step_timeout=0.5, queue_timeout=1e6),
        ),
        ({"max_queue": " 08 "}, Settings(max_queue=8)),
        (
            {"max_context": "auto", "cache_memory": "8GiB"},
            Settings(limits=Limits(cache_memory=8 << 30)),
        ),
        ({"speculate": "ngram", "draft_tokens": "auto"}, Settings(speculate="ngram")),
        ({"draft_tokens": "3"}, Settings()),
    ],
)
def test_spellings_in_a_config(given, expected):
    assert Settings.from_parameters(given) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"metrics": "maybe"}, "metrics must be true or false, not 'maybe'"),
        ({"max_queue": "auto"}, "max_queue must be a whole number"),
        ({"dialect": "tgi"}, "dialect must be vllm or trtllm, not 'tgi'"),
        ({"sample_in": "auto"}, "sample_in must be step_model or generation_model"),
        ({"sample_in": "step_model", "step_file": "a.onnx"}, "sample_in can be step_model only"),
    ],
)
def test_a_bad_parameter_is_named(given, cause):
    with pytest.raises(SetupError, match=cause):
        Settings.from_parameters(given)


def test_one_field_makes_a_flag_a_parameter_and_a_parser():
    @dataclass(frozen=True, kw_only=True)
    class More(Settings):
        max_adapters: Annotated[int, Setting(COUNT, "The most adapters.")] = 4

    def command(settings: More):
        print(More.from_parameters(write_parameters(settings)).max_adapters)

    program = typer.Typer()
    program.command()(with_groups(command))
    outputs = [CliRunner().invoke(program, flags).output for flags in ([], ["--max-adapters=9"])]
    assert outputs == ["4\n", "9\n"]


def test_the_commands_and_the_docs_have_every_setting():
    flags = {
        each.repeated_flag or flag_of(name) for name, each in SETTINGS.items() if each.has_flag
    }
    for command in ("serve", "export", "deploy"):
        assert flags <= flags_of(command)
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    first_columns = " ".join(re.findall(r"^\| (.*?) \|", page, re.M)).replace("--no-", "--")
    assert flags_of("serve") <= set(re.findall(r"`(--[\w-]+)`", first_columns))
    with_parameter = [name for name, setting in SETTINGS.items() if setting.has_parameter]
    assert [name for name in with_parameter if f"`{name}`" not in page] == []
