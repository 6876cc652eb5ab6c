"""A forward pass of many tokens: cuBLAS multiplies, and genloop's kernels do what lies between.

ONNX Runtime's kernels for that work move one number at a time, and take a sixth of such a step.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from genloop.device.base import Array
from genloop.device.kernel_call import launch
from genloop.worker.kernels.decoder import Decoder, Layer, Linear, Tensors
from genloop.worker.kernels.large.sources import THREADS, VECTOR, forward_sources, row_grid

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice

Attend = Callable[[Layer, Array, Array], None]
"""Given a layer and its QKV product, it extends the cache and writes attention's output."""


class Forward:
    """For decoders with plain weights: neither quantized, nor with LoRA adapters."""

    def __init__(
        self,
        decoder: Decoder,
        tensors: Tensors,
        logits: Array,
        max_tokens: int,
        device: "CudaDevice",
    ) -> None:
        """Every pass writes to `logits`."""
        from genloop.device.cublas import Cublas  # It needs cuda-bindings.

        self._decoder = decoder
        self._tensors = tensors
        self._logits = logits
        self._cublas = Cublas(device, decoder.is_bf16)

        def buffer(rows: int, *widths: int) -> Array:
            return device.zeros((rows * max(widths),), np.uint16)

        linears = [linear for layer in decoder.layers for linear in layer.linears]
        self._stream = buffer(max_tokens, decoder.hidden)
        # Every product reads the first of these, and writes the second.
        self._input = buffer(max_tokens, *(linear.inputs for linear in linears))
        self._output = buffer(max_tokens, *(linear.outputs for linear in linears))
        self._wanted_stream = buffer(len(logits), decoder.hidden)
        self._wanted_attended = buffer(len(logits), decoder.layers[-1].attention_out.inputs)

        sources = forward_sources(decoder)
        self._kernels = {name: device.compile(source, name) for name, source in sources.items()}

    def __call__(self, ids: Array, logit_rows: Array, attend: Attend) -> None:
        """Queue the pass. `logit_rows` has the indices of the tokens that want logits."""
        decoder, layers, tensors = self._decoder, self._decoder.layers, self._tensors
        tokens, stream = len(ids), self._stream
        embedding, scale = tensors[decoder.embedding], tensors[decoder.embedding_scale]
        self._take_rows(embedding, (decoder.head.outputs, decoder.hidden), ids, stream, scale)
        self._add_and_norm(tokens, stream, layers[0].attention_gain)

        next_gains = [layer.attention_gain for layer in layers[1:]] + [decoder.final_gain]
        for layer, next_gain in zip(layers, next_gains, strict=True):
            attended = self._input
            self._product(tokens, layer.qkv, self._input, self._output)
            attend(layer, self._output, attended)
            if layer is layers[-1]:
                # The cache is complete, so the rest is needed only for the tokens that want logits.
                self._take_rows(stream, (tokens, decoder.hidden), logit_rows, self._wanted_stream)
                shape = (tokens, layer.attention_out.inputs)
                self._take_rows(attended, shape, logit_rows, self._wanted_attended)
                tokens = len(logit_rows)
                stream, attended = self._wanted_stream, self._wanted_attended
            post_gain = layer.post_attention_gain
            self._update(tokens, layer.attention_out, attended, post_gain, stream, layer.mlp_gain)
            self._gate(tokens, layer)
            self._update(tokens, layer.mlp_out, self._input, layer.post_mlp_gain, stream, next_gain)

        head = decoder.head
        self._product(tokens, head, self._input, self._logits)
        if head.bias or decoder.is_bf16:
            arguments = (self._logits, tensors[head.bias], np.int32(head.outputs))
            self._launch("finish_logits", tokens, head.outputs, arguments)

    def _gate(self, tokens: int, layer: Layer) -> None:
        linear = layer.gate_and_value
        width = linear.outputs // 2
        self._product(tokens, linear, self._input, self._output)
        is_gelu = np.int32(layer.activation == "gelu_tanh")
        bias = self._tensors[linear.bias]
        arguments = (self._output, bias, np.int32(width), is_gelu, self._input)
        self._launch("gate", tokens, width // VECTOR, arguments)

    def _update(
        self, tokens: int, linear: Linear, x: Array, post_gain: str, stream: Array, next_gain: str
    ) -> None:
        """Add a product to the residual stream, and normalize that as the next product's input."""
        if linear.bias or post_gain:
            self._product(tokens, linear, x, self._output)
            self._add_and_norm(tokens, stream, next_gain, self._output, linear.bias, post_gain)
        else:
            # cuBLAS adds while it multiplies, which saves a pass over memory.
            self._product(tokens, linear, x, stream, accumulate=True)
            self._add_and_norm(tokens, stream, next_gain)

    def _add_and_norm(
        self,
        tokens: int,
        stream: Array,
        gain: str,
        update: Array | None = None,
        bias: str = "",
        post_gain: str = "",
    ) -> None:
        tensors = self._tensors
        arguments = (update, tensors[bias], tensors[post_gain], stream, tensors[gain], self._input)
        self._launch("add_and_norm", tokens, THREADS, arguments)

    def _take_rows(
        self, table: Array, shape: tuple[int, int], rows: Array, taken: Array, scale: Array = None
    ) -> None:
        arguments = (table, *map(np.int32, shape), rows, scale, taken)
        self._launch("take_rows", len(rows), THREADS, arguments)

    def _product(
        self, tokens: int, linear: Linear, x: Array, result: Array, accumulate: bool = False
    ) -> None:
        shape = (tokens, linear.inputs, linear.outputs)
        self._cublas.multiply(x, self._tensors[linear.weights], result, shape, accumulate)

    def _launch(
        self, name: str, rows: int, threads_per_row: int, arguments: tuple[object, ...]
    ) -> None:
        launch(self._kernels[name], row_grid(rows, threads_per_row), THREADS, arguments)
