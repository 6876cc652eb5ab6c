"""Puts a user's chat template in place of the checkpoint's own."""

import json
from pathlib import Path

import jinja2

from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import TOKENIZER_FILE
from genloop.text.chat import TEMPLATE_FILE, TOOL_TEMPLATE_FILE
from genloop.text.sandbox import Template


def read_template(file: str) -> str:
    """The template in a Jinja file, or in a JSON file such as tokenizer_config.json."""
    path = Path(file).expanduser()
    try:
        source = _source(path)
        Template(source)
    except OSError as error:
        raise SetupError(f"--chat-template: {path} cannot be read ({error.strerror}).") from None
    except UnicodeError:
        raise SetupError(f"--chat-template: {path} is not saved as UTF-8.") from None
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"--chat-template: {path}, line {error.lineno}: {error.message}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"--chat-template: {path} cannot be read ({error}).") from None
    if "messages" not in source:
        raise SetupError(f"--chat-template: {path} is no chat template: it never reads messages.")
    return source


def _source(path: Path) -> str:
    if path.suffix.lower() != ".json":
        return path.read_text("utf-8-sig")
    match json.loads(path.read_bytes()):
        case {"chat_template": str(source)}:
            return source
    raise ValueError("it has no text under the key chat_template")


def replace_template(version: Path, file: str) -> None:
    """Make it the template of the generation model in this version folder, with tools or not."""
    source = read_template(file)
    folder = (version / TOKENIZER_FILE).parent
    for shared in (folder, (folder / TOOL_TEMPLATE_FILE).parent):
        _unshare(shared)
    for name in (TEMPLATE_FILE, TOOL_TEMPLATE_FILE):
        (folder / name).unlink(missing_ok=True)
    (folder / TEMPLATE_FILE).write_text(source, "utf-8")


def _unshare(folder: Path) -> None:
    """A link leads into the export cache, which other servers use. Its files are linked instead."""
    if not folder.is_symlink():
        return
    cached = folder.resolve()
    folder.unlink()
    folder.mkdir()
    for path in cached.iterdir():
        (folder / path.name).symlink_to(path)
