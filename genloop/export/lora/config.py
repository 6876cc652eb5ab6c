"""An adapter's `adapter_config.json`, as PEFT writes it."""

import math
import re
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from genloop.export.files import read_json
from genloop.protocol.adapters import CONFIG_FILE
from genloop.protocol.errors import SetupError

T = TypeVar("T")
_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]

# Each of these fields, when it is set, makes an adapter more than a low-rank update of a matrix.
_VARIANTS = {
    "alora_invocation_tokens": "is active only after certain tokens (aLoRA)",
    "arrow_config": "routes between several adapters",
    "kasa_config": "needs its base model's weights truncated (KaSA)",
    "layer_replication": "repeats layers",
    "lora_bias": "has biases of its own",
    "monteclora_config": "samples its weights",
    "target_parameters": "adapts parameters, such as those of experts, and not modules",
    "trainable_token_indices": "trains the embeddings of single tokens",
    "use_bdlora": "has block-diagonal matrices",
    "use_qalora": "pools its inputs (QA-LoRA)",
}
# These take the adapter's first values out of the base model's weights, whenever PEFT loads it.
_CHANGES_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")
MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload, and serve the result."


class AdapterConfig(msgspec.Struct, frozen=True):
    """The fields that bear on the result. The weights themselves say which modules are adapted."""

    base_model_name_or_path: str = ""
    revision: str | None = None
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(folder: Path) -> AdapterConfig:
    path = folder / CONFIG_FILE
    fields = {name: value for name, value in read_json(path).items() if value is not None}
    if fields.get("peft_type") != "LORA":
        raise SetupError(
            f"The peft_type in {path} is {fields.get('peft_type')!r}, and genloop applies only "
            f"LORA. {MERGE_WITH_PEFT}"
        )
    if fields.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        raise SetupError(f"The task_type in {path} is {fields['task_type']!r}, and not CAUSAL_LM.")
    for name, effect in _VARIANTS.items():
        if fields.get(name):
            raise SetupError(f"{path} sets {name}, so the adapter {effect}. genloop lacks that.")
    start = fields.get("init_lora_weights")
    if str(start).lower().startswith(_CHANGES_THE_BASE):
        raise SetupError(
            f"The init_lora_weights in {path} is {start!r}, so the adapter needs changed base "
            "weights. Save it with PEFT's path_initial_model_for_weight_conversion, or merge it."
        )
    try:
        config = msgspec.convert(fields, AdapterConfig, strict=False)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            re.compile(_expression(pattern))
    except (msgspec.ValidationError, re.error) as error:
        raise SetupError(f"{path} is not valid: {error}") from None
    return config


def _first_match(patterns: dict[str, T], module: str, default: T) -> T:
    matches = (each for each in patterns if re.fullmatch(_expression(each), module))
    return next(map(patterns.__getitem__, matches), default)


def _expression(pattern: str) -> str:
    """A pattern is a regular expression for the last parts of a module's name."""
    return rf"(?:.*\.)?(?:{pattern})"
