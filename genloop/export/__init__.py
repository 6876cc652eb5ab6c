"""From a safetensors checkpoint to an ONNX graph, without torch."""

import os

# Set before transformers is imported, which otherwise advises installing torch.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
