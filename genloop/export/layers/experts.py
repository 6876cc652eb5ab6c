"""A mixture of experts: a router chooses a few gated MLPs for each token, and only those run."""

from dataclasses import dataclass

import onnx_ir as ir

from genloop.export.experts.layouts import find_experts
from genloop.export.experts.operator import experts_node
from genloop.export.experts.stacks import Stack
from genloop.export.layers.mlp import gated_mlp
from genloop.export.lora.sites import mark
from genloop.export.network import Network
from genloop.export.refusals import refuse
from genloop.export.standard_attention import refuse_standard_graph


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    chosen: int
    """How many experts a token goes through."""
    size: int
    """An expert's inner size."""
    renormalize: bool = True
    """Whether the chosen experts' probabilities are scaled to add up to one."""
    shared_size: int | None = None
    """The inner size of a further expert that every token goes through."""
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """The names of an expert's modules, in a checkpoint that stores each expert apart."""


def mixture_of_experts(net: Network, x: ir.Value, module: str, spec: ExpertsSpec) -> ir.Value:
    """The block of Mixtral and Qwen, whose parts are `gate`, `experts` and `shared_expert`."""
    if net.decoder.activation != "silu":
        refuse("hidden_act", net.decoder.activation, "silu in experts")
    logits = router(net, x, f"{module}.gate", spec.count)
    stacks = find_experts(net, f"{module}.experts", spec.count, spec.size, spec.parts)
    routed = chosen_experts(net, x, logits, spec, stacks)
    if not spec.shared_size:
        return routed
    shared = gated_mlp(net, x, f"{module}.shared_expert", spec.shared_size)
    share = net.graph.op("Sigmoid", router(net, x, f"{module}.shared_expert_gate", 1))
    return net.graph.op("Add", routed, net.graph.op("Mul", shared, share))


def router(net: Network, x: ir.Value, module: str, count: int, *, bias: bool = False) -> ir.Value:
    """A logit for each expert. It is never quantized: a small error would change the choice."""
    matrix = net.tensor(f"{module}.weight", count, net.decoder.hidden)
    biases = [net.tensor(f"{module}.bias", count)] if bias else []
    logits = net.graph.op("Gemm", x, matrix, *biases, transB=1)
    return mark(logits, x, net.decoder.hidden, {module: count})


def chosen_experts(
    net: Network,
    x: ir.Value,
    logits: ir.Value,
    spec: ExpertsSpec,
    stacks: tuple[Stack, Stack],
    biases: tuple[ir.Value | None, ir.Value | None] = (None, None),
    **activation: float,
) -> ir.Value:
    """`activation` has the operator's attributes for a SwiGLU other than the usual one."""
    if net.target.standard:
        refuse_standard_graph("experts")
    if not 1 <= spec.chosen <= spec.count:
        refuse("num_experts_per_tok", spec.chosen, f"1 to {spec.count}, the number of experts")
    weights_each = sum(rows * width for _, rows, width in (stack.shape for stack in stacks))
    net.weights.count_as_idle((spec.count - spec.chosen) * weights_each)
    return experts_node(
        net,
        x,
        logits,
        stacks,
        biases,
        k=spec.chosen,
        normalize_routing_weights=int(spec.renormalize),
        activation_type="swiglu",
        swiglu_fusion=1,  # The gate's and the up projection's rows are interleaved.
        **{"activation_alpha": 1.0, "activation_beta": 0.0} | activation,
    )
