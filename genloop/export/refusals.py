"""Errors for a config that asks for something that genloop does not compute."""

from typing import Any, NoReturn

from genloop.protocol.errors import SetupError


def refuse(field: str, value: object, supported: str) -> NoReturn:
    raise SetupError(f"The checkpoint's {field} is {value!r}; genloop supports {supported}.")


def require(config: Any, **expected: object) -> None:
    """Each of these fields must have this value, if the config has the field at all."""
    for field, value in expected.items():
        if getattr(config, field, value) != value:
            refuse(field, getattr(config, field), repr(value))
