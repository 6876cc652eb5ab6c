"""Saves a tiny checkpoint in each quantized format, beside a float copy of the same weights.

Each format is packed here one level at a time, with the arithmetic of its own library. The float
copy comes from the levels before they are packed, and is what transformers runs.
"""

import json
import re
import shutil
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

LINEAR = r".*(_proj|\.c_attn|\.c_fc|\.w[123]|proj_(qkv|z))"
FP8 = ml_dtypes.float8_e4m3fn


@dataclass(frozen=True)
class Recipe:
    method: str
    bits: int = 4
    group: int | None = 32
    """None gives a row one scale."""
    height: int | None = 1
    """How many rows share a scale. None is all of them."""
    symmetric: bool = True
    floats: bool = False
    packed: bool = True
    act_order: str | None = None
    """Either "shared" by the layers that have one input, or each layer's "own"."""
    modules: str = LINEAR
    static_activations: bool = False
    config: dict = field(default_factory=dict)


CT = "compressed-tensors"
RECIPES = {
    "awq": Recipe("awq", symmetric=False),
    "awq-64": Recipe("awq", group=64, symmetric=False, modules=r".*([qkvo]|gate|up)_proj"),
    "gptq": Recipe("gptq"),
    "gptq-asymmetric": Recipe("gptq", symmetric=False),
    "gptq-v2": Recipe("gptq", symmetric=False, config={"checkpoint_format": "gptq_v2"}),
    "gptq-ragged-groups": Recipe("gptq", group=64, symmetric=False),
    "gptq-8": Recipe("gptq", bits=8, group=None),
    "gptq-8-asymmetric": Recipe("gptq", bits=8, symmetric=False),
    "gptq-act-order": Recipe("gptq", symmetric=False, act_order="shared"),
    "gptq-8-own-orders": Recipe("gptq", bits=8, act_order="own"),
    "fp8-tensor": Recipe("fp8", 8, None, None, floats=True, static_activations=True),
    "fp8-block": Recipe("fp8", 8, 64, 64, floats=True, config={"weight_block_size": [64, 64]}),
    "ct-w4a16": Recipe(CT),
    "ct-w4a16-asymmetric": Recipe(CT, symmetric=False),
    "ct-w4a16-act-order": Recipe(CT, act_order="shared"),
    "ct-w8a16-asymmetric": Recipe(CT, 8, None, symmetric=False),
    "ct-w8a8": Recipe(CT, 8, None, packed=False, static_activations=True),
    "ct-w8a8-asymmetric": Recipe(CT, 8, None, None, symmetric=False, packed=False),
    "ct-fp8-channel": Recipe(CT, 8, None, floats=True),
    "ct-fp8-block": Recipe(CT, 8, 64, 64, floats=True),
    "ct-ignoring-keys": Recipe(CT, modules=r".*([qvo]|gate|up|down)_proj"),
    "ct-head": Recipe(CT, modules=LINEAR + "|lm_head"),
}


def save_quantized(checkpoint, recipe, folder):
    """The quantized checkpoint's folder, and that of its float copy."""
    folders = [shutil.copytree(checkpoint, folder / name) for name in ("quantized", "floats")]
    config = json.loads((checkpoint / "config.json").read_text())
    floats = load_file(checkpoint / "model.safetensors")
    stored, chance = dict(floats), np.random.default_rng(0)
    for name in sorted(floats):
        module = name.removesuffix(".weight")
        if name.endswith(".weight") and re.fullmatch(recipe.modules, module):
            as_rows = np.transpose if config["model_type"] == "gpt2" else np.asarray
            parts, dequantized = quantize(as_rows(stored.pop(name)), recipe, chance)
            floats[name] = np.ascontiguousarray(as_rows(dequantized))
            stored |= {f"{module}.{part}": np.array(it, order="C") for part, it in parts.items()}
    config["quantization_config"] = quantization_config(recipe)
    (folders[0] / "config.json").write_text(json.dumps(config))
    for tensors, place in zip((stored, floats), folders, strict=True):
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    return folders


def quantization_config(recipe):
    fields = {"quant_method": recipe.method}
    if recipe.method in ("awq", "gptq"):
        fields |= {"bits": recipe.bits, "group_size": recipe.group or -1}
    if recipe.method == CT:
        weights = {"num_bits": recipe.bits, "type": "float" if recipe.floats else "int"}
        if (recipe.height or 1) > 1:
            weights["block_structure"] = [recipe.height, recipe.group]
        kind = "float" if recipe.floats else "pack" if recipe.packed else "int"
        fields["format"] = f"{kind}-quantized"
        fields["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return fields | recipe.config


def quantize(matrix, recipe, chance):
    """A layer's tensors by their last names, and the matrix that they stand for."""
    rows, width = matrix.shape
    groups = np.arange(width) // (recipe.group or width)
    if recipe.act_order:
        shuffler = chance if recipe.act_order == "own" else np.random.default_rng(width)
        groups = shuffler.permutation(groups)
    cell = np.ix_(np.arange(rows) // (recipe.height or rows), groups)
    grid, middle = (cell[0].max() + 1, groups.max() + 1), 1 << (recipe.bits - 1)
    # Scales and zero points differ widely, so that a weight with its neighbour's is far off.
    # Each scale is exact in both 16-bit types.
    scales = chance.uniform(0.4, 1.2, grid) / (448 if recipe.floats else middle)
    scales = scales.astype(ml_dtypes.bfloat16).astype(np.float32)
    zeros = np.full(grid, middle)
    if not recipe.symmetric:
        zeros = chance.integers(middle // 2, 3 * middle // 2, grid)
        zeros.flat[1::7] = 0  # GPTQ's first format stores these as -1.
    if recipe.floats:
        levels = np.clip(matrix / scales[cell], -448, 448).astype(FP8)
        dequantized = levels.astype(np.float32) * scales[cell]
    else:
        levels = np.clip(np.rint(matrix / scales[cell]) + zeros[cell], 0, 2 * middle - 1)
        dequantized = ((levels - zeros[cell]) * scales[cell]).astype(np.float32)
    pack = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, CT: _compressed_tensors}[recipe.method]
    parts = pack(recipe, levels, scales, zeros, groups.astype(np.int32))
    if recipe.static_activations:
        parts["input_scale"] = np.array(0.05, np.float32)
    return parts, dequantized


def _words(levels, bits, order=None):
    """Each row's levels in int32s, from the lowest bits. `order` says which goes in each place."""
    count = 32 // bits
    levels = np.pad(levels, [(0, 0), (0, -levels.shape[1] % count)]).astype(np.uint32)
    words = np.zeros((len(levels), levels.shape[1] // count), np.uint32)
    for place, column in enumerate(order or range(count)):
        words |= levels[:, column::count] << place * bits
    return words.view(np.int32)


def _awq(recipe, levels, scales, zeros, groups):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    qweight, qzeros = _words(levels.T, 4, order), _words(zeros.T, 4, order)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.astype(np.float16)}


def _gptq(recipe, levels, scales, zeros, groups):
    qzeros = _words(zeros.T, recipe.bits)
    if recipe.config.get("checkpoint_format") != "gptq_v2":
        qzeros = qzeros - _words(np.ones_like(zeros.T), recipe.bits)
    return {
        "qweight": _words(levels, recipe.bits).T,
        "qzeros": qzeros,
        "scales": scales.T.astype(np.float16),
        "g_idx": groups,
    }


def _fp8(recipe, levels, scales, zeros, groups):
    if recipe.group:
        return {"weight": levels, "weight_scale_inv": scales}
    return {"weight": levels, "weight_scale": scales.reshape(())}


def _compressed_tensors(recipe, levels, scales, zeros, groups):
    shape = (1,) if scales.size == 1 else scales.shape
    parts = {"weight_scale": scales.reshape(shape).astype(ml_dtypes.bfloat16)}
    if recipe.floats:
        return parts | {"weight": levels}
    if not recipe.packed:
        signed_zeros = (zeros.reshape(shape) - 128).astype(np.int8)
        return parts | {"weight": (levels - 128).astype(np.int8), "weight_zero_point": signed_zeros}
    parts |= {"weight_packed": _words(levels, recipe.bits), "weight_shape": np.array(levels.shape)}
    if not recipe.symmetric:
        parts["weight_zero_point"] = _words(zeros.T, recipe.bits).T
    if recipe.act_order:
        parts["weight_g_idx"] = groups
    return parts
