"""Logits processors for tests. Servers load this file as they would a user's."""

import runpy
from pathlib import Path

import numpy as np

_EXAMPLE = Path(__file__).parents[2] / "model_repository/watermark.py"
WATERMARK = f"{_EXAMPLE}:watermark"
STEER = f"{__file__}:steer"
SCRIPT = f"{__file__}:follow_script"
# This is the END_ID of checkpoints.py. A server cannot import anything from `tests`.
_END_ID = 257


def watermark_score(token_ids):
    return runpy.run_path(str(_EXAMPLE))["detect"](token_ids)


def next_token(prompt, output, key):
    """A token that depends on all that a row is told, and that is no end id."""
    history = [*prompt, *output]
    return 10 + (key + sum(history) + 3 * history[-1] + 7 * len(output)) % 200


def steered(prompt, key, count):
    output = []
    while len(output) < count:
        output.append(next_token(prompt, output, key))
    return output


def steer(logits, rows):
    """Makes a request that has a `key` write `next_token`, and misbehaves for one that asks."""
    last_three = rows.last_token_ids(3).tolist()
    assert rows.last_token_ids().tolist() == [three[-1] for three in last_three]
    for index, row in enumerate(rows):
        prompt, output = row.prompt_token_ids.tolist(), row.output_token_ids.tolist()
        assert last_three[index] == [-1, -1, *row.token_ids.tolist()][-3:]
        assert rows.lengths[index] == len(prompt) + len(output)
        assert rows.output_lengths[index] == len(output)
        asked = row.extra_args
        if "raise" in asked:
            raise ValueError(asked["raise"])
        if len(output) == asked.get("fail_at"):
            row.fail("far enough")
        if "key" in asked:
            logits[index, next_token(prompt, output, asked["key"])] = 1000
    # A new array, of another type and in another order.
    return rows.xp.asfortranarray(logits.astype(np.float64))


def follow_script(logits, rows):
    """A logits processor. The model writes its `script` of token ids, where a grammar lets it."""
    for index, row in enumerate(rows):
        if "script" in row.extra_args:
            script = row.extra_args["script"]
            position = len(row.output_token_ids)
            logits[index, script[position] if position < len(script) else _END_ID] = 1000
    return logits
