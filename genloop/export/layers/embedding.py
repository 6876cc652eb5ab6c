"""The two ends of a model: from ids to vectors, and from vectors to logits."""

import onnx_ir as ir

from genloop.export.layers.linear import head_product
from genloop.export.lora.sites import HEAD, mark
from genloop.export.network import Network
from genloop.export.rows import as_fp32


def embedding(net: Network, scale: float = 1) -> ir.Value:
    """A `scale` is folded into the table, which a tied head then cannot share."""
    name, shape = net.embedding_name, (net.decoder.vocabulary, net.decoder.hidden)
    if scale == 1:
        table = net.tensor(name, *shape)
    else:
        net.weights.claim(name, shape)
        scaled = net.weights.rows(name).map(lambda rows: as_fp32(rows) * scale)
        table = net.graph.weight(f"{name}.scaled", shape, scaled)
    ids, modules = net.attention.input_ids(), {net.decoder.embedding: net.decoder.hidden}
    vectors = net.graph.op("Gather", table, ids)
    return mark(vectors, ids, net.decoder.vocabulary, modules, "embedding", scale)


def position_embedding(net: Network, module: str) -> ir.Value:
    table = net.tensor(f"{module}.weight", net.decoder.context, net.decoder.hidden)
    return net.graph.op("Gather", table, net.attention.positions())


def head(net: Network, x: ir.Value, softcap: float | None = None) -> ir.Value:
    """The logits of the tokens that want them."""
    wanted = net.attention.wanted(x)
    logits = head_product(net, wanted)
    mark(logits, wanted, net.decoder.hidden, {HEAD: net.decoder.vocabulary}, "head")
    return net.operators.softcap(logits, softcap) if softcap else logits
