"""The files that settings name, which are copied so that they travel with the models."""

from pathlib import Path

from genloop.protocol.settings import Settings
from genloop.repository.adapters import read_adapters
from genloop.repository.chat_template import read_template, replace_template
from genloop.repository.processors import add_processors, check_processors


def check_user_files(settings: Settings) -> None:
    """Find a file that is missing or wrong before any weights are fetched."""
    check_processors(settings.logits_processors)
    read_adapters(settings)
    if settings.chat_template is not None:
        read_template(settings.chat_template)


def add_user_files(folder: Path, settings: Settings) -> None:
    """Add them to the models that have been written in this repository."""
    add_processors(folder, settings)
    if settings.chat_template is not None:
        replace_template(folder / settings.name / "1", settings.chat_template)
