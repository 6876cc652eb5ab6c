"""Why weights in other files than safetensors are refused, and what to use in their place."""

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import PurePath

GGUF = (
    "GGUF is llama.cpp's format, whose block types genloop has no kernels for. Give the checkpoint "
    "that it was made from, which its model card names, with --quantize int4 or int8 for the size. "
    "An AWQ, GPTQ or FP8 copy works too."
)
_PICKLES = (
    "Pickled weights are never loaded, because they can run code. If you trust them, load the "
    "model with transformers and call save_pretrained, which writes safetensors."
)
_OTHER_LAYOUT = (
    "Give a checkpoint in transformers' layout: a folder with config.json and safetensors."
)
# A folder may hold several kinds. The first of these has the nearest route.
_KINDS = {
    "decoder_model_merged.onnx": (
        "It has optimum's ONNX files. Give the path of decoder_model_merged.onnx, after "
        "downloading them if need be."
    ),
    "*.onnx": "It has an ONNX file. Give that file's path, after downloading it if need be.",
    "*.gguf": GGUF,
    "consolidated*.safetensors": f"Its weights are in Mistral's own layout. {_OTHER_LAYOUT}",
    "*.npz": f"Its weights were saved by MLX or NumPy. {_OTHER_LAYOUT}",
    "pytorch_model*.bin": _PICKLES,
    "*.pt": _PICKLES,
    "*.pth": _PICKLES,
    "*.ckpt": _PICKLES,
    "*.h5": f"Its weights are TensorFlow's. {_OTHER_LAYOUT}",
    "*.msgpack": f"Its weights are Flax's. {_OTHER_LAYOUT}",
}


def explain_files(names: Iterable[str]) -> str:
    """What to say of a checkpoint that has these files, and lacks one that genloop needs."""
    lowered = [PurePath(name).name.lower() for name in names]
    for pattern, explanation in _KINDS.items():
        if any(fnmatch(name, pattern) for name in lowered):
            return explanation
    return _OTHER_LAYOUT


def is_weights_file(name: str) -> bool:
    """Whether the name shows a file to be weights of a kind that cannot be given alone."""
    patterns = [kind for kind in _KINDS if not kind.endswith(".onnx")] + ["*.safetensors"]
    return any(fnmatch(PurePath(name).name.lower(), pattern) for pattern in patterns)
