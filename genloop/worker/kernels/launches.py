"""The kernel launches of one step: an embedding, usually five for each layer, and the head."""

import itertools
from typing import Literal, NamedTuple

import numpy as np

from genloop.device.base import Array, Device
from genloop.protocol.limits import Capacity
from genloop.worker.kernels import attention
from genloop.worker.kernels.decoder import BITS, Activation, Decoder, Layer, Linear, Lora, Tensors
from genloop.worker.kernels.source import decoder_macros, kernel_source
from genloop.worker.kernels.tiling import choose_tiling

Ending = Literal["QKV", "GATED", "RESIDUAL", "UPDATE", "LOGITS"]
Staged = tuple[Array | None, int]
"""A product's input, and how many of that product's weights a thread loads at once."""

PLACE_FIELDS = 4
"""The integers of a `Place` that come before its blocks."""
_EMBED_THREADS = 256
_POST_NORM_THREADS = 512
_LORA_THREADS = 512


class Launch(NamedTuple):
    name: str
    source: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: tuple[Array | int | None, ...]


class StepLaunches:
    """Owns the buffers between the kernels, for batches of up to `max_tokens`."""

    def __init__(
        self,
        decoder: Decoder,
        tensors: Tensors,
        logits: Array,
        capacity: Capacity,
        max_tokens: int,
        device: Device,
        multiprocessors: int,
    ) -> None:
        self._decoder = decoder
        self._tensors = tensors
        self._logits = logits
        self._max_tokens = max_tokens
        self._device = device
        self._multiprocessors = multiprocessors
        self._block_size = capacity.block_size
        self._max_blocks = -(-capacity.max_context // capacity.block_size)
        self._norms = 2 * len(decoder.layers) + 1
        self._places = device.zeros((max_tokens, PLACE_FIELDS + self._max_blocks), np.int32)
        self._stream = device.zeros((max_tokens, decoder.hidden), np.float32)
        self._squares = device.zeros((self._norms + 1, max_tokens), np.float64)
        widest = max(layer.qkv.outputs for layer in decoder.layers)
        self._update = device.zeros((max_tokens, decoder.hidden), np.float32)
        self._qkv = device.zeros((max_tokens, widest), np.float32)
        # Attention has at most this many blocks when it splits, each with up to 1,024 channels.
        self._split_results = device.zeros((2 * multiprocessors, 1024, 4), np.float32)
        self._arrivals = device.zeros((multiprocessors,), np.int32)
        self._staged: dict[tuple[str, int, int], Array] = {}

    def first(self, tokens: int, ids: Array, host_places: Array, place_width: int) -> Launch:
        """The only launch whose arguments change from step to step."""
        decoder, layer = self._decoder, self._decoder.layers[0]
        source = self._source("embed", VOCABULARY=decoder.head.outputs, NORMS=self._norms)
        arguments = (
            *(ids, host_places, place_width, self._places),
            *self._named(decoder.embedding, decoder.embedding_scale, layer.attention_gain),
            *(self._stream, self._squares, *self._input_of(layer.qkv, "QKV")),
        )
        return Launch("embed", source, (tokens, 1, 1), _EMBED_THREADS, 0, arguments)

    def rest(self, tokens: int) -> list[Launch]:
        decoder = self._decoder
        launches = []
        for index, (layer, after) in enumerate(itertools.pairwise([*decoder.layers, None])):
            assert layer
            before_attention, before_mlp = self._squares[2 * index + 1 : 2 * index + 3]
            mlp_input = self._input_of(layer.gate_and_value, "GATED")
            gated = self._input_of(layer.mlp_out, "RESIDUAL")
            if after:
                next_gain, next_input = after.attention_gain, self._input_of(after.qkv, "QKV")
            else:
                next_gain, next_input = decoder.final_gain, self._input_of(decoder.head, "LOGITS")
            launches += self._product(tokens, layer.qkv, "QKV", before_attention, self._qkv)
            launches.append(self._attention(tokens, layer))
            launches += self._add_to_stream(
                tokens,
                layer.attention_out,
                layer.post_attention_gain,
                before_attention,
                mlp_input,
                layer.mlp_gain,
            )
            launches += self._product(
                tokens,
                layer.gate_and_value,
                "GATED",
                before_mlp,
                None,
                gated,
                activation=layer.activation,
            )
            launches += self._add_to_stream(
                tokens, layer.mlp_out, layer.post_mlp_gain, before_mlp, next_input, next_gain
            )
        return launches + self._product(
            tokens, decoder.head, "LOGITS", self._squares[-1], self._logits
        )

    def _add_to_stream(
        self,
        tokens: int,
        linear: Linear,
        post_gain: str,
        squares: Array,
        next_input: Staged,
        next_gain: str,
    ) -> list[Launch]:
        if not post_gain:
            return self._product(
                tokens, linear, "RESIDUAL", squares, self._stream, next_input, next_gain
            )
        gain, gain_after = self._named(post_gain, next_gain)
        arguments = (self._update, gain, self._stream, squares, gain_after, *next_input)
        source = self._source("post_norm")
        norm = Launch("post_norm", source, (tokens, 1, 1), _POST_NORM_THREADS, 0, arguments)
        return [*self._product(tokens, linear, "UPDATE", squares, self._update), norm]

    def _product(
        self,
        tokens: int,
        linear: Linear,
        ending: Ending,
        squares: Array,
        output: Array | None,
        next_input: Staged = (None, 0),
        next_gain: str = "",
        activation: Activation = "silu",
    ) -> list[Launch]:
        """The product, after the first half of its LoRA update if it has one."""
        tiling = choose_tiling(linear, self._max_tokens, self._multiprocessors)
        lora = linear.lora
        source = self._source(
            "formats",
            "product",
            ENDING=ending,
            INPUTS=linear.inputs,
            OUTPUTS=linear.outputs // (2 if ending == "GATED" else 1),
            BITS=BITS[linear.format],
            FP8=int(linear.format == "fp8"),
            GROUP=linear.group or linear.inputs,
            ZERO_POINTS=int(bool(linear.zero_points)),
            RANK=lora.rank if lora else 0,
            GELU=int(activation == "gelu_tanh"),
            **{name.upper(): value for name, value in tiling._asdict().items()},
        )
        staged, _ = self._input_of(linear, "RESIDUAL" if ending == "UPDATE" else ending)
        launches: list[Launch] = []
        lora_b = lora_input = None
        if lora:
            lora_b, lora_input = self._tensors[lora.b], self._staging("LORA", lora.rank, 8)
            launches.append(self._lora(tokens, lora, linear.inputs, staged, lora_input))
        arguments = (
            *self._named(linear.weights, linear.scales, linear.zero_points, linear.bias),
            *(staged, lora_b, lora_input, tokens, squares, output, self._places),
            *(self._tensors[next_gain], *next_input),
        )
        grid = (-(-linear.outputs // tiling.rows), 1, 1)
        shared_bytes = tiling.shared_bytes(self._max_tokens)
        return [*launches, Launch("product", source, grid, tiling.threads, shared_bytes, arguments)]

    def _lora(self, tokens: int, lora: Lora, inputs: int, staged: Array, result: Array) -> Launch:
        source = self._source("lora", INPUTS=inputs, RANK=lora.rank)
        arguments = (*self._named(lora.a, lora.own_ranks), staged, tokens, self._places, result)
        grid = (lora.rank // 16, -(-tokens // 8), 1)
        return Launch("lora", source, grid, _LORA_THREADS, 0, arguments)

    def _attention(self, tokens: int, layer: Layer) -> Launch:
        sizes = layer.attention
        tiling = attention.choose_tiling(sizes, is_large_step=False)
        source = self._source("attention", **attention.macros(sizes, self._block_size, tiling))
        groups = attention.head_groups(sizes)
        # As many splits as fill the GPU once.
        places = tiling.blocks_per_sm * self._multiprocessors
        splits = min(max(places // (groups * tokens), 1), attention.MAX_SPLITS)
        arguments = (
            *(self._qkv, *attention.layer_arguments(layer, self._tensors), self._places),
            *(self._split_results, self._arrivals),
            *self._input_of(layer.attention_out, "RESIDUAL"),
        )
        return Launch("attention", source, (splits, groups, tokens), tiling.threads, 0, arguments)

    def _input_of(self, linear: Linear, ending: Ending) -> Staged:
        per_load = linear.weights_per_load
        return self._staging(ending, linear.inputs, per_load), per_load

    def _staging(self, use: str, inputs: int, per_load: int) -> Array:
        """Products of one kind and shape share a buffer, so its padding stays 0."""
        key = (use, inputs, per_load)
        if key not in self._staged:
            columns = inputs + -inputs % (4 * per_load)
            self._staged[key] = self._device.zeros((self._max_tokens * columns,), np.uint16)
        return self._staged[key]

    def _named(self, *names: str) -> list[Array | None]:
        return [self._tensors[name] for name in names]

    def _source(self, *files: str, **macros: object) -> str:
        sizes = {"TOKENS": self._max_tokens, "MAX_BLOCKS": self._max_blocks}
        shared = decoder_macros(self._decoder) | sizes
        return kernel_source(("activations", *files), **shared, **macros)
