"""Every matrix product with a checkpoint's weights is made here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.export.lora.sites import mark
from genloop.export.network import Network
from genloop.export.quantize import quantized_product
from genloop.export.quantized.matrix import QuantizedMatrix, joined_matrices
from genloop.export.quantized.product import is_expanded, matrix_product
from genloop.export.rows import stacked


def linear(
    net: Network,
    x: ir.Value,
    width: int,
    modules: Mapping[str, int],
    *,
    bias: bool = False,
    transposed: bool = False,
) -> ir.Value:
    """One product for `modules`, which maps names to output sizes. The outputs lie side by side.

    `width` is that of `x`. A `transposed` matrix is stored [in, out] and not [out, in].
    """
    stored = [net.quantized(module, (size, width)) for module, size in modules.items()]
    if len({matrix.scheme if matrix else None for matrix in stored}) > 1:
        # They were quantized in different ways, so each needs a product of its own.
        products = [
            _product(net, x, width, {module: size}, [matrix], bias, transposed)
            for (module, size), matrix in zip(modules.items(), stored, strict=True)
        ]
        return mark(net.graph.op("Concat", *products, axis=-1), x, width, modules)
    return mark(_product(net, x, width, modules, stored, bias, transposed), x, width, modules)


def head_product(net: Network, x: ir.Value) -> ir.Value:
    """The product with the head's matrix, which may be the embedding's."""
    name, shape = net.head_name, (net.decoder.vocabulary, net.decoder.hidden)
    stored = net.quantized("lm_head", shape) if name != net.embedding_name else None
    if stored:
        return _stored_product(net, x, "lm_head", stored)
    if not net.target.quantization:
        return net.graph.op("Gemm", x, net.tensor(name, *shape), transB=1)
    net.weights.claim(name, shape)
    # Always in 8 bits: its errors go straight into the logits.
    return quantized_product(net.graph, x, name, shape, net.weights.rows(name), "int8")


def _product(
    net: Network,
    x: ir.Value,
    width: int,
    modules: Mapping[str, int],
    stored: Sequence[QuantizedMatrix | None],
    bias: bool,
    transposed: bool,
) -> ir.Value:
    """`stored` has the modules' matrices if they are quantized, all in one way."""
    graph, sizes = net.graph, list(modules.values())
    biases = []
    if bias:
        biases = [graph.weight(*_joined(net, list(modules), "bias", [(n,) for n in sizes], axis=0))]
    matrices = [matrix for matrix in stored if matrix]
    if matrices:
        product = _stored_product(net, x, "+".join(modules), joined_matrices(matrices))
    else:
        shapes = [(width, size) if transposed else (size, width) for size in sizes]
        name, shape, read = _joined(net, list(modules), "weight", shapes, axis=int(transposed))
        if not net.target.quantization:
            matrix = graph.weight(name, shape, read)
            return graph.op("Gemm", x, matrix, *biases, transB=int(not transposed))
        by_rows = (lambda: read().T) if transposed else read
        kind = net.target.quantization
        product = quantized_product(graph, x, name, (sum(sizes), width), by_rows, kind)
    return graph.op("Add", product, *biases) if bias else product


def _stored_product(net: Network, x: ir.Value, name: str, matrix: QuantizedMatrix) -> ir.Value:
    """The product with a matrix that the checkpoint stores quantized."""
    if not is_expanded(matrix.scheme.bits, net.target):
        return matrix_product(net.graph, x, name, matrix)
    expanded = net.graph.weight(f"{name}.weight", matrix.shape, matrix.dequantized())
    return net.graph.op("Gemm", x, expanded, transB=1)


def _joined(
    net: Network, modules: Sequence[str], suffix: str, shapes: Sequence[tuple[int, ...]], axis: int
) -> tuple[str, list[int], Callable[[], NDArray[Any]]]:
    """The name, shape and reader of these modules' tensors, side by side."""
    names = [net.stored(f"{module}.{suffix}") for module in modules]
    for name, shape in zip(names, shapes, strict=True):
        net.weights.claim(name, shape)
    joined = list(shapes[0])
    joined[axis] = sum(shape[axis] for shape in shapes)
    if axis == 0:
        return "+".join(names), joined, stacked(map(net.weights.rows, names))
    read = net.weights.read
    return "+".join(names), joined, lambda: np.concatenate([*map(read, names)], axis)
