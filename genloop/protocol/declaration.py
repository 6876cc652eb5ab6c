"""How a setting is declared, and how its value is read from text and written back.

A setting is a dataclass field that is annotated with a `Setting`:

    max_queue: Annotated[int, Setting(COUNT, "The most requests that wait.")] = 1024

That gives it the flag `--max-queue` and the config parameter `max_queue`, which share one parser.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Self, get_args

import msgspec
from msgspec import Meta

from genloop.protocol.errors import SetupError

AUTO = "auto"
_A_YEAR = 365 * 24 * 3600
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True)
class Kind:
    """The values that a setting can take, and how they are spelled."""

    type: Any
    """msgspec converts the value to this type, and checks its bounds."""
    expected: str
    """It completes the error "NAME must be ..."."""
    metavar: str | None = None
    read: Callable[[str], object] = str
    """It comes before msgspec, which knows only JSON's spellings, and so not `.5` or `8GiB`."""
    choices: tuple[str, ...] = ()
    takes_auto: bool = False

    def or_auto(self) -> Self:
        """The same kind, with "auto" as the spelling of None."""
        return dataclasses.replace(self, takes_auto=True)

    def parse(self, name: str, text: str) -> Any:
        """An error calls the setting `name`, which is its flag or its parameter."""
        if self.takes_auto and text == AUTO:
            return None
        try:
            return msgspec.convert(self.read(text), self.type, strict=False)
        except (ValueError, OverflowError, msgspec.ValidationError):
            raise SetupError(f"{name} must be {self.expected}, not {text!r}") from None


def whole_number(least: int, most: int | None = None) -> Kind:
    expected = f"a whole number above {least - 1}" + (f" and at most {most}" if most else "")
    return Kind(Annotated[int, Meta(ge=least, le=most)], expected, "N", int)


def seconds(bounds: Meta, in_words: str) -> Kind:
    return Kind(Annotated[float, bounds], f"a number of seconds {in_words}", "SECONDS", float)


def text(metavar: str) -> Kind:
    return Kind(str, "text", metavar)


def one_of(literal: Any) -> Kind:
    choices = get_args(literal)
    return Kind(literal, " or ".join(choices), choices=choices)


def _bytes_in(size: str) -> int:
    """The bytes in a size such as 4096, 500MB or 1.5GiB."""
    found = _SIZE.fullmatch(size.strip())
    if not found:
        raise ValueError(size)
    number, prefix, binary = found.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)


COUNT = whole_number(1)
TIMEOUT = seconds(Meta(gt=0, le=_A_YEAR), "above 0 and up to a year")
SIZE = Kind(Annotated[int, Meta(gt=0)], "a size such as 512MiB or 8GB", "SIZE", _bytes_in)
SWITCH = Kind(bool, "true or false", read=str.strip)


@dataclass(frozen=True)
class Setting:
    """Marks a dataclass field as a setting."""

    kind: Kind
    help: str
    _: KW_ONLY
    has_flag: bool = True
    has_parameter: bool = True
    repeated_flag: str | None = None
    """For a tuple, the flag that gives one item. The parameter has the items between commas."""

    def parse_items(self, name: str, texts: Iterable[str]) -> tuple[Any, ...]:
        return tuple(self.kind.parse(name, text) for text in texts)

    def parse_parameter(self, name: str, text: str) -> Any:
        if self.repeated_flag:
            return self.parse_items(name, filter(None, map(str.strip, text.split(","))))
        return self.kind.parse(name, text)


def setting_of(field: dataclasses.Field[Any]) -> Setting | None:
    marks = (mark for mark in get_args(field.type) if isinstance(mark, Setting))
    return next(marks, None)


def settings_of(group: Any) -> dict[str, Setting]:
    """The settings that a dataclass declares, by field name."""
    found = {field.name: setting_of(field) for field in dataclasses.fields(group)}
    return {name: setting for name, setting in found.items() if setting}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def spell(value: object) -> str:
    """The text from which a setting's kind parses this value."""
    match value:
        case None:
            return AUTO
        case bool():
            return str(value).lower()
        case float():
            return str(value).removesuffix(".0")
        case tuple():
            return ",".join(map(spell, value))
    return str(value)


def parameter_names(group: Any) -> list[str]:
    return [name for name, setting in settings_of(group).items() if setting.has_parameter]


def read_parameters(group: Any, parameters: Mapping[str, str]) -> dict[str, Any]:
    """The values of those of a dataclass's settings that are among a config's parameters."""
    settings = settings_of(group)
    return {
        name: settings[name].parse_parameter(name, parameters[name])
        for name in parameter_names(group)
        if name in parameters
    }


def write_parameters(group: Any) -> dict[str, str]:
    """A dataclass's settings as config parameters.

    An empty tuple is left out, and so is None where "auto" cannot say it.
    """
    settings = settings_of(group)
    values = {name: getattr(group, name) for name in parameter_names(group)}
    return {
        name: spell(value)
        for name, value in values.items()
        if value not in (None, ()) or settings[name].kind.takes_auto
    }
