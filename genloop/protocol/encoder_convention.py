"""Works out how to call an encoder, and which of its decoder's inputs come from it."""

import math
from dataclasses import dataclass

from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import FRAMES_PER_TOKEN, Callee
from genloop.protocol.tensor import Signature
from genloop.protocol.tensor_set import FLOAT_BYTES, INTEGERS, MASK_TYPES, TensorSet

_HIDDEN_STATES = "encoder_hidden_states"
_CROSS_PAST = "past_key_values."


@dataclass(frozen=True, kw_only=True)
class EncoderConvention:
    inputs: Signature
    source: str
    """The input for token ids, or for the features of audio."""
    mask: str | None
    audio_features: tuple[int, int] | None
    max_batch: int | None
    outputs: dict[str, str]
    """For each of these inputs of the decoder, the output of the encoder that goes there."""
    from_first_call: dict[str, str]
    """optimum's merged decoder computes the keys and values of cross-attention in a sequence's
    first call. This has the output for each input that takes them in later calls."""
    decoder_mask: str | None
    """The decoder's input that says which of the encoder's tokens are not padding."""

    def bytes_per_stream(self, decoder_inputs: Signature, context: int) -> int:
        tokens = self.audio_features[1] // FRAMES_PER_TOKEN if self.audio_features else context
        total = 0
        for name in (*self.outputs, *self.from_first_call):
            dtype, dims = decoder_inputs[name]
            sizes = (*dims[1:-2], dims[-1])  # The last but one is the number of tokens.
            total += tokens * FLOAT_BYTES[dtype] * math.prod(size for size in sizes if size > 0)
        return total


def detect_encoder(
    encoder: Callee | None, decoder_inputs: TensorSet, decoder_outputs: TensorSet
) -> EncoderConvention | None:
    """Take the decoder's tensors that have to do with the encoder out of the two sets."""
    crossing = [name for name in decoder_inputs.remaining if _is_from_encoder(name)]
    if not encoder:
        if crossing:
            raise SetupError(
                f"{decoder_inputs.model} takes {crossing[0]}, and so needs an encoder. Give "
                "`genloop attach` --encoder, or keep encoder_model.onnx beside the file."
            )
        return None
    name = f"{decoder_inputs.model}'s encoder"
    inputs = TensorSet(name, "input", encoder.inputs)
    outputs = TensorSet(name, "output", encoder.outputs)
    mask = inputs.take(None, "attention_mask")
    if len(inputs.remaining) != 1:
        inputs.refuse("token ids or audio features, and a mask", inputs.remaining)
    [source] = inputs.remaining
    if mask:
        inputs.check(mask, MASK_TYPES, ranks=[2], shape="[batch, tokens]")
    decoder_mask = decoder_inputs.take(None, "encoder_attention_mask")
    from_encoder, from_first_call = {}, {}
    for each in crossing:
        decoder_inputs.take(each)
        shapes = "[batch, tokens, hidden] or [batch, heads, tokens, head size]"
        decoder_inputs.check(each, tuple(FLOAT_BYTES), ranks=[3, 4], shape=shapes)
        present = each.replace(_CROSS_PAST, "present.")
        if each == _HIDDEN_STATES:
            from_encoder[each] = _hidden_states(outputs)
        elif present in outputs.tensors:
            from_encoder[each] = present
        elif present in decoder_outputs.tensors and "use_cache_branch" in decoder_inputs.tensors:
            from_first_call[each] = present
            decoder_outputs.take(present)
        else:
            raise SetupError(
                f"{decoder_inputs.model} takes {each}, which neither it nor the encoder returns. "
                "Of optimum's files, use decoder_model_merged.onnx or decoder_model.onnx."
            )
    if not from_encoder:
        decoder_inputs.refuse(f"an input named {_HIDDEN_STATES}", decoder_inputs.remaining)
    batch = inputs.tensors[source].dims[0]
    return EncoderConvention(
        inputs=inputs.tensors,
        source=source,
        mask=mask,
        audio_features=_audio_features(inputs, source, encoder),
        max_batch=batch if batch > 0 else encoder.max_batch,
        outputs=from_encoder,
        from_first_call=from_first_call,
        decoder_mask=decoder_mask,
    )


def _is_from_encoder(name: str) -> bool:
    return name == _HIDDEN_STATES or (name.startswith(_CROSS_PAST) and ".encoder." in name)


def _hidden_states(outputs: TensorSet) -> str:
    name = outputs.take(None, "last_hidden_state", _HIDDEN_STATES, "hidden_states")
    if not name and len(outputs.remaining) != 1:
        outputs.refuse("an output named last_hidden_state", outputs.remaining)
    return name or outputs.remaining.pop()


def _audio_features(inputs: TensorSet, source: str, encoder: Callee) -> tuple[int, int] | None:
    if inputs.tensors[source].dtype in INTEGERS:
        inputs.check(source, INTEGERS, ranks=[2], shape="[batch, tokens]")
        return None
    shape = "[batch, mel bins, frames] of a Whisper model"
    inputs.check(source, tuple(FLOAT_BYTES), ranks=[3], shape=shape)
    if not encoder.audio_features:
        inputs.refuse(f"token ids, or the {shape}", [source])
    return encoder.audio_features
