"""Rotary position embeddings, from transformers' `rope_parameters` to tables of angles."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.export.refusals import refuse


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """One for each pair of channels that turns. A head's later channels are left as they are."""
    amplitude: float = 1
    """Multiplies the cosines and the sines."""
    reach: int | None = None
    """The longest text that these frequencies are for, if that is less than the context."""

    def table(self, wave: np.ufunc, context: int) -> NDArray[np.float32]:
        """`np.cos` or `np.sin` of every position's angles."""
        # The angles are float32 because the checkpoint's own code rounds them so.
        positions = np.arange(context, dtype=np.float32)
        angles = positions[:, None] * np.array(self.frequencies, np.float32)
        values: NDArray[np.float32] = wave(angles) * np.float32(self.amplitude)
        return values


def read_rotary(
    rope: dict[str, Any], head_size: int, context: int, *, partial: bool = False
) -> Rotary:
    """`partial` says whether the family's own code can turn only a part of each head."""
    if "rope_type" not in rope:
        refuse("rope_parameters", rope, "one set of them for all layers")
    share = rope.get("partial_rotary_factor") or 1
    size = head_size if rope["rope_type"] == "proportional" else int(head_size * share)
    if size != head_size and not partial:
        refuse("partial_rotary_factor", share, "1")
    if size != head_size and (size % 16 or not 0 < size < head_size):
        refuse("partial_rotary_factor", share, "those that turn a multiple of 16 channels")
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    amplitude, reach = 1.0, None
    match rope["rope_type"]:
        case "default":
            pass
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":
            # Waves that turn often within the original context stay, slow ones are stretched
            # by the factor, and those between are blended.
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            band = rope["low_freq_factor"], rope["high_freq_factor"]
            frequencies *= np.interp(turns, band, (1 / rope["factor"], 1))
        case "yarn":
            factor = rope.get("factor") or context / rope["original_max_position_embeddings"]
            frequencies *= np.interp(np.arange(size // 2), _yarn_band(rope, size), (1, 1 / factor))
            amplitude = _yarn_amplitude(rope, factor)
        case "longrope":
            # transformers takes the long factors for all of a text that outgrows the original
            # context, and computes its cache again. Here a text ends before that would happen.
            frequencies /= rope["short_factor"]
            amplitude = _longrope_amplitude(rope, context)
            if rope["short_factor"] != rope["long_factor"]:
                reach = rope["original_max_position_embeddings"]
        case "proportional":
            frequencies /= rope.get("factor", 1)
            frequencies[int(share * size // 2) :] = 0
        case other:
            refuse("rope_type", other, "default, linear, llama3, yarn, longrope and proportional")
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), amplitude, reach)


def _yarn_band(rope: dict[str, Any], size: int) -> tuple[float, float]:
    """The pairs of channels between which YaRN goes from keeping a wave to stretching it."""

    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return size / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return first, last + 0.001 if first == last else last


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth


def _longrope_amplitude(rope: dict[str, Any], context: int) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or context / original
    return math.sqrt(1 + math.log(max(factor, 1), original))
