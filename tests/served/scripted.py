"""The server of the tests of tools and of the chat routes, whose tiny models follow a script."""

import contextlib
import shutil
from pathlib import Path

from typer.testing import CliRunner

from genloop.cli import app
from tests.support.checkpoints import save_tiny
from tests.support.processors import SCRIPT, STEER
from tests.support.replies import FAMILIES, marked_tokenizer
from tests.support.serving import logged_errors, serve_repository

HERMES = FAMILIES["hermes"]
TOKENIZER = marked_tokenizer()
_GUARD = Path(__file__).parents[2] / "model_repository/guard/1/model.py"
# As in Qwen's template, thinking is switched off by ending it in the prompt.
_THINKING_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"


def _run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@contextlib.contextmanager
def serve_scripted(root):
    """`genloop` has a template for each family, `thinker` has the flag, and `guard` is in front."""
    checkpoint, models = root / "checkpoint", root / "models"
    save_tiny("llama", checkpoint, vocab_size=TOKENIZER.get_vocab_size())
    TOKENIZER.save(str(checkpoint / "tokenizer.json"))
    (checkpoint / "chat_template.jinja").write_text(HERMES.template + _THINKING_SWITCH)
    (checkpoint / "additional_chat_templates").mkdir()
    templates = {name: family.template for name, family in FAMILIES.items()}
    for name, template in (templates | {"opened": HERMES.template + "<think>\n"}).items():
        (checkpoint / f"additional_chat_templates/{name}.jinja").write_text(template)
    flags = ["--device=cpu", "--in-process", "--max-context=2048", f"--logits-processor={SCRIPT}"]
    flags.append(f"--logits-processor={STEER}")
    _run("export", checkpoint, models, *flags)
    _run("front", models, "guard")
    shutil.copy(_GUARD, models / "guard/1")
    _run("export", checkpoint, models, "--name=thinker", "--reasoning-parser=auto", *flags)
    with serve_repository(models) as running:
        yield running
        assert logged_errors(running) == []
