"""An adapter's weights, as PEFT saves them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from genloop.export.graph import TOWERS
from genloop.export.lora.config import MERGE_WITH_PEFT, AdapterConfig, read_config
from genloop.export.lora.sites import short_name
from genloop.export.rows import Array, as_fp32
from genloop.export.tensor_files import StoredTensor, list_tensors
from genloop.export.weights import FLOATS
from genloop.protocol.adapters import PICKLE_FILE, WEIGHTS_FILE
from genloop.protocol.errors import SetupError

# A state dict that was saved without PEFT's help has the adapter's own name in it: `default`.
_PART = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<embedding>embedding_)?"
    r"(?P<part>A|B|magnitude_vector)(\.default)?(\.weight)?"
)
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.\w+$)")


@dataclass(frozen=True)
class LowRank:
    """The update `scale * B @ A` of one module's matrix."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    is_embedding: bool
    magnitude: StoredTensor | None
    """For DoRA, the length that each row has once it is updated."""

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        """The module's outputs and inputs."""
        return self.b.shape[0], self.a.shape[1]

    def read_a(self) -> Array:
        return read_finite(self.a)

    def read_scaled_b(self) -> Array:
        return read_finite(self.b) * np.float32(self.scale)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: AdapterConfig
    updates: dict[str, LowRank]
    """By the module's short name."""
    whole: dict[str, StoredTensor]
    """Tensors that replace the base model's, by short name. They come from `modules_to_save` and
    trained biases. PEFT also saves an unchanged copy of an embedding or a head that it adapts."""

    def check_fit(self, module: str, shape: tuple[int, ...] | None) -> None:
        """`shape` is the outputs and inputs of the base model's module, if it has that module."""
        if shape != self.updates[module].shape:
            found = f"has the shape {shape}" if shape else "is no linear layer or embedding"
            raise self.misfit(
                f"It adapts {module!a} with the shape {self.updates[module].shape}, and in this "
                f"model that {found}."
            )

    def check_is_plain_lora(self) -> None:
        if self.config.use_dora:
            raise self.cannot_share("rescales its base model's weights (DoRA)")

    def cannot_share(self, cause: str) -> SetupError:
        return SetupError(
            f"The adapter in {self.folder} cannot share a batch, because it {cause}. Give its "
            "folder as the model, which merges it into its base."
        )

    def misfit(self, cause: str) -> SetupError:
        base = self.config.base_model_name_or_path
        origin = f" It was trained on {base!a}." if base else ""
        return SetupError(f"The adapter in {self.folder} does not fit this model. {cause}{origin}")


def read_adapter(folder: Path) -> Adapter:
    """Checks the config and the tensors' shapes. Their values are read later."""
    config, path = read_config(folder), folder / WEIGHTS_FILE
    if not path.exists():
        if (folder / PICKLE_FILE).exists():
            raise SetupError(
                f"{folder} has only {PICKLE_FILE}. Pickled weights are never loaded, because they "
                "can run code: load the adapter with PEFT, and call save_pretrained again."
            )
        raise SetupError(f"{path} is missing. genloop reads no other form of an adapter's weights.")
    parts: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    embeddings, whole = set(), {}
    for name, tensor in list_tensors(path).items():
        if TOWERS.match(short_name(name)) or ".original_module." in name:
            continue  # Neither has a part in generating text.
        if tensor.dtype not in FLOATS:
            raise SetupError(f"The tensor {name!a} in {path} is {tensor.dtype}, and not a float.")
        found = _PART.fullmatch(name)
        if found:
            parts[found["module"]][found["part"]] = tensor
            if found["embedding"]:
                embeddings.add(found["module"])
        elif ".lora_" in name:
            raise SetupError(f"The tensor {name!a} in {path} is not plain LoRA. {MERGE_WITH_PEFT}")
        else:
            whole[short_name(_WRAPPER.sub("", name))] = tensor
    if not parts:
        raise SetupError(f"{path} has no LoRA matrices for a text model.")
    updates = {
        short_name(module): _low_rank(module, tensors, module in embeddings, config, path)
        for module, tensors in parts.items()
    }
    return Adapter(folder, config, updates, whole)


def _low_rank(
    module: str,
    tensors: dict[str, StoredTensor],
    is_embedding: bool,
    config: AdapterConfig,
    path: Path,
) -> LowRank:
    needed = ["A", "B", "magnitude_vector"] if config.use_dora else ["A", "B"]
    if sorted(tensors) != needed:
        raise SetupError(
            f"For {module!a}, {path} has lora_{', lora_'.join(sorted(tensors))}, and its config "
            f"implies lora_{', lora_'.join(needed)}."
        )
    a, b, rank = tensors["A"], tensors["B"], config.rank(module)
    if not (a.shape[:-1] == b.shape[1:] == (rank,)):
        raise SetupError(
            f"The matrices for {module!a} in {path} have the shapes {a.shape} and {b.shape}, and "
            f"its config gives them the rank {rank}."
        )
    return LowRank(a, b, config.scale(module), is_embedding, tensors.get("magnitude_vector"))


def read_finite(tensor: StoredTensor) -> Array:
    """In a shared batch, one adapter's NaN would reach the requests of all the others."""
    values = as_fp32(tensor.read())
    if not np.isfinite(values).all():
        raise SetupError(f"{tensor.path} has values that are NaN or infinite.")
    return values
