"""Granite is Llama with four multipliers.

They are folded into the weights, so that the graph is Llama's and the fused kernels run it. The
graph's residual stream is the model's divided by `residual_multiplier`. A norm does not notice
that, once its epsilon is scaled to match.
"""

from functools import partial
from typing import Any

from genloop.export.decoder import Decoder
from genloop.export.families import fields, llama
from genloop.export.refusals import refuse


def describe(config: Any) -> Decoder:
    for field in ("residual_multiplier", "attention_multiplier", "logits_scaling"):
        if getattr(config, field) <= 0:
            refuse(field, getattr(config, field), "a positive number")
    forward = partial(
        llama.forward,
        embedding_scale=config.embedding_multiplier / config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
    return fields.llama_like(
        config,
        forward,
        epsilon=config.rms_norm_eps / config.residual_multiplier**2,
        attention_scale=config.attention_multiplier,
        biased=fields.biases(config),
    )
