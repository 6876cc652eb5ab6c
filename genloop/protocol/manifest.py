"""`genloop.json`, in which an export describes each of its two models and states its format."""

import math
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from genloop.protocol.errors import SetupError

FORMAT_VERSION = 2
"""The format that exports are written in. Every format from 1 up to this one must stay readable,
so a new field needs a default that means what the older formats meant."""
MANIFEST_FILE = "genloop.json"
GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx.data"
TOKENIZER_FILE = "tokenizer/tokenizer.json"
GENERATION_CONFIG_FILE = "tokenizer/generation_config.json"
MEL_FILTERS_FILE = "tokenizer/mel_filters.npy"
FRAMES_PER_TOKEN = 2
"""Whisper's encoder has a token, and its decoder a timestamp, for every this many frames."""
ENCODER_FILE = "encoder/model.onnx"
"""Where an export keeps an encoder, relative to the folder of its decoder."""

DeviceKind = Literal["cpu", "cuda"]
Precision = Literal["fp32", "fp16", "bf16"]
Quantization = Literal["int8", "int4", "fp8"]
Backend = Literal["python", "onnxruntime", "tensorrt"]
RecordedTensors = dict[str, tuple[str, tuple[int, ...]]]
"""Each tensor's Triton type and dimensions, batch included, with -1 where a size varies."""

_WIDTHS = {"fp32": 4, "fp16": 2, "bf16": 2}


class Target(msgspec.Struct, frozen=True):
    """What to export for. If no precision is given, it is chosen from the checkpoint's."""

    device: DeviceKind
    precision: Precision | None = None
    backend: Backend = "python"
    quantization: Quantization | None = None
    has_encoder: bool = False
    """An encoder-decoder model becomes two graphs, which the Python backend hosts."""

    def __post_init__(self) -> None:
        if self.has_encoder and self.quantization:
            raise SetupError("--quantize is not for an encoder-decoder model.")
        if self.has_encoder and self.backend != "python":
            raise SetupError(
                "An encoder-decoder model is exported only for --backend python. For another, "
                "deploy its two halves yourself, and run `genloop attach` with --encoder."
            )
        if self.quantization and self.standard:
            raise SetupError(
                "--quantize needs genloop's own graph: --backend python, and ONNX Runtime 1.32."
            )
        if self.quantization == "fp8" and self.device == "cpu":
            raise SetupError("--quantize fp8 needs --device cuda. On the CPU, use int8.")
        if self.backend == "tensorrt" and self.device == "cpu":
            raise SetupError("TensorRT has no CPU path. Use --device cuda.")
        on_gpu = ("fp16", "fp32") if self.standard else ("fp16", "bf16")
        precisions = ("fp32",) if self.device == "cpu" else on_gpu
        if self.precision not in (None, *precisions):
            graph = "the standard graph" if self.standard else "genloop's own graph"
            raise SetupError(
                f"For {graph} on {self.device}, --dtype can be {' or '.join(precisions)}, "
                f"not {self.precision}."
            )

    @property
    def standard(self) -> bool:
        """Whether the graph passes its cache in and out, as other exporters' graphs do.

        Without an encoder, it also has only standard operators.
        """
        return self.backend != "python" or self.has_encoder


class Callee(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of a step model that keeps no cache of its own."""

    inputs: RecordedTensors
    outputs: RecordedTensors
    context: int | None = None
    head_size: int | None = None
    max_batch: int | None = None
    audio_features: tuple[int, int] | None = None
    """For Whisper's encoder, the mel bins and frames of its input. optimum leaves them open."""
    encoder: "Callee | None" = None
    """For the decoder of an encoder-decoder model, its other half."""


class Speech(msgspec.Struct, frozen=True, kw_only=True):
    """How a Whisper model takes its audio, and the tokens that say what to do with it."""

    hop: int
    """The samples from one frame of features to the next."""
    window_frames: int
    languages: dict[str, int]
    """Each language's token, by its code. A model for English alone has none, and no tasks."""
    tasks: dict[str, int]
    previous_text_id: int | None
    no_timestamps_id: int
    """Every id above this one is a timestamp."""
    max_initial_timestamp: int


class Seq2Seq(msgspec.Struct, frozen=True, kw_only=True):
    """What the generation config of an encoder-decoder checkpoint says."""

    decoder_start_id: int
    forced_first_id: int | None = None
    forced_last_id: int | None = None
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    bad_sequences: tuple[tuple[int, ...], ...] = ()
    defaults: dict[str, Any] = {}
    """Options by name, for the requests that leave them out."""
    speech: Speech | None = None

    def check_streams(self, max_streams: int) -> None:
        """With too few, every request that leaves out `num_beams` would be refused."""
        beams = self.defaults.get("num_beams", 1)
        if isinstance(beams, int) and beams > max_streams:
            raise SetupError(
                f"This model searches with {beams} beams, and each takes a stream. max_streams "
                f"cannot be {max_streams}."
            )


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The field that every manifest has."""

    format_version: int = FORMAT_VERSION


class GenerationManifest(Manifest, frozen=True, kw_only=True):
    """The manifest of a generation model."""

    start_id: int | None
    end_ids: tuple[int, ...]
    callee: Callee | None = None
    """This is None if the step model is genloop's own, since that describes itself."""
    seq2seq: Seq2Seq | None = None


class CacheTensor(msgspec.Struct, frozen=True):
    """The keys or the values of one layer: a graph input that is updated in place."""

    name: str
    kv_heads: int
    head_size: int

    @property
    def output(self) -> str:
        return f"{self.name}.out"


class StateTensor(msgspec.Struct, frozen=True):
    """Recurrent state: a graph input with a row for each span, which is updated in place."""

    name: str
    shape: tuple[int, ...]
    """That of one row."""
    precision: Precision

    @property
    def output(self) -> str:
        return f"{self.name}.out"


class StepManifest(Manifest, frozen=True, kw_only=True):
    """The manifest of an exported graph."""

    device: DeviceKind
    precision: Precision
    backend: Backend = "python"
    quantization: Quantization | None = None
    parameters: int
    layers: int
    kv_heads: int = 0
    head_size: int = 0
    cache_tensors: tuple[CacheTensor, ...] | None = None
    """Layers may differ, share a cache or have none. If this is None, as in format 1, every layer
    has keys and values of `kv_heads` and `head_size`."""
    state_tensors: tuple[StateTensor, ...] = ()
    vocabulary: int
    context: int
    end_ids: tuple[int, ...] = ()
    """The ids that end a grammar's text. Format 1 has none, as its step models do not sample."""
    adapters: tuple[str, ...] = ()
    """The names of the LoRA adapters in the graph, in the order of their numbers."""

    @property
    def cache_bytes_per_token(self) -> int:
        width = _WIDTHS[self.precision]
        return sum(cache.kv_heads * cache.head_size for cache in self.caches) * width

    @property
    def state_bytes_per_stream(self) -> int:
        return sum(math.prod(each.shape) * _WIDTHS[each.precision] for each in self.state_tensors)

    @property
    def caches(self) -> tuple[CacheTensor, ...]:
        if self.cache_tensors is not None:
            return self.cache_tensors
        names = [name for layer in range(self.layers) for name, _ in layer_caches(layer)]
        return tuple(CacheTensor(name, self.kv_heads, self.head_size) for name in names)


M = TypeVar("M", bound=Manifest)


def layer_caches(layer: int) -> list[tuple[str, str]]:
    return [(f"{part}_cache.{layer}", f"{part}_cache.{layer}.out") for part in ("key", "value")]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def read_manifest(folder: Path, kind: type[M]) -> M:
    path = folder / MANIFEST_FILE
    try:
        # utf-8-sig, because an editor may have added a byte-order mark.
        fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        # The version is checked first, because a later format may have other fields.
        version = fields.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise SetupError(
                f"{path} has format version {version}, and this genloop reads versions up to "
                f"{FORMAT_VERSION}. Upgrade genloop, or export the model again."
            )
        return msgspec.convert(fields, kind)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise SetupError(f"{path} cannot be read ({error}). Export the model again.") from error


def require_file(folder: Path, name: str) -> Path:
    path = folder / name
    if not path.is_file():
        raise SetupError(f"{path} is missing. `genloop export` writes a complete repository.")
    return path
