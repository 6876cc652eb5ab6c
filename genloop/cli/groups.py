"""Lets a command take a dataclass in place of many parameters.

Each of its fields becomes a flag: from its `Setting` if it has one, and otherwise from its typer
`Option`. A field that is itself a dataclass adds its own fields. The command is then called with
the dataclass filled in, so mypy checks each use of it.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, get_args, get_origin

from typer import Option
from typer.models import OptionInfo

from genloop.protocol.declaration import Setting, flag_of, setting_of, spell


class Only:
    """In `Annotated[Settings, Only("name")]`, leaves the other fields at their defaults."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def keeps(self, name: str) -> bool:
        return name in self.names


class Without(Only):
    """In `Annotated[Settings, Without("name")]`, leaves these fields at their defaults.

    They may also be fields of a group within the group.
    """

    def keeps(self, name: str) -> bool:
        return name not in self.names


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it, with a parameter for each flag of its groups."""
    declared = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(**{each.name: _value(each.name, each.annotation, given) for each in declared})

    parameters: list[inspect.Parameter] = []
    for each in declared:
        if _is_group(each.annotation):
            parameters += _flags(each.annotation)
        else:
            parameters.append(each.replace(kind=each.KEYWORD_ONLY))
    # typer reads both of these.
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _split(annotation: Any) -> tuple[Any, ...]:
    """A type, followed by whatever it is annotated with."""
    return get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)


def _is_group(annotation: Any) -> bool:
    return dataclasses.is_dataclass(_split(annotation)[0])


def _inner_type(annotation: Any, field: dataclasses.Field[Any]) -> Any:
    """The type of a group's field. An inner group leaves out what the outer one does."""
    left_out = [mark for mark in _split(annotation)[1:] if isinstance(mark, Without)]
    return Annotated[field.type, *left_out] if left_out and _is_group(field.type) else field.type


def _offered_fields(annotation: Any) -> Iterator[dataclasses.Field[Any]]:
    """The fields of a group that the command line can set."""
    group, *selections = _split(annotation)
    for field in dataclasses.fields(group):
        setting = setting_of(field)
        has_option = any(isinstance(mark, OptionInfo) for mark in _split(field.type))
        has_flag = has_option or (setting and setting.has_flag) or _is_group(field.type)
        if has_flag and all(selection.keeps(field.name) for selection in selections):
            yield field


def _flags(annotation: Any) -> Iterator[inspect.Parameter]:
    for field in _offered_fields(annotation):
        setting = setting_of(field)
        if setting:
            yield _flag_of_setting(field.name, setting, field.default)
        elif _is_group(field.type):
            yield from _flags(_inner_type(annotation, field))
        else:
            yield _parameter(field.name, field.type, field.default)


def _flag_of_setting(name: str, setting: Setting, default: object) -> inspect.Parameter:
    flag, kind = flag_of(name), setting.kind
    if setting.repeated_flag:
        repeated = Option(setting.repeated_flag, metavar=kind.metavar, help=setting.help)
        return _parameter(name, Annotated[list[str] | None, repeated], None)
    if kind.type is bool:
        spelling = flag if default is False else f"{flag}/--no-{flag.removeprefix('--')}"
        option = Option(spelling, help=setting.help)
        return _parameter(name, Annotated[bool | None, option], default)
    # typer hands over the text, so that a flag is parsed just as its config parameter is.
    text_type: Any = enum.StrEnum(name, kind.choices) if kind.choices else str
    option = Option(flag, metavar=kind.metavar, help=setting.help)
    default_text = None if default is None else spell(default)
    return _parameter(name, Annotated[text_type | None, option], default_text)


def _parameter(name: str, annotation: Any, default: object) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, annotation=annotation, default=default)


def _value(name: str, annotation: Any, given: Mapping[str, Any]) -> Any:
    """What a parameter or a field gets, from the values that typer has collected."""
    if not _is_group(annotation):
        return given[name]
    values = {}
    for field in _offered_fields(annotation):
        value = _value(field.name, _inner_type(annotation, field), given)
        setting = setting_of(field)
        if setting and setting.repeated_flag:
            value = setting.parse_items(setting.repeated_flag, value or ())
        elif setting and value is not None:
            value = setting.kind.parse(flag_of(field.name), str(value))
        values[field.name] = value
    group = _split(annotation)[0]
    return group(**values)
