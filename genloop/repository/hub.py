"""Downloads a checkpoint's weights from the Hugging Face Hub."""

import glob
from pathlib import Path

import huggingface_hub

from genloop.export.size import TensorHeader
from genloop.export.weight_kinds import explain_files
from genloop.export.weights import entry_files, weight_files
from genloop.protocol.adapters import WEIGHTS_FILE
from genloop.protocol.errors import SetupError
from genloop.repository.fit import Download


class Snapshot:
    """One commit of a repository, whose config is already in `folder`."""

    def __init__(self, repository: str, folder: Path) -> None:
        self._repository = repository
        self._folder = folder
        # A snapshot's folder is named for its commit, so every file comes from the same one.
        self._commit = folder.name

    def has_weights(self, named_file: str | None) -> bool:
        if not any((self._folder / name).exists() for name in entry_files(named_file)):
            return False
        return not self._missing(named_file)

    def offers_a_model(self) -> bool:
        """For an adapter's repository. Some trainers save a config.json there, without weights."""
        if not (self._folder / "config.json").exists() or (self._folder / WEIGHTS_FILE).exists():
            return False
        names = huggingface_hub.list_repo_files(self._repository, revision=self._commit)
        return any(name in names for name in entry_files(None))

    def headers(self) -> tuple[dict[str, TensorHeader], Download] | None:
        """Every tensor's header, and what is still to be downloaded, if the hub will say."""
        try:
            files = huggingface_hub.get_safetensors_metadata(
                self._repository, revision=self._commit
            ).files_metadata
        except Exception:  # A mirror may not serve ranges. Any real fault shows in the download.
            return None
        headers, missing = {}, 0
        for file, content in files.items():
            for name, tensor in content.tensors.items():
                start, end = tensor.data_offsets
                headers[name] = TensorHeader(tensor.dtype, tuple(tensor.shape), end - start)
                missing += 0 if (self._folder / file).exists() else end - start
        return headers, Download(Path(huggingface_hub.constants.HF_HUB_CACHE), missing)

    def download_weights(self, named_file: str | None) -> None:
        """Fetch only the files that will be read: many repositories hold their weights twice."""
        entries = entry_files(named_file)
        self._download(entries)
        if not any((self._folder / name).exists() for name in entries):
            self.refuse(" or ".join(entries))
        missing = self._missing(named_file)
        if missing:
            self._download(missing)

    def refuse(self, lacking: str) -> None:
        """Say what the repository has in place of the file that it lacks."""
        names = huggingface_hub.list_repo_files(self._repository, revision=self._commit)
        raise SetupError(f"{self._repository} has no {lacking}. {explain_files(names)}")

    def _missing(self, named_file: str | None) -> list[str]:
        names = weight_files(self._folder, named_file)
        return [name for name in names if not (self._folder / name).exists()]

    def _download(self, names: list[str]) -> None:
        patterns = [glob.escape(name) for name in names]
        huggingface_hub.snapshot_download(
            self._repository, revision=self._commit, allow_patterns=patterns
        )
