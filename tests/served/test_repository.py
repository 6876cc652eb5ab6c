"""Exported repositories on a tritonserver with its default settings."""

import shutil
from pathlib import Path

import pytest

from genloop import Client, GenerationError, SetupError, UnavailableError
from tests.support.oracle import Oracle
from tests.support.serving import edit, export, post, serve_stock


@pytest.fixture
def repository(tiny, tmp_path):
    return export(tiny(), tmp_path / "models")


def test_two_exports_serve_side_by_side_after_a_move(tiny, tmp_path, device):
    export(tiny("qwen3"), tmp_path / "first", device, name="a")
    export(tiny("gpt2"), tmp_path / "first", device, name="b")
    with serve_stock((tmp_path / "first").rename(tmp_path / "moved")) as server:
        for name, checkpoint in (("a", "qwen3"), ("b", "gpt2")):
            with Client(server.url, model=name) as client:
                tokens = client.generate([1, 2, 3], temperature=0).token_ids
            Oracle(tiny(checkpoint)).check_greedy(device, [1, 2, 3], tokens, 16)


def test_on_the_cpu_no_stub_loads_cupy_torch_or_transformers(repository):
    report = "\nimport atexit, sys\natexit.register(lambda: print('loaded:', *sys.modules))\n"
    for source in repository.glob("*/1/model.py"):
        source.write_text(source.read_text() + report)
    running = serve_stock(repository, "--disable-auto-complete-config")
    with running as server, Client(server.url) as client:
        client.generate("a", top_p=0.9)
    reports = [line.split() for line in server.log.read_text().splitlines() if "loaded:" in line]
    assert len(reports) == 2
    for modules in reports:
        assert "numpy" in modules
        assert not {"cupy", "genloop.device.cuda", "torch", "transformers", "grpc", "typer"} & set(
            modules
        )


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("genloop/1/genloop.json", '"format_version": 2', '"format_version": 99', "version 99"),
        ("genloop_step/1/genloop.json", '"format_version": 2', '"format_version": 9', "version 9,"),
        ("genloop/config.pbtxt", "count: 1", "count: 2", "exactly one instance"),
        ("genloop_step/config.pbtxt", '"max_streams"', '"streams"', "no parameter 'streams'"),
        ("genloop_step/config.pbtxt", '"1024"', '"many"', "max_context must be a whole number"),
        ("genloop_step/config.pbtxt", '"1024"', '"5000"', "the model's 4096, not 5000"),
        ("genloop/config.pbtxt", "decoupled: true", "decoupled: false", "must be decoupled"),
        ("genloop/config.pbtxt", "name:", "nome:", "Triton did not start: .*nome"),
    ],
)
def test_a_bad_repository_fails_at_load_in_one_line(repository, file, old, new, message):
    edit(repository / file, old, new)
    with pytest.raises(SetupError, match=message) as failure, serve_stock(repository):
        pass
    assert "\n" not in str(failure.value)


def test_the_checked_in_repository_says_what_it_lacks(tmp_path):
    checked_in = Path(__file__).parents[2] / "model_repository"
    left_out = shutil.ignore_patterns(
        "model.onnx*", "tokenizer", "cascade*", "counter", "guard", "storyteller", "pipeline*"
    )
    repository = shutil.copytree(checked_in, tmp_path / "models", ignore=left_out)
    with pytest.raises(SetupError, match=r"is missing\. `genloop export`"), serve_stock(repository):
        pass


def test_requests_fail_while_the_step_model_is_away_and_work_when_it_is_back(repository):
    flags = ["--model-control-mode=explicit", "--load-model=genloop"]
    with serve_stock(repository, *flags) as server, Client(server.url) as client:
        with pytest.raises(UnavailableError, match="genloop_step"):
            client.generate("a")
        post(server, "repository/models/genloop_step/load").close()
        expected = client.generate("a", seed=1)
        post(server, "repository/models/genloop_step/unload").close()
        with pytest.raises(GenerationError, match="genloop_step"):
            client.generate("a")
        post(server, "repository/models/genloop_step/load").close()
        assert client.generate("a", seed=1) == expected


def test_a_reloaded_step_model_never_yields_tokens_from_its_empty_cache(repository, tiny):
    prompt, flags = list(range(100)), ["--model-control-mode=explicit", "--load-model=*"]
    with serve_stock(repository, *flags) as server, Client(server.url) as client:
        client.generate(prompt)
        post(server, "repository/models/genloop_step/unload").close()
        post(server, "repository/models/genloop_step/load").close()
        assert client.generate(prompt, temperature=0).token_ids == Oracle(tiny()).greedy(prompt, 16)
    assert "has lost its cache" in server.log.read_text()
