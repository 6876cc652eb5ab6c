"""The large-step kernels, which run prompts and large batches between the products of cuBLAS."""
