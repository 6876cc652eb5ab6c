"""Joins a kernel's files into the one text that NVRTC compiles."""

import functools
from importlib import resources

_SHARED_FILES = ("instructions", "arithmetic")


@functools.cache
def kernel_source(files: tuple[str, ...], **macros: object) -> str:
    """Sizes are macros, so that the compiler can unroll the loops and keep arrays in registers."""
    folder = resources.files(__package__)
    lines = [f"#define {name} {value}\n" for name, value in macros.items()]
    texts = [folder.joinpath(f"{file}.cu").read_text("utf-8") for file in _SHARED_FILES + files]
    return "".join(lines + texts)
