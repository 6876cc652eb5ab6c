"""The documentation says what the code does."""

import re
from pathlib import Path

import pytest

import genloop
from genloop.steps.convention import Overrides
from genloop.wire import options, vllm

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def table(heading):
    """The first two columns of the table whose first heading this is."""
    rows = REFERENCE.split(f"\n| {heading} |")[1].split("\n\n")[0]
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", rows, re.M))


@pytest.mark.parametrize(("heading", "tensors"), [("Input", vllm.INPUTS), ("Output", vllm.OUTPUTS)])
def test_every_tensor_is_listed_with_its_type(heading, tensors):
    assert table(heading) == {name: f"{t.dtype} {list(t.dims)}" for name, t in tensors.items()}


def test_every_option_and_public_name_is_listed():
    assert list(table("Option")) == list(options.TYPES)
    assert [name for name in genloop.__all__ if f"`{name}`" not in REFERENCE] == []


def test_every_name_of_the_toolkit_and_every_override_is_listed():
    source = (ROOT / "genloop/triton/__init__.py").read_text()
    toolkit, own = ((ROOT / "docs" / page).read_text() for page in ("toolkit.md", "own-models.md"))
    names = re.findall(r'^    "(\w+)",$', source, re.M)
    assert names
    assert [name for name in names if not re.search(rf"`@?{name}\b", toolkit)] == []
    assert [name for name in Overrides.names() if f"`{name}`" not in own] == []


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md"])
def test_the_python_examples_run(server, page, capsys):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S):
        exec(example.replace("127.0.0.1:8001", server.url), {})
    assert capsys.readouterr().out
