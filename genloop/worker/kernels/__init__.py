"""Fused CUDA kernels that run a small batch of a dense Llama-like graph. Start at `fused.py`."""
