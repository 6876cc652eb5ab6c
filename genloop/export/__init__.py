"""From a safetensors checkpoint to an ONNX graph, without torch."""
