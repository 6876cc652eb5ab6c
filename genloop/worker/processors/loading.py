"""Loads the logits processors that a model's config names. A request can never name one."""

import importlib.util
import inspect
import itertools
import logging
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from genloop.device.base import Array
from genloop.protocol.errors import SetupError
from genloop.protocol.processors import split_reference
from genloop.worker.processors.rows import Rows

log = logging.getLogger(__name__)

LogitsProcessor = Callable[[Array, Rows], Array]

_module_numbers = itertools.count()


class NamedProcessor(NamedTuple):
    name: str
    function: LogitsProcessor


def load_processors(folder: Path, given: Iterable[str | LogitsProcessor]) -> list[NamedProcessor]:
    """Each is a function, or a `FILE.py:NAME` whose file is found from `folder`.

    Call this on the worker's thread, so that arrays which a file makes are on the worker's GPU.
    """
    modules: dict[Path, ModuleType] = {}
    processors = []
    for each in given:
        if not isinstance(each, str):
            processors.append(_checked(getattr(each, "__name__", type(each).__name__), each))
            continue
        file, name = split_reference(each)
        if file not in modules:
            modules[file] = _import_file(folder / file)
        if not hasattr(modules[file], name):
            raise SetupError(f"{folder / file} does not define the logits processor {name}.")
        processors.append(_checked(name, getattr(modules[file], name)))
    return processors


def _checked(name: str, function: LogitsProcessor) -> NamedProcessor:
    expected = f"The logits processor {name} must be callable as {name}(logits, rows)"
    if inspect.isclass(function):
        raise SetupError(f"{expected}, and it is a class. Name an instance of it.")
    if inspect.iscoroutinefunction(function):
        raise SetupError(f"{expected}, without `async`.")
    try:
        inspect.signature(function).bind("logits", "rows")
    except TypeError as error:
        raise SetupError(f"{expected}: {error}.") from None
    except ValueError:
        pass  # A compiled function may not show its signature.
    return NamedProcessor(name, function)


def _import_file(path: Path) -> ModuleType:
    # The module has a name of its own, so that a file such as random.py hides nothing.
    name = f"genloop_logits_processors_{next(_module_numbers)}"
    spec = importlib.util.spec_from_loader(name, loader=None, origin=str(path))
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(path)
    try:
        # Python's own loader would write a __pycache__, which Triton takes for a changed model.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        log.exception("%s could not be loaded", path)
        raise SetupError(f"{path} could not be loaded: {type(error).__name__}: {error}") from None
    return module
