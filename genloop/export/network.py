"""What every layer is built with: the graph so far, the checkpoint, and the target's operators."""

from dataclasses import dataclass

import onnx_ir as ir

from genloop.export.attention import Attention
from genloop.export.builder import Builder
from genloop.export.decoder import Decoder
from genloop.export.operators import Operators
from genloop.export.quantized.matrix import QuantizedMatrix
from genloop.export.quantized.reading import read_quantized
from genloop.export.state import RecurrentState
from genloop.export.weights import Weights
from genloop.protocol.manifest import Target

# Where a checkpoint that also has a vision or audio tower keeps its text model.
_TEXT_MODEL = {
    "model.": ("model.language_model.", "language_model.model."),
    "lm_head.": ("language_model.lm_head.",),
}


def stored_name(name: str, decoder: Decoder, weights: Weights) -> str:
    """This checkpoint's name for what a plain text model of its family calls `name`."""
    for usual, others in _TEXT_MODEL.items():
        for other in others:
            moved = other + name.removeprefix(usual)
            if name.startswith(usual) and moved in weights:
                return moved
    return weights.stored_name(name, decoder.prefix)


@dataclass(frozen=True, kw_only=True)
class Network:
    decoder: Decoder
    weights: Weights
    target: Target
    graph: Builder
    operators: Operators
    attention: Attention
    state: RecurrentState
    embedding_name: str
    head_name: str
    """The stored names of the two matrices, which are the same if they are tied."""

    @property
    def paged(self) -> bool:
        """Whether this is genloop's own graph for CUDA, which has operators that the CPU lacks."""
        return self.target.device == "cuda" and not self.target.standard

    def stored(self, name: str) -> str:
        return stored_name(name, self.decoder, self.weights)

    def quantized(self, module: str, shape: tuple[int, int]) -> QuantizedMatrix | None:
        """The module's `[out, in]` matrix, if the checkpoint stores it quantized."""
        return read_quantized(self.weights, self.stored, module, shape)

    def tensor(self, name: str, *shape: int) -> ir.Value:
        """A tensor of the checkpoint as a constant of the graph. A quantized one is expanded."""
        if len(shape) == 2 and name.endswith(".weight"):
            matrix = self.quantized(name.removesuffix(".weight"), (shape[0], shape[1]))
            if matrix:
                return self.graph.weight(name, shape, matrix.dequantized())
        name = self.stored(name)
        self.weights.claim(name, shape)
        return self.graph.weight(name, shape, self.weights.rows(name))
