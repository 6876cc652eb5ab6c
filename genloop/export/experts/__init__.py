"""The weights of a mixture of experts: where checkpoints keep them, and how operators take them."""
