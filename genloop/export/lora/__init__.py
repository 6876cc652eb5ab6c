"""LoRA adapters: reading them, adding them to an exported graph, and merging one into a model."""
