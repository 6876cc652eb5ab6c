"""The files that every model of a repository has."""

from pathlib import Path

from genloop.protocol.model_config import CONFIG_FILE

VERSION = "1"


def write_source(version: Path, source: str) -> None:
    version.mkdir(parents=True, exist_ok=True)
    (version / "model.py").write_text(source)


def write_replica(folder: Path, first_name: str, name: str, config: str) -> None:
    """Write a replica's config. Its version folder is a link to that of the first replica."""
    version = folder / name / VERSION
    if not version.exists():
        version.parent.mkdir()
        version.symlink_to(Path("..", first_name, VERSION))
    (version.parent / CONFIG_FILE).write_text(config)
