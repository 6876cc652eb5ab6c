"""A Llama checkpoint as the fp16 file that onnxruntime-genai's builder makes of it for CUDA.

It has the builder's operators, inputs and names, for a host on which the builder is not installed.
"""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.export.checkpoint import read_decoder
from genloop.export.weights import Weights
from genloop.repository.source import tokenizer_files

_CONTRIB = "com.microsoft"
_HALF, _LONG = ir.DataType.FLOAT16, ir.DataType.INT64
_STRIP = 64


def write_genai_file(checkpoint: Path, folder: Path) -> Path:
    """Write model.onnx, its weights and the tokenizer into `folder`, and return the file."""
    folder.mkdir(parents=True, exist_ok=True)
    writer = _Writer(checkpoint)
    model = ir.Model(writer.build(), ir_version=10, producer_name="genloop-benchmark")
    ir.save(model, folder / "model.onnx", external_data="model.onnx.data")
    for path in tokenizer_files(checkpoint):
        shutil.copyfile(path, folder / path.name)
    decoder = {"filename": "model.onnx", "head_size": writer.decoder.head_size}
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))
    return folder / "model.onnx"


class _Writer:
    def __init__(self, checkpoint: Path) -> None:
        self.decoder = decoder = read_decoder(checkpoint)
        if decoder.config.model_type not in ("llama", "mistral") or decoder.biased:
            raise ValueError(f"{checkpoint} is not a Llama without biases.")
        self._weights = Weights(checkpoint, decoder.weights_file)
        opsets = {"": 22, _CONTRIB: 1}
        self._graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name="main_graph")

    def build(self) -> ir.Graph:
        decoder, embedding = self.decoder, "model.embed_tokens.weight"
        ids = self._input("input_ids", _LONG, ["batch_size", "sequence_length"])
        mask = self._input("attention_mask", _LONG, ["batch_size", "total_sequence_length"])
        shared = [*self._lengths(mask), *self._rotary()]
        table = self._weight(
            embedding, [decoder.vocabulary, decoder.hidden], lambda: self._weights.read(embedding)
        )
        stream, update = self._op("Gather", table, ids), None
        for index in range(len(decoder.windows)):
            layer = f"model.layers.{index}"
            x, stream = self._norm(f"{layer}.input_layernorm", stream, update)
            update = self._attention(index, x, shared)
            x, stream = self._norm(f"{layer}.post_attention_layernorm", stream, update)
            update = self._mlp(f"{layer}.mlp", x)
        x, _ = self._norm("model.norm", stream, update)
        head = "lm_head" if "lm_head.weight" in self._weights else "model.embed_tokens"
        logits = self._matmul(x, "lm_head", [head], decoder.hidden, decoder.vocabulary)
        self._output("logits", logits, ["batch_size", "sequence_length", decoder.vocabulary])
        return self._graph

    def _lengths(self, mask: ir.Value) -> list[ir.Value]:
        ones = self._constant(ir.tensor([1], _LONG, name="ones"))
        one = self._constant(ir.tensor(1, _LONG, name="one"))
        last = self._op("Sub", self._op("ReduceSum", mask, ones, keepdims=0), ones)
        total = self._op("Gather", self._op("Shape", mask), one)
        return [self._op("Cast", length, to=int(ir.DataType.INT32)) for length in (last, total)]

    def _rotary(self) -> list[ir.Value]:
        assert self.decoder.rotary is not None
        positions = np.arange(self.decoder.context, dtype=np.float32)
        angles = np.outer(positions, np.float32(self.decoder.rotary.frequencies))
        cos = self._weight("cos_cache", angles.shape, lambda: np.cos(angles))
        return [cos, self._weight("sin_cache", angles.shape, lambda: np.sin(angles))]

    def _attention(self, index: int, x: ir.Value, shared: list[ir.Value]) -> ir.Value:
        decoder, layer = self.decoder, f"model.layers.{index}"
        modules = [f"{layer}.self_attn.{part}_proj" for part in "qkv"]
        sizes = decoder.attention(index).qkv_sizes
        qkv = self._matmul(x, f"{layer}.attn.qkv_proj", modules, decoder.hidden, sum(sizes))
        past, total = (
            ["batch_size", decoder.kv_heads, f"{length}_sequence_length", "kv_cache_dim"]
            for length in ("past", "total")
        )
        parts = ("key", "value")
        pasts = [self._input(f"past_key_values.{index}.{part}", _HALF, past) for part in parts]
        attended, *presents = self._ops(
            3,
            "GroupQueryAttention",
            *(qkv, None, None, *pasts, *shared),
            domain=_CONTRIB,
            num_heads=decoder.heads,
            kv_num_heads=decoder.kv_heads,
            scale=decoder.head_size**-0.5,
            local_window_size=decoder.windows[index] or -1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        for part, present in zip(parts, presents, strict=True):
            self._output(f"present.{index}.{part}", present, total)
        modules = [f"{layer}.self_attn.o_proj"]
        return self._matmul(attended, f"{layer}.attn.o_proj", modules, sizes[0], decoder.hidden)

    def _mlp(self, mlp: str, x: ir.Value) -> ir.Value:
        hidden, inner = self.decoder.hidden, self.decoder.mlp
        gate, up = (
            self._matmul(x, name, [name], hidden, inner)
            for name in (f"{mlp}.gate_proj", f"{mlp}.up_proj")
        )
        x = self._op("Mul", self._op("Mul", gate, self._op("Sigmoid", gate)), up)
        return self._matmul(x, f"{mlp}.down_proj", [f"{mlp}.down_proj"], inner, hidden)

    def _norm(
        self, module: str, stream: ir.Value, update: ir.Value | None
    ) -> tuple[ir.Value, ir.Value]:
        name, epsilon = f"{module}.weight", self.decoder.epsilon
        gain = self._weight(name, [self.decoder.hidden], lambda: self._weights.read(name))
        if update is None:
            kind = "SimplifiedLayerNormalization"
            return self._op(kind, stream, gain, epsilon=epsilon, axis=-1, stash_type=1), stream
        kind = "SkipSimplifiedLayerNormalization"
        outputs = self._ops(4, kind, stream, update, gain, domain=_CONTRIB, epsilon=epsilon)
        outputs[1].name = outputs[2].name = ""
        return outputs[0], outputs[3]

    def _matmul(
        self, x: ir.Value, name: str, modules: list[str], rows: int, columns: int
    ) -> ir.Value:
        def read() -> NDArray[Any]:
            stored = np.concatenate([self._weights.read(f"{module}.weight") for module in modules])
            # A transposed copy is many times faster in strips that fit the CPU's cache.
            matrix = np.empty((rows, columns), np.float16)
            for start in range(0, columns, _STRIP):
                matrix[:, start : start + _STRIP] = stored[start : start + _STRIP].T
            return matrix

        return self._op("MatMul", x, self._weight(f"{name}.MatMul.weight", [rows, columns], read))

    def _weight(
        self, name: str, shape: Sequence[int], read: Callable[[], NDArray[Any]]
    ) -> ir.Value:
        def tensor() -> ir.TensorProtocol:
            return ir.Tensor(np.asarray(read(), np.float16), name=name)

        return self._constant(ir.LazyTensor(tensor, _HALF, ir.Shape(shape), name=name))

    def _constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(tensor.name, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _input(self, name: str, dtype: ir.DataType, shape: Sequence[Any]) -> ir.Value:
        self._graph.inputs.append(ir.val(name, dtype, ir.Shape(shape)))
        return self._graph.inputs[-1]

    def _output(self, name: str, value: ir.Value, shape: Sequence[Any]) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(_HALF), ir.Shape(shape)
        self._graph.outputs.append(value)

    def _op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self._ops(1, kind, *inputs, **attributes)[0]

    def _ops(
        self, count: int, kind: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=count)
        self._graph.append(node)
        return node.outputs
