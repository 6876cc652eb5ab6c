"""Users' logits processors: loading them, what they are told of each row, and running them."""
