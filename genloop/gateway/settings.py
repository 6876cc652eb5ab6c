"""What a gateway serves, and how."""

from collections.abc import Sequence
from urllib.parse import urlsplit

import msgspec

from genloop.protocol.errors import SetupError

_MAX_NAME_LENGTH = 256
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Options(msgspec.Struct, frozen=True):
    """The choices that `serve`, `gateway` and `deploy` share."""

    served_names: tuple[str, ...] = ()
    """Each is NAME, or NAME=MODEL."""
    origins: tuple[str, ...] = ()
    access_log: bool = False


class Settings(msgspec.Struct):
    """A process reads these on standard input, which keeps the key private."""

    url: str
    models: dict[str, str]
    """For each name that clients may give, the model in Triton."""
    api_key: str | None
    drain: float
    options: Options


def name_models(models: Sequence[str], served_names: Sequence[str]) -> dict[str, str]:
    """Map the names for clients to these models. As in vLLM, given names replace a model's own."""
    pairs = [_name_and_model(given, models) for given in served_names]
    renamed = {model for _, model in pairs}
    pairs += [(model, model) for model in models if model not in renamed]
    names: dict[str, str] = {}
    for name, model in pairs:
        if names.setdefault(name, model) != model:
            raise SetupError(f"--served-model-name: {name} would mean {names[name]} and {model}.")
    return names


def _name_and_model(given: str, models: Sequence[str]) -> tuple[str, str]:
    name, has_model, model = given.partition("=")
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise SetupError(
            f"--served-model-name {given!a} will not do. Use 1 to {_MAX_NAME_LENGTH} printable "
            "characters, with no space at either end."
        )
    if not has_model and len(set(models)) == 1:
        return name, models[0]
    if model not in models:
        raise SetupError(
            f"--served-model-name {given!a} must say which model it names, as in {name}=MODEL. "
            f"The gateway offers: {', '.join(models) or 'none'}."
        )
    return name, model


def parse_origin(given: str) -> str:
    """The origin as a browser sends it, which is the only spelling that would ever match."""
    if given == "*":
        return given
    origin = given.lower().removesuffix("/")
    try:
        parts = urlsplit(origin)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_host = False
    is_plain = origin.isascii() and not any(mark in origin for mark in "*@, ")
    if not (has_host and is_plain and origin == f"{parts.scheme}://{parts.netloc}"):
        raise SetupError(
            f"--allow-origin takes * or one origin such as https://chat.example.com, not {given!a}."
        )
    return origin.removesuffix(_DEFAULT_PORTS.get(parts.scheme, ""))
