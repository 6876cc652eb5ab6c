"""The flags that several commands share, other than those in genloop.protocol.settings."""

import enum
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

from genloop.dialects.options import parse_options
from genloop.launcher.served import Served
from genloop.protocol.convention import Overrides
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import DeviceKind, Precision, Quantization
from genloop.protocol.settings import Settings
from genloop.repository import source


class DeviceChoice(enum.StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"

    @property
    def kind(self) -> DeviceKind | None:
        return None if self is DeviceChoice.auto else cast(DeviceKind, self.value)


class DtypeChoice(enum.StrEnum):
    auto = "auto"
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"

    @property
    def precision(self) -> Precision | None:
        return None if self is DtypeChoice.auto else cast(Precision, self.value)


class QuantizeChoice(enum.StrEnum):
    none = "none"
    int8 = "int8"
    int4 = "int4"
    fp8 = "fp8"

    @property
    def quantization(self) -> Quantization | None:
        return None if self is QuantizeChoice.none else cast(Quantization, self.value)


class BackendChoice(enum.StrEnum):
    python = "python"
    onnxruntime = "onnxruntime"
    tensorrt = "tensorrt"


MODEL_HELP = (
    "A name on the Hugging Face Hub, a checkpoint's folder, an ONNX file or a model repository."
)

CHECKPOINT_HELP = "A name on the Hugging Face Hub, or a checkpoint's folder."
EXPORTED_HELP = "A name on the Hugging Face Hub, a checkpoint's folder or an ONNX file."

Name = Annotated[str, Option(help="The model's name in Triton.")]
ChosenName = Annotated[
    str | None, Option("--name", help="Which of the server's or the repository's models.")
]
Url = Annotated[str | None, Option(help="A running server's gRPC address. Default: start one.")]
Temperature = Annotated[float | None, Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, Option(help="Draw among this many tokens; 0 is all.")]
TopP = Annotated[float | None, Option(help="Draw among the tokens that hold this share.")]
NumBeams = Annotated[
    int | None, Option(help="Search with this many beams. Default: as the checkpoint says, or 1.")
]
Seed = Annotated[int | None, Option(help="Makes the draws repeatable.")]
LoraName = Annotated[
    str | None, Option(help="The LoRA adapter to use. Default: that of --lora, if there is one.")
]
Device = Annotated[
    DeviceChoice, Option(help="auto is cuda where a GPU and its packages are there.")
]
Dtype = Annotated[
    DtypeChoice,
    Option(
        help="auto is fp32 on the CPU. On a GPU it is bf16 for bf16 weights, from Ampere on, "
        "and otherwise fp16."
    ),
]
Quantize = Annotated[
    QuantizeChoice,
    Option(help="Smaller weights, faster for a stream or two. It changes some tokens."),
]
Gpus = Annotated[str | None, Option(metavar="0,1,...", help="A replica on each.")]
Tritonserver = Annotated[
    Path | None, Option(help="The server to run. Default: the one on PATH, else the bundled one.")
]
LogFile = Annotated[
    Path | None,
    Option(help="Where Triton's log goes; - is standard output. Default: genloop's cache."),
]
TOKENIZER_HELP = "A name on the Hugging Face Hub, or a folder."
Tokenizer = Annotated[
    str | None, Option(help=f"For an ONNX file. {TOKENIZER_HELP} Default: the file's folder.")
]
Revision = Annotated[
    str | None,
    Option(help="A branch, tag or commit on the Hub: MODEL's, or else that of --tokenizer."),
]
Override = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help=f"Repeatable. Keys: {', '.join(Overrides.names())}."),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an earlier model of the same name.")
]
Bundle = Annotated[
    bool, Option("--bundle", help="Copy genloop and its packages in, for a server that lacks them.")
]


@dataclass(frozen=True, kw_only=True)
class Loading:
    """The flags that say how to load a model, for the commands that start a server."""

    device: Device = DeviceChoice.auto
    dtype: Dtype = DtypeChoice.auto
    quantize: Quantize = QuantizeChoice.none
    revision: Revision = None
    tokenizer: Tokenizer = None
    override: Override = None
    convert: Annotated[
        bool, Option(help="Build genloop's own graph from an ONNX file's weights, where it agrees.")
    ] = True

    def served(self, model: str, settings: Settings) -> Served:
        model, tokenizer = apply_revision(model, self.tokenizer, self.revision)
        return Served(
            model,
            settings,
            self.device.kind,
            self.dtype.precision,
            tokenizer,
            Overrides.parse(self.override or []),
            self.quantize.quantization,
            self.convert,
        )


@dataclass(frozen=True, kw_only=True)
class Triton:
    """The flags that say which tritonserver to start, and where it logs."""

    tritonserver: Tritonserver = None
    backend_directory: Annotated[
        Path | None,
        Option(help="A folder of further Triton backends, such as onnxruntime or tensorrt."),
    ] = None
    log_file: LogFile = None


def apply_revision(
    model: str, tokenizer: str | None, revision: str | None
) -> tuple[str, str | None]:
    """Give --revision to the name on the Hub, which beside an ONNX file is the tokenizer's."""
    if tokenizer and source.is_onnx_file(model):
        return model, source.at_revision(tokenizer, revision)
    return source.at_revision(model, revision), tokenizer


def replica_gpus(gpus: str | None, replicas: int | None = None) -> tuple[int, ...]:
    """The GPU of each replica, from --gpus or --replicas."""
    if gpus is None:
        return (0,) * (replicas or 1)
    if replicas or not all(item.strip().isdecimal() for item in gpus.split(",")):
        raise SetupError("--gpus takes a list such as 0,1, and does not go with --replicas.")
    return tuple(map(int, gpus.split(",")))


def given(**options: object) -> dict[str, Any]:
    """The options whose flags were given, checked now and not after a download.

    The others are not sent, so that they cannot override a checkpoint's defaults.
    """
    parse_options(options)
    return {name: value for name, value in options.items() if value is not None}


def check_writable(path: Path) -> None:
    """Call this before the work whose results the file is to hold."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"{path} cannot be written. Give a file in a folder that exists.")
