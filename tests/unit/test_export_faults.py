"""Exports that are killed, that race, or that meet a full disk or a damaged cache."""

import contextlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil
import pytest

import genloop
from genloop import SetupError
from genloop.protocol.manifest import Target
from genloop.repository import cache
from tests.released.repositories import genloop as run
from tests.support.serving import eventually

# The command, which stops when it has written its models and has yet to move them into place.
PAUSING = """
import sys; sys.modules["torch"] = None
from genloop.cli import main
from genloop.repository import exports
flush = exports.flush
exports.flush = lambda folder: (print("written", flush=True), input(), flush(folder))
main()
"""


@contextlib.contextmanager
def paused_export(*arguments):
    command = [sys.executable, "-c", PAUSING, "export", *arguments, "--device=cpu"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"written\n"
            yield process
        finally:
            process.kill()


def export(*arguments):
    run("export", *arguments, "--device=cpu")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_a_killed_export_leaves_the_repository_as_it_was(tiny, tmp_path):
    export(tiny(), tmp_path)
    before = contents(tmp_path)
    with paused_export(tiny("gpt2"), tmp_path, "--overwrite") as process:
        assert list(tmp_path.glob(".genloop-export-*/**/model.onnx"))
        process.kill()
    eventually(lambda: names(tmp_path) == ["genloop", "genloop_step"])
    assert contents(tmp_path) == before


def test_what_a_power_cut_leaves_goes_at_the_next_export(tiny, tmp_path):
    with paused_export(tiny(), tmp_path) as process:
        for cleaner in psutil.Process(process.pid).children():
            cleaner.kill()
    # As the first release left it, with no lock file.
    (tmp_path / ".genloop-export-old/genloop/1").mkdir(parents=True)
    assert len(names(tmp_path)) == 3
    export(tiny(), tmp_path)
    assert names(tmp_path) == ["genloop", "genloop_step"]


def test_of_two_exports_to_one_name_one_wins_and_the_other_is_told(tiny, tmp_path):
    models = tmp_path / "models"
    with paused_export(tiny(), models) as first:
        for flags in ([], ["--overwrite"], ["--name=genloop_step"]):
            with pytest.raises(SetupError, match=r"Another genloop is writing \S*models/genloop"):
                export(tiny("gpt2"), models, *flags)
        export(tiny("gpt2"), models, "--name=other", "--backend=onnxruntime")
        with pytest.raises(SetupError, match="Another genloop is writing"):
            run("attach", models, "other_step", f"--tokenizer={tiny('gpt2')}")
        first.communicate(b"\n")
        assert first.returncode == 0
    assert names(models) == ["genloop", "genloop_step", "other", "other_step"]
    export(tiny(), tmp_path / "alone")
    assert contents(tmp_path / "alone").items() <= contents(models).items()


def test_an_export_that_ends_during_anothers_download_is_kept(tiny, tmp_path, monkeypatch):
    fetch = cache.source.fetch

    def slow_fetch(model, **options):
        monkeypatch.undo()
        export(tiny(), tmp_path)
        return fetch(model, **options)

    monkeypatch.setattr(cache.source, "fetch", slow_fetch)
    with pytest.raises(SetupError, match=r"exists\. Pass --overwrite"):
        export(tiny("gpt2"), tmp_path)


# Exports onto a small disk of its own, with ever more room, and prints how each try ends.
FILLING = """
import os, pathlib, shutil, sys; sys.modules["torch"] = None
from genloop import SetupError
from genloop.cli import app
from genloop.protocol.manifest import Target
from genloop.repository.cache import cached_export
from genloop.repository.fit import Destination
Destination.check_disks = lambda *_: None  # As if the disk filled up after this check.
checkpoint, disk = sys.argv[1], pathlib.Path(sys.argv[2])
os.environ["GENLOOP_CACHE"] = str(disk / "cache")
def export():
    app(["export", checkpoint, str(disk / "models"), "--device=cpu"], standalone_mode=False)
for write in (export, lambda: cached_export(checkpoint, Target("cpu"))):
    for room in map(int, sys.argv[3:]):
        (disk / "filler").write_bytes(b"")
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
        try:
            write()
            print("written")
        except SetupError as error:
            files = [path for path in disk.glob("*/**/*") if path.is_file()]
            print(error, "Left:", [path for path in files if path.stat().st_size])
    for folder in disk.glob("*/"):
        shutil.rmtree(folder)
"""


def test_a_full_disk_is_named_whichever_file_meets_it(tiny, tmp_path):
    def on_a_small_disk(*command):
        mounting = 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"'
        private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounting, tmp_path]
        return subprocess.run([*private, *command], capture_output=True, text=True)

    if not shutil.which("unshare") or on_a_small_disk("true").returncode:
        pytest.skip("this user cannot mount a private tmpfs")
    too_little = [*range(0, 40_000, 4096), 100_000, 500_000]
    rooms = map(str, [*too_little, 3_000_000])
    result = on_a_small_disk(sys.executable, "-c", FILLING, tiny(), tmp_path, *rooms)
    assert result.returncode == 0, result.stderr

    def outcomes(folder, remedy):
        cause = f"The disk that holds {tmp_path / folder} is full, or its quota is used up."
        return [f"{cause} Make room there, or {remedy} Left: []"] * len(too_little) + ["written"]

    for_the_cache = (
        f"set GENLOOP_CACHE to a folder on another disk. {tmp_path / 'cache'} can be deleted "
        "whenever no server is running."
    )
    expected = outcomes("models", "write to another disk.") + outcomes(
        "cache/exports", for_the_cache
    )
    assert result.stdout.splitlines() == expected


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 9), Path.unlink])
def test_a_damaged_file_in_the_cache_is_named_and_made_again(tiny, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path))
    folder = cache.cached_export(str(tiny()), Target("cpu"))
    whole = contents(folder)
    assert Path("genloop_step/1/model.onnx.data") in whole
    for name in whole:
        damage(folder / name)
        said = []
        assert cache.cached_export(str(tiny()), Target("cpu"), said.append) == folder
        assert f"{folder / name} is missing or damaged, so the cached export is made again" in said
        assert contents(folder).keys() == whole.keys()
        assert (folder / name).stat().st_size == len(whole[name])


def test_the_cache_notices_a_change_in_the_exporter_and_no_other(tiny, tmp_path):
    package = shutil.copytree(Path(genloop.__file__).parent, tmp_path / "genloop")
    program = """
import pathlib, sys; sys.modules["torch"] = None
from genloop.protocol.manifest import Target
from genloop.repository.cache import cached_export
for edited in sys.argv[2:]:
    with open(edited, "a") as file:
        file.write("# Edited.")
    print(cached_export(sys.argv[1], Target("cpu")))
"""
    edited = ["protocol/errors.py", "cli/__init__.py", "export/__init__.py", "protocol/manifest.py"]
    command = [sys.executable, "-c", program, tiny(), *(package / name for name in edited)]
    first, unrelated, *others = subprocess.check_output(command, cwd=tmp_path).splitlines()
    assert unrelated == first
    assert len({first, *others}) == 3


def test_the_cache_notices_another_version_of_transformers(tiny, monkeypatch):
    first, version = cache.cached_export(str(tiny()), Target("cpu")), metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: "99" if n == "transformers" else version(n))
    assert cache.cached_export(str(tiny()), Target("cpu")) != first


@pytest.mark.parametrize("name", ["additional_chat_templates/a.jinja", "shards/1.safetensors"])
def test_the_cache_notices_a_change_in_a_checkpoints_subfolder(tiny, tmp_path, name):
    checkpoint = shutil.copytree(tiny(), tmp_path / "checkpoint")
    first = cache.cached_export(str(checkpoint), Target("cpu"))
    (checkpoint / name).parent.mkdir()
    (checkpoint / name).write_text("new")
    assert cache.cached_export(str(checkpoint), Target("cpu")) != first
