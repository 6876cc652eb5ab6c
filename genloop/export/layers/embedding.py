"""The two ends of a model: from ids to vectors, and from vectors to logits."""

import onnx_ir as ir

from genloop.export.layers.linear import head_product
from genloop.export.network import Network


def embedding(net: Network) -> ir.Value:
    table = net.tensor(net.embedding_name, net.decoder.vocabulary, net.decoder.hidden)
    return net.graph.op("Gather", table, net.attention.input_ids())


def position_embedding(net: Network, module: str) -> ir.Value:
    table = net.tensor(f"{module}.weight", net.decoder.context, net.decoder.hidden)
    return net.graph.op("Gather", table, net.attention.positions())


def head(net: Network, x: ir.Value, softcap: float | None = None) -> ir.Value:
    """The logits of the tokens that want them."""
    logits = head_product(net, net.attention.wanted(x))
    return net.operators.softcap(logits, softcap) if softcap else logits
