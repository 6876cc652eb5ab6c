"""Random LoRA adapters for all of a shape's linear layers, as PEFT saves them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from weights import SHAPES

from genloop.protocol.adapters import CONFIG_FILE, WEIGHTS_FILE

COUNT = 4
RANK = 16


def write_adapters(shape: str, folder: Path) -> dict[str, Path]:
    """Each one's folder, by its name."""
    config, layer = SHAPES[shape]
    modules = {
        f"base_model.model.model.layers.{index}.{name.removesuffix('.weight')}": tensor.dims
        for index in range(config["num_hidden_layers"])
        for name, tensor in layer(config, index).items()
        if "proj" in name and name.endswith(".weight") and len(tensor.dims) == 2
    }
    chance = np.random.default_rng(0)
    adapters = {f"adapter{number}": folder / f"adapter{number}" for number in range(COUNT)}
    for adapter in adapters.values():
        tensors = {}
        for module, (outputs, inputs) in modules.items():
            for part, dims in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                values = 0.02 * chance.standard_normal(dims, np.float32)
                tensors[f"{module}.lora_{part}.weight"] = values
        adapter.mkdir(parents=True)
        save_file(tensors, adapter / WEIGHTS_FILE)
        fields = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
        (adapter / CONFIG_FILE).write_text(json.dumps(fields))
    return adapters
