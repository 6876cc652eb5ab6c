"""Quantized matrices, and the formats in which checkpoints store them."""
