"""The step graph: packed token ids in, logits for chosen positions out."""

import logging
import re
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from genloop.export.attention import Attention, PagedAttention, RowAttention
from genloop.export.builder import Builder
from genloop.export.cross_attention import DecoderAttention, EncoderAttention
from genloop.export.decoder import Decoder
from genloop.export.network import Network, stored_name
from genloop.export.operators import CudaOperators, FusedOperators, Operators, StandardOperators
from genloop.export.quantized.reading import PACKED_PARTS
from genloop.export.saving import Progress
from genloop.export.standard_attention import StandardAttention
from genloop.export.state import RecurrentState
from genloop.export.weights import Weights
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import ENCODER_FILE, Precision, StepManifest, Target

_log = logging.getLogger(__name__)

TOWERS = re.compile(
    r"(model\.)?(vision_tower|visual|audio_tower|multi_modal_projector"
    r"|embed_vision|embed_audio|vision_embedder)\."
)


class StepGraph:
    """Builds the graph, checking every tensor's name and shape before any matrix is read."""

    def __init__(self, decoder: Decoder, weights: Weights, target: Target) -> None:
        if decoder.encoder and not target.has_encoder:
            raise SetupError(
                "An encoder-decoder model cannot be a draft model, or the base of a LoRA adapter."
            )
        self._decoder = decoder
        self._weights = weights
        if weights.format:
            weights.format.check_target(target)
            weights.format.warn_if_expanded(target)
        self._embedding_name, self._head_name = self._embedding_and_head()
        self.manifest = StepManifest(
            device=target.device,
            precision=target.precision or self._natural_precision(target),
            backend=target.backend,
            quantization=target.quantization,
            parameters=0,  # Counted below, once the graph has claimed its tensors.
            layers=decoder.layers,
            kv_heads=decoder.kv_heads,
            head_size=decoder.head_size,
            vocabulary=decoder.vocabulary,
            context=decoder.context,
        )
        if decoder.overflows_fp16 and self.manifest.precision == "fp16":
            remedy = "Give --dtype fp32" if target.has_encoder else "Leave out --dtype"
            _log.warning("Models of this family often overflow fp16. %s.", remedy)
        self._encoder_graph = (
            self._build_encoder(decoder.encoder, target) if decoder.encoder else None
        )
        self._graph = Builder(self.manifest.precision, target.standard)
        net = self._build(target)
        states = tuple(net.state.tensors)
        self.manifest = replace(self.manifest, parameters=weights.count, state_tensors=states)
        caches = tuple(net.attention.caches)
        if not target.standard and caches != self.manifest.caches:
            self.manifest = replace(self.manifest, cache_tensors=caches)
        if weights.ignore(TOWERS):
            _log.warning("Only the checkpoint's text model is served. It takes no images or audio.")
        weights.warn_of_unclaimed()

    def save(self, folder: Path, progress: Progress = lambda _: None) -> None:
        self._graph.save(folder, progress)
        if self._encoder_graph:
            (folder / ENCODER_FILE).parent.mkdir()
            self._encoder_graph.save((folder / ENCODER_FILE).parent, progress)

    def _embedding_and_head(self) -> tuple[str, str]:
        """The stored names of the two matrices, tied as transformers ties them."""
        decoder, weights = self._decoder, self._weights
        embedding = self._stored_embedding(decoder)
        head = self._stored(f"{decoder.head}.weight")
        if any(self._stored(f"lm_head.{part}") in weights for part in PACKED_PARTS):
            return embedding, head
        if head not in weights:
            if not decoder.tied and embedding in weights:
                raise SetupError(
                    f"The checkpoint lacks the tensor {head}. If the embedding is also its "
                    "head, set tie_word_embeddings to true in config.json."
                )
            return embedding, embedding
        if not decoder.tied:
            return embedding, head
        if embedding not in weights:
            return head, head
        # Where both are stored and they differ, the weights overrule the config.
        weights.claim(embedding, (decoder.vocabulary, decoder.hidden))
        is_duplicate = weights.drop_if_duplicate(head, embedding)
        return embedding, embedding if is_duplicate else head

    def _stored_embedding(self, half: Decoder) -> str:
        modules = (half.embedding, *half.embedding_aliases)
        own, *aliases = (self._stored(f"{module}.weight") for module in modules)
        for alias in aliases:
            self._weights.leave_out(alias)
        return next((name for name in (own, *aliases) if name in self._weights), own)

    def _stored(self, name: str) -> str:
        return stored_name(name, self._decoder, self._weights)

    def _natural_precision(self, target: Target) -> Precision:
        if target.device == "cpu":
            return "fp32"
        if self._decoder.overflows_fp16:
            return "fp32" if target.standard else "bf16"
        # A model trained in bf16 may have activations that overflow fp16. As in transformers,
        # the config's dtype counts for more than the type that the weights are stored in.
        if self._decoder.dtype in ("bfloat16", "float16"):
            is_bf16 = self._decoder.dtype == "bfloat16"
        else:
            is_bf16 = self._weights.dtype(self._embedding_name) == "BF16"
        return "bf16" if is_bf16 and not target.standard else "fp16"

    def _network(
        self, half: Decoder, graph: Builder, target: Target, attention_kind: type[Attention]
    ) -> Network:
        operators = _implementations(target)[0](graph, half)
        is_decoder = half is self._decoder
        return Network(
            decoder=half,
            weights=self._weights,
            target=target,
            graph=graph,
            operators=operators,
            attention=attention_kind(graph, half, operators),
            state=RecurrentState(graph, self.manifest.precision),
            embedding_name=self._embedding_name if is_decoder else self._stored_embedding(half),
            head_name=self._head_name,
        )

    def _build_encoder(self, encoder: Decoder, target: Target) -> Builder:
        graph = Builder(self.manifest.precision, standard=True)
        encoder.forward(self._network(encoder, graph, target, EncoderAttention))
        return graph

    def _build(self, target: Target) -> Network:
        graph, decoder = self._graph, self._decoder
        net = self._network(decoder, graph, target, _implementations(target)[1])
        logits, logits_type = decoder.forward(net), graph.float_type
        if logits_type == ir.DataType.BFLOAT16:
            # CuPy 13 has no bf16, and fp16 holds a bf16 logit's value.
            logits_type = ir.DataType.FLOAT16
            logits = graph.op("Cast", logits, to=int(logits_type))
        graph.output("logits", logits, ["logit_count", decoder.vocabulary], logits_type)
        return net


def _implementations(target: Target) -> tuple[type[Operators], type[Attention]]:
    if target.has_encoder:
        return FusedOperators, DecoderAttention
    if target.standard:
        return StandardOperators, StandardAttention
    if target.device == "cuda":
        return CudaOperators, PagedAttention
    return FusedOperators, RowAttention
