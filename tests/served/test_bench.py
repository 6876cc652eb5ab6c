"""`genloop bench` against real servers. What is checked is counts, never speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.served.test_command import genloop
from tests.support.serving import serve, serve_repository

# Another backend's model: text only, no counts, and a response a token.
FOREIGN_CONFIG = """backend: "python" model_transaction_policy { decoupled: true }
input { name: "text_input" data_type: TYPE_STRING dims: [1] }
input { name: "stream" data_type: TYPE_BOOL dims: [1] }
input { name: "sampling_parameters" data_type: TYPE_STRING dims: [1] }
output { name: "text_output" data_type: TYPE_STRING dims: [-1] }
instance_group { kind: KIND_CPU }"""
FOREIGN_MODEL = """
import json
from genloop.triton import decoupled
class TritonPythonModel:
    @decoupled
    async def execute(self, stream):
        for _ in range(json.loads(stream.inputs["sampling_parameters"][0])["max_tokens"] - 1):
            stream.send(text_output="a")
        return {"text_output": "."}
"""


@pytest.fixture(scope="module")
def profiled(tiny):
    with serve(tiny(), "cpu", profile=True) as server:
        yield server


@pytest.fixture
def bench(tmp_path):
    def run(server, *arguments):
        result = genloop("bench", "--url", server.url, "--json", tmp_path / "b.json", *arguments)
        assert "Traceback" not in result.stderr
        return result, json.loads((tmp_path / "b.json").read_text())

    return run


def test_a_sweep_and_poisson_arrivals_from_several_processes(profiled, bench, tmp_path):
    result, levels = bench(
        profiled,
        *("--concurrency=1,3", "--rate=50", "--requests=7", "--processes=2", "--ttft-limit=0"),
        *("--tokens-in=10", "--tokens-out=5", "--shared-prefix=40", "--plot", tmp_path / "p.svg"),
    )
    assert result.returncode == 0
    assert [(each["concurrency"], each["rate"]) for each in levels] == [
        (1, None),
        (3, None),
        (None, 50),
    ]
    for level in levels:
        counts = [level[key] for key in ("requests", "input_tokens", "output_tokens", "goodput")]
        assert (counts, level["errors"]) == ([7, 350, 35, 0], {})
        assert level["cached_tokens"] >= 7 * 40
        assert list(level["step_ms"]) == ["schedule", "call", "step", "sample", "text", "send"]
    for text in ("3 at once", "50 a second", "First token", "schedule"):
        assert text in result.stdout
    assert "Time per output token" in (tmp_path / "p.svg").read_text()


def test_a_prompt_file_with_a_bad_line_and_a_refused_prompt(profiled, bench, tmp_path):
    lines = ['{"prompt": "abc", "max_tokens": 3}', "{oops", json.dumps({"prompt": "a" * 2000})]
    (tmp_path / "p.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    arguments = ("--concurrency=1", "--requests=4", "--option=ignore_eos=true")
    result, [level] = bench(profiled, "--prompts", tmp_path / "p.jsonl", *arguments)
    assert (result.returncode, level["input_tokens"], level["output_tokens"]) == (1, 6, 6)
    assert list(level["errors"].values()) == [2]
    assert "Line 2 is left out" in result.stderr
    assert "2 failed with [invalid_request] text_input has 2000 tokens" in result.stderr


def test_a_model_that_is_not_genloops(bench, tmp_path):
    (model := tmp_path / "models/vllm/1").mkdir(parents=True)
    (model / "model.py").write_text(FOREIGN_MODEL)
    (model.parent / "config.pbtxt").write_text(FOREIGN_CONFIG)
    with serve_repository(tmp_path / "models") as server:
        _, [level] = bench(server, "--name=vllm", "--concurrency=2", "--tokens-out=6")
    assert (level["output_tokens"], level["input_tokens"], level["errors"]) == (48, None, {})


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--tokens-in=9-3", "--tokens-in must be a count above 0 or a range"),
        ("--rate=nan", "--rate must be a number above 0"),
        ("--plot=absent/p.png", "cannot be written"),
        ("--name=absent", "absent at 127.0.0.1"),
        ("--name=genloop_step", "is not a generation model"),
    ],
)
def test_a_mistake_is_named_before_any_load(profiled, argument, message):
    result = genloop("bench", "--url", profiled.url, argument)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr


def test_the_side_by_side_script_runs_genloop_and_both_loops(tmp_path):
    script = Path(__file__).parents[2] / "scripts/benchmark"
    arguments = ["--shape=tiny", "--tokens=4", "--only=bls", f"--json={tmp_path / 'b.json'}"]
    subprocess.run([sys.executable, script, *arguments], check=True)
    figures = json.loads((tmp_path / "b.json").read_text())["tiny"]["bls"]
    assert figures["streams_8"]["output_tokens"] == 2 * 8 * 4
    assert {"round_trip_ms", "by_hand"} <= figures.keys()
