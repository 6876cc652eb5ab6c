"""The documentation says what the code does."""

import re
from pathlib import Path

import pytest

import genloop
from genloop.dialects import options
from genloop.dialects.registry import DIALECTS
from genloop.protocol import metrics
from genloop.protocol.convention import Overrides
from tests.support.serving import gateway, serve

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def table(heading, page=REFERENCE):
    """The first two columns of the table whose first heading this is."""
    rows = page.split(f"\n| {heading} |")[1].split("\n\n")[0]
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", rows, re.M))


@pytest.mark.parametrize("name", DIALECTS)
def test_every_tensor_is_listed_with_its_type(name):
    outputs = table("Output") | table(f"{name} output")
    inputs = table("Input") | (table("trtllm input") if name == "trtllm" else {})
    unflagged = (
        "text_output",
        "batch_index",
        "sequence_index",
        "cum_log_probs",
        "output_log_probs",
    )
    inputs |= {f"return_{output}": "BOOL [1]" for output in outputs if output not in unflagged}
    for listed, tensors in ((inputs, DIALECTS[name].INPUTS), (outputs, DIALECTS[name].OUTPUTS)):
        assert listed == {key: str(tensor) for key, tensor in tensors.items()}


def test_every_metric_is_listed():
    listed = table("Metric", (ROOT / "docs/operations.md").read_text())
    kinds = (metrics.COUNTERS, metrics.GAUGES, metrics.HISTOGRAMS, {"": metrics.REQUESTS})
    assert set(listed) == {about[0] for kind in kinds for about in kind.values()}


def test_every_option_and_public_name_is_listed():
    assert list(table("Option")) == list(options.TYPES)
    assert [name for name in genloop.__all__ if f"`{name}`" not in REFERENCE] == []


def test_every_name_of_the_toolkit_and_every_override_is_listed():
    source = (ROOT / "genloop/triton/__init__.py").read_text()
    toolkit, own = ((ROOT / "docs" / page).read_text() for page in ("toolkit.md", "own-models.md"))
    toolkit += (ROOT / "docs/own-loops.md").read_text()
    names = re.findall(r'^    "(\w+)",$', source, re.M)
    assert names
    assert [name for name in names if not re.search(rf"`@?{name}\b", toolkit)] == []
    assert [name for name in Overrides.names() if f"`{name}`" not in own] == []


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md", "docs/structured-output.md"])
def test_the_python_examples_run(server, page, capsys):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S):
        exec(example.replace("127.0.0.1:8001", server.url), {})
    assert capsys.readouterr().out


def test_the_openai_example_runs(tiny, capsys, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.S)
    with serve(tiny(), "cpu", max_context=64) as server, gateway(server) as base:
        exec(example.replace("http://127.0.0.1:8080/v1", base), {})
    assert capsys.readouterr().out


def test_the_readmes_loop_is_the_one_that_the_tests_run():
    [loop] = re.findall(r"```py\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert loop in (ROOT / "docs/own-loops.md").read_text()
