"""A watermark as a logits processor, and its detector.

    genloop serve --logits-processor model_repository/watermark.py:watermark

The token before each position marks a quarter of the vocabulary as green, and the processor adds a
little to the green tokens' logits. A reader sees nothing, but whoever has the key can count green
tokens. The scheme is that of Kirchenbauer et al., "A Watermark for Large Language Models" (2023).

The same few array operations serve a whole batch, with CuPy on a GPU and with NumPy on the CPU.
"""

import functools
import math

import numpy as np

KEY = 0x5EED_1234  # Choose your own 32 bits, and keep them secret.
GREEN_SHARE = 0.25
STRENGTH = 2.0  # A request can give another as extra_args={"watermark": 4}, and 0 is none.


def watermark(logits, rows):
    xp = rows.xp
    vocabulary = logits.shape[1]
    strength = rows.extra_arg("watermark", STRENGTH)
    previous = rows.last_token_ids()
    if xp is np:
        logits += strength[:, None] * is_green(previous[:, None], np.arange(vocabulary))
    else:
        _gpu_kernel(xp)(previous, strength, np.int32(vocabulary), logits)
    return logits


def detect(token_ids):
    """The z-score of a text's green tokens. Without the watermark it is seldom above 4."""
    # A pair that is repeated is no new evidence.
    pairs = np.unique(np.column_stack([token_ids[:-1], token_ids[1:]]), axis=0)
    if not len(pairs):
        return 0.0
    green = is_green(pairs[:, 0], pairs[:, 1]).sum()
    expected = GREEN_SHARE * len(pairs)
    return (green - expected) / math.sqrt(expected * (1 - GREEN_SHARE))


def is_green(previous, token):
    mixed = _mix(_mix(previous.astype(np.uint32) ^ np.uint32(KEY)) + token.astype(np.uint32))
    return mixed < np.uint32(GREEN_SHARE * 2**32)


def _mix(x):
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@functools.cache
def _gpu_kernel(cupy):
    """`is_green` and the addition in one kernel, which reads and writes each logit once."""
    return cupy.ElementwiseKernel(
        "raw int32 previous, raw float32 strength, int32 vocabulary",
        "T logit",
        f"""
        const unsigned row = (unsigned)i / (unsigned)vocabulary;
        const unsigned token = (unsigned)i - row * vocabulary;
        if (mix(mix(previous[row] ^ {KEY}u) + token) < {int(GREEN_SHARE * 2**32)}u)
            logit = (T)((float)logit + strength[row]);
        """,
        "watermark",
        preamble="""
        __device__ unsigned mix(unsigned x) {
            x = (x ^ x >> 16) * 0x85EBCA6Bu;
            x = (x ^ x >> 13) * 0xC2B2AE35u;
            return x ^ x >> 16;
        }
        """,
    )
