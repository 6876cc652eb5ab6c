"""Converts an ONNX file, checks the result against it, and keeps the verdict between runs."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from genloop.convert import probes
from genloop.convert.checkpoint import Checkpoint, as_checkpoint
from genloop.convert.decoder import read_decoder
from genloop.convert.graph import Graph, MismatchError, data_files
from genloop.device.environment import runtime_version
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import (
    TOKENIZER_FILE,
    GenerationManifest,
    Precision,
    Target,
    read_manifest,
)
from genloop.protocol.settings import Settings
from genloop.repository import cache, exports, source
from genloop.repository.cache import Progress
from genloop.repository.layout import VERSION
from genloop.repository.scratch import scratch_folder


class Conversion:
    """Each method raises a SetupError that says why, if the file cannot be converted."""

    def __init__(self, path: Path, tokenizer: Path, progress: Progress) -> None:
        self._path = path.absolute()
        self._tokenizer = tokenizer
        self._progress = progress
        # Times are taken before anything is read, so a change meanwhile is noticed next time.
        self._stamps = [_stamp(self._path)]
        try:
            self._model = ir.load(self._path, format="protobuf")
        except (DecodeError, ir.serde.SerdeError) as error:
            raise SetupError(f"It cannot be read ({error}).") from error
        others = [*data_files(self._model), *source.tokenizer_files(tokenizer)]
        others += self._path.parent.glob("config.json")
        self._stamps += map(_stamp, others)

    def cached_export(self, target: Target, gpu: int) -> Path:
        """A repository of genloop's own graph, whose logits agreed with the file's."""
        unquantized = replace(target, quantization=None)
        place = self._place(unquantized)
        verdict = place.with_suffix(".refused")
        if verdict.exists():
            raise MismatchError(verdict.read_text("utf-8"))
        try:
            cache.keep(place, lambda out: self._convert(out, unquantized, gpu), self._progress)
        except MismatchError as error:
            # Other errors, such as a lack of memory, may not come again.
            with scratch_folder(place.parent) as scratch:
                (scratch / verdict.name).write_text(str(error), "utf-8")
                (scratch / verdict.name).rename(verdict)
            raise
        if target.quantization:
            # Quantizing changes the logits, so it is the graph before it that was compared.
            place = self._place(target)
            cache.keep(place, lambda out: self._export(out, target), self._progress)
        return place

    def with_precision(self, target: Target) -> Target:
        """The target in the precision that was asked for, or else in one that loses nothing."""
        if target.precision or target.device == "cpu":
            return replace(target, precision=target.precision or "fp32")
        _, precision = self._recovered
        if precision == "fp32" and not target.standard:
            raise MismatchError(
                "It is fp32, and on a GPU genloop's own graph is fp16 or bf16. Give --dtype fp16 "
                "or --dtype bf16 to convert it with that loss of precision."
            )
        return replace(target, precision=precision)

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[Path]:
        """A temporary checkpoint that holds the file's weights."""
        checkpoint, _ = self._recovered
        with scratch_folder(cache.exports_folder(), cache.room_remedy()) as folder:
            checkpoint.write(folder, self._tokenizer)
            yield folder

    @functools.cached_property
    def _recovered(self) -> tuple[Checkpoint, Precision]:
        from genloop.export.tokenizer import model_hints  # A warm start needs no transformers.

        context = model_hints(self._path.parent, self._tokenizer)["context"]
        try:
            graph = Graph(self._model)
            return as_checkpoint(graph, read_decoder(graph), context), graph.precision
        except MismatchError:
            raise
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            # A node lacks an input or an attribute, say, or the external data is cut short.
            raise SetupError(f"Its graph cannot be read ({error}).") from error

    def _convert(self, folder: Path, target: Target, gpu: int) -> None:
        checkpoint, file_precision = self._recovered
        target = self.with_precision(target)
        self._progress(f"Converting it, as a model of the {checkpoint.family} family")
        self._export(folder, target)

        self._progress("Comparing the logits of both on probe prompts")
        settings = Settings()
        texts = probes.probe_texts(checkpoint.vocabulary, checkpoint.context, checkpoint.windows)
        on_file = probes.Probe(
            side="file",
            path=str(self._path),
            gpu=gpu if target.device == "cuda" else None,
            head_size=checkpoint.head_size,
            empty_pasts=checkpoint.empty_pasts,
            texts=texts,
        )
        step = folder / settings.step_name / VERSION
        with scratch_folder(cache.exports_folder(), cache.room_remedy()) as scratch:
            self._check_tokenizer(folder / settings.name / VERSION, scratch)
            theirs = probes.run_probe(on_file, scratch)
            ours = probes.run_probe(replace(on_file, side="export", path=str(step)), scratch)
        precisions = (file_precision, target.precision or file_precision)
        coarser = max(precisions, key=lambda precision: probes.TOLERANCES[precision])
        difference = probes.check_agreement(theirs, ours, coarser)
        self._progress(f"They differ by at most {difference:.4%} of their spread")

    def _export(self, folder: Path, target: Target) -> None:
        with self.checkpoint() as checkpoint:
            exports.write_models(checkpoint, folder, Settings(), self.with_precision(target))

    def _check_tokenizer(self, generation: Path, scratch: Path) -> None:
        """transformers may choose a tokenizer by the model's family, which the file did not say."""
        from genloop.export.tokenizer import save_tokenizer

        expected = save_tokenizer(self._tokenizer, scratch)
        theirs, ours = (
            json.loads((folder / TOKENIZER_FILE).read_bytes()) for folder in (scratch, generation)
        )
        if theirs != ours or expected != read_manifest(generation, GenerationManifest):
            raise MismatchError("transformers reads its tokenizer differently for this family.")

    def _place(self, target: Target) -> Path:
        code = cache.source_digests(sorted(Path(__file__).parent.glob("*.py")))
        return cache.place_for((self._stamps, code, runtime_version()), target)


def _stamp(path: Path) -> tuple[str, int, int, int]:
    """The kernel moves a file's ctime at every write, and no copying tool can set it back."""
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
