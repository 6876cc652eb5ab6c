"""The step graph: packed token ids in, logits for chosen positions out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace
from numpy.typing import NDArray

from genloop.export.attention import Attention, PagedAttention, RowAttention
from genloop.export.builder import CONTRIB, Builder
from genloop.export.decoder import Decoder
from genloop.export.operators import FusedOperators, StandardOperators
from genloop.export.quantize import quantized_product
from genloop.export.standard_attention import StandardAttention
from genloop.export.weights import Weights
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Precision, StepManifest, Target

_HEAD = "lm_head.weight"


class StepGraph:
    """Builds the graph, checking every tensor's name and shape before any matrix is read."""

    def __init__(self, decoder: Decoder, weights: Weights, target: Target) -> None:
        self._decoder = decoder
        self._weights = weights
        self._prefix = decoder.names.prefix
        self._embedding_name, self._head_name = self._embedding_and_head()
        self.manifest = StepManifest(
            device=target.device,
            precision=target.precision or self._natural_precision(target),
            backend=target.backend,
            quantization=target.quantization,
            parameters=0,  # Counted below, once the graph has claimed its tensors.
            layers=len(decoder.windows),
            kv_heads=decoder.kv_heads,
            head_size=decoder.head_size,
            vocabulary=decoder.vocabulary,
            context=decoder.context,
        )
        self._graph = Builder(self.manifest.precision, target.standard)
        self._paged = target.device == "cuda" and not target.standard
        kind = StandardOperators if target.standard else FusedOperators
        self._operators = kind(self._graph, decoder)
        in_place = PagedAttention if self._paged else RowAttention
        self._build(StandardAttention if target.standard else in_place)
        self.manifest = replace(self.manifest, parameters=weights.count)
        weights.warn_of_unclaimed()

    def save(self, folder: Path) -> None:
        self._graph.save(folder)

    def _embedding_and_head(self) -> tuple[str, str]:
        """The stored names of the two matrices, tied as transformers ties them."""
        decoder, weights = self._decoder, self._weights
        embedding = self._stored(f"{self._prefix}{decoder.names.embedding}.weight")
        if _HEAD not in weights:
            if not decoder.tied and embedding in weights:
                raise SetupError(
                    f"The checkpoint lacks the tensor {_HEAD}. If the embedding is also its "
                    "head, set tie_word_embeddings to true in config.json."
                )
            return embedding, embedding
        if not decoder.tied:
            return embedding, _HEAD
        if embedding not in weights:
            return _HEAD, _HEAD
        # Where both are stored and they differ, the weights overrule the config.
        weights.claim(embedding, (decoder.vocabulary, decoder.hidden))
        is_duplicate = weights.drop_if_duplicate(_HEAD, embedding)
        return embedding, embedding if is_duplicate else _HEAD

    def _stored(self, name: str) -> str:
        return self._weights.stored_name(name, self._prefix)

    def _natural_precision(self, target: Target) -> Precision:
        if target.device == "cpu":
            return "fp32"
        # A model trained in bf16 may have activations that overflow fp16. As in transformers,
        # the config's dtype counts for more than the type that the weights are stored in.
        if self._decoder.dtype in ("bfloat16", "float16"):
            is_bf16 = self._decoder.dtype == "bfloat16"
        else:
            is_bf16 = self._weights.dtype(self._embedding_name) == "BF16"
        return "bf16" if is_bf16 and not target.standard else "fp16"

    def _build(self, attention_kind: type[Attention]) -> None:
        graph, decoder, names = self._graph, self._decoder, self._decoder.names
        attention = attention_kind(graph, decoder, self._operators)
        embedding = self._tensor(self._embedding_name, decoder.vocabulary, decoder.hidden)
        # Each block's output is added to the residual stream by the norm that follows it.
        update, residual = graph.op("Gather", embedding, attention.input_ids()), None
        if names.positions:
            name = f"{self._prefix}{names.positions}.weight"
            table = self._tensor(name, decoder.context, decoder.hidden)
            residual = graph.op("Gather", table, attention.positions())

        for index in range(len(decoder.windows)):
            layer = self._prefix + names.layer.format(index)
            x, residual = self._norm(layer + names.attention_norm, update, residual)
            sizes = decoder.qkv_sizes if len(names.qkv) == 3 else [sum(decoder.qkv_sizes)]
            x = self._linear(x, "qkv", [layer + name for name in names.qkv], decoder.hidden, sizes)
            gains = [self._tensor(f"{layer}{n}.weight", decoder.head_size) for n in names.qk_norms]
            x = attention(index, x, gains)
            modules, width = [layer + names.attention_out], decoder.qkv_sizes[0]
            update = self._linear(x, "attention_out", modules, width, [decoder.hidden])
            x, residual = self._norm(layer + names.mlp_norm, update, residual)
            update = self._mlp(layer, x)

        x, _ = self._norm(self._prefix + names.final_norm, update, residual)
        logits = self._head(attention.wanted(x))
        logits_type = graph.float_type
        if logits_type == ir.DataType.BFLOAT16:
            # CuPy 13 has no bf16, and fp16 holds a bf16 logit's value.
            logits_type = ir.DataType.FLOAT16
            logits = graph.op("Cast", logits, to=int(logits_type))
        graph.output("logits", logits, ["logit_count", decoder.vocabulary], logits_type)

    def _head(self, x: ir.Value) -> ir.Value:
        decoder, weights = self._decoder, self._weights
        name = self._head_name
        shape = (decoder.vocabulary, decoder.hidden)
        if not self.manifest.quantization:
            return self._graph.op("Gemm", x, self._tensor(name, *shape), transB=1)
        weights.claim(name, shape)
        # Always in 8 bits: its errors go straight into the logits.
        return quantized_product(self._graph, x, name, shape, lambda: weights.read(name), "int8")

    def _mlp(self, layer: str, x: ir.Value) -> ir.Value:
        graph, decoder = self._graph, self._decoder
        modules = [layer + name for name in decoder.names.mlp_in]
        if self._paged and len(modules) == 2 and decoder.activation == "silu":
            # One product and one kernel in place of two of each. The CPU has no such kernel.
            both = self._linear(x, "mlp", modules, decoder.hidden, [decoder.mlp] * 2)
            x = graph.op("SwiGLU", both, domain=CONTRIB)
        else:
            x, *value = (
                self._linear(x, "mlp", [m], decoder.hidden, [decoder.mlp]) for m in modules
            )
            x = self._operators.activate(x)
            x = graph.op("Mul", x, *value) if value else x
        return self._linear(
            x, "mlp", [layer + decoder.names.mlp_out], decoder.mlp, [decoder.hidden]
        )

    def _norm(
        self, module: str, update: ir.Value, residual: ir.Value | None
    ) -> tuple[ir.Value, ir.Value]:
        """The normalized sum of `update` and `residual`, and the sum itself."""
        parts = ["weight", "bias"] if self._decoder.norm == "layer" else ["weight"]
        tensors = [self._tensor(f"{module}.{part}", self._decoder.hidden) for part in parts]
        if residual is None:
            return self._operators.norm(update, tensors), update
        return self._operators.add_and_norm(update, residual, tensors)

    def _linear(
        self, x: ir.Value, part: str, modules: Sequence[str], width: int, sizes: Sequence[int]
    ) -> ir.Value:
        """One matrix product for `modules`, with their outputs side by side."""
        graph, transposed = self._graph, self._decoder.transposed
        shapes = [(width, size) if transposed else (size, width) for size in sizes]
        name, shape, read = self._joined(modules, "weight", shapes, axis=int(transposed))
        bias = []
        if part in self._decoder.biased:
            bias = [graph.weight(*self._joined(modules, "bias", [(n,) for n in sizes], axis=0))]
        if not self.manifest.quantization:
            matrix = graph.weight(name, shape, read)
            return graph.op("Gemm", x, matrix, *bias, transB=int(not transposed))
        by_rows = (lambda: read().T) if transposed else read
        kind = self.manifest.quantization
        product = quantized_product(graph, x, name, (sum(sizes), width), by_rows, kind)
        return graph.op("Add", product, *bias) if bias else product

    def _joined(
        self, modules: Sequence[str], suffix: str, shapes: Sequence[tuple[int, ...]], axis: int
    ) -> tuple[str, list[int], Callable[[], NDArray[Any]]]:
        """The name, shape and reader of these modules' tensors, side by side."""
        names = [self._stored(f"{module}.{suffix}") for module in modules]
        for name, shape in zip(names, shapes, strict=True):
            self._weights.claim(name, shape)
        joined = list(shapes[0])
        joined[axis] = sum(shape[axis] for shape in shapes)
        read = self._weights.read
        return "+".join(names), joined, lambda: np.concatenate([*map(read, names)], axis)

    def _tensor(self, name: str, *shape: int) -> ir.Value:
        name = self._stored(name)
        self._weights.claim(name, shape)
        return self._graph.weight(name, shape, lambda: self._weights.read(name))
