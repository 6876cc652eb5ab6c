"""Runs an encoder once for each request, and keeps what its decoder needs on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from genloop.device.base import Array, Device
from genloop.protocol.convention import Convention
from genloop.protocol.errors import GenerationError
from genloop.protocol.limits import Capacity
from genloop.protocol.step import EncoderInput, NewSequence
from genloop.protocol.tensor import NUMPY_TYPES, Tensor
from genloop.worker.runners.base import Infer
from genloop.worker.runners.columns import Move
from genloop.worker.runners.padded import longest_first, rounded
from genloop.worker.runners.past_cache import PastCache
from genloop.worker.runtime.recurring import RecurringCall

# Attention's scores grow with the square of a row's length, so a call has only this many tokens.
_MAX_TOKENS_PER_CALL = 4096
_MAX_WINDOWS_PER_CALL = 3
_NARROWEST = 32
_PROBE = EncoderInput(-1, [3, 1, 2])


@dataclass(eq=False)
class _Encoding:
    """One request's. Its beams, or its `n` sequences, all use it."""

    key: int
    row: int
    source: EncoderInput | None
    """None once the encoder has run."""
    tokens: int = 0


class Encoder:
    """The decoder's runner asks it for the inputs that come from the encoder."""

    def __init__(
        self, infer: Infer, convention: Convention, capacity: Capacity, device: Device
    ) -> None:
        assert convention.encoder
        self._infer = infer
        self._convention = convention.encoder
        self._decoder_inputs = convention.inputs
        self._capacity = capacity
        self._device = device
        self._outputs = PastCache(device, capacity)
        self._from_first_call = PastCache(device, capacity)
        self._by_slot: dict[int, _Encoding] = {}

    def add(self, inputs: Sequence[EncoderInput], sequences: Sequence[NewSequence]) -> None:
        sources = {source.key: source for source in inputs}
        for sequence in sequences:
            assert sequence.encoder_key is not None
            self._attach(sequence.slot, sources[sequence.encoder_key])

    def add_probe(self, slots: Sequence[int]) -> None:
        """Give these slots a made-up input, so that the decoder can be tried."""
        for slot in slots:
            self._attach(slot, _PROBE)
        self.start_step()

    def release(self, slot: int) -> None:
        self._by_slot.pop(slot, None)

    def start_step(self) -> None:
        """Run the encoder for the requests that are new."""
        new = [each for each in dict.fromkeys(self._by_slot.values()) if each.source]
        for encodings in longest_first(new, _input_length, self._fits):
            self._encode(encodings)

    def shape_of(self, slot: int) -> int:
        """Only the slots for which this is equal can share a call of the decoder."""
        return 0 if self._convention.decoder_mask else self._by_slot[slot].tokens

    def decoder_inputs(self, slots: Sequence[int], is_first_call: bool) -> dict[str, Array]:
        """A row for each slot. The next call overwrites them."""
        encodings = [self._by_slot[slot] for slot in slots]
        convention = self._convention
        width = max(each.tokens for each in encodings)
        if convention.decoder_mask and self._outputs.is_on_gpu:
            width = rounded(max(width, _NARROWEST), 2 * width + _NARROWEST)  # Shapes then repeat.
        moves = [Move(each.row, 0, row, 0, each.tokens) for row, each in enumerate(encodings)]
        inputs = self._outputs.gather(moves, width, encodings)
        for name, tensor in inputs.items():
            if len(self._decoder_inputs[name].dims) == 3:
                inputs[name] = tensor.reshape(len(moves), width, -1)
        if convention.from_first_call and not is_first_call:
            inputs |= self._from_first_call.gather(moves, width, encodings)
        if convention.decoder_mask:
            mask = np.arange(width) < np.array([[each.tokens] for each in encodings])
            name = convention.decoder_mask
            inputs[name] = _cast(mask, self._decoder_inputs[name])
        return inputs

    def note_first_call(self, slots: Sequence[int], outputs: Mapping[str, Array]) -> None:
        """Keep the keys and values of cross-attention, if the decoder has computed them."""
        names = self._convention.from_first_call
        if names:
            rows = {self._by_slot[slot]: row for row, slot in enumerate(slots)}
            moves = [Move(row, 0, each.row, 0, each.tokens) for each, row in rows.items()]
            self._from_first_call.store({name: outputs[names[name]] for name in names}, moves)

    def _attach(self, slot: int, source: EncoderInput) -> None:
        held = self._by_slot.values()
        encoding = next((each for each in held if each.key == source.key), None)
        if not encoding:
            free_rows = set(range(self._capacity.max_streams)) - {each.row for each in held}
            encoding = _Encoding(source.key, min(free_rows), source)
        self._by_slot[slot] = encoding

    def _fits(self, call: list[_Encoding], encoding: _Encoding) -> bool:
        convention, width = self._convention, _input_length(call[0])
        if len(call) == convention.max_batch:
            return False
        if convention.audio_features:
            return len(call) < _MAX_WINDOWS_PER_CALL
        can_pad = bool(convention.mask) or _input_length(encoding) == width
        return can_pad and (len(call) + 1) * width <= _MAX_TOKENS_PER_CALL

    def _encode(self, encodings: list[_Encoding]) -> None:
        convention = self._convention
        inputs = self._encoder_inputs([each.source for each in encodings if each.source])
        outputs = self._infer(RecurringCall(inputs) if convention.audio_features else inputs)
        tensors = {name: _with_heads(outputs[own]) for name, own in convention.outputs.items()}
        shapes = {(tensor.shape[0], tensor.shape[2]) for tensor in tensors.values()}
        width = shapes.copy().pop()[1] if convention.audio_features else _input_length(encodings[0])
        if shapes != {(len(encodings), width)}:
            raise GenerationError(
                f"the encoder returned (rows, tokens) of {shapes} for {len(encodings)} rows of "
                f"{width} tokens"
            )
        for each in encodings:
            each.tokens = width if convention.audio_features else _input_length(each)
            each.source = None
        moves = [Move(row, 0, each.row, 0, each.tokens) for row, each in enumerate(encodings)]
        self._outputs.store(tensors, moves)

    def _encoder_inputs(self, sources: list[EncoderInput]) -> dict[str, Array]:
        convention = self._convention
        if convention.audio_features:
            # They are narrowed on the device, since NumPy is slow at fp16.
            values = self._device.zeros((len(sources), *convention.audio_features), np.float32)
            for row, source in zip(values, sources, strict=True):
                if source.features:  # A probe has none.
                    features = np.frombuffer(source.features, np.float32)
                    self._device.write(row, features.reshape(row.shape))
            mask = np.ones((len(sources), values.shape[2]), np.bool_)
        else:
            lengths = np.array([len(source.ids) for source in sources])
            mask = np.arange(lengths.max()) < lengths[:, None]
            values = np.zeros(mask.shape, np.int64)
            values[mask] = np.concatenate([source.ids for source in sources])
        named = {convention.source: values, convention.mask: mask}
        return {name: _cast(named[name], tensor) for name, tensor in convention.inputs.items()}


def _input_length(encoding: _Encoding) -> int:
    return len(encoding.source.ids) if encoding.source else 0


def _with_heads(tensor: Array) -> Array:
    """Hidden states are kept as if they were the keys of one large head."""
    return tensor[:, None] if tensor.ndim == 3 else tensor


def _cast(array: Array, tensor: Tensor) -> Array:
    """NumPy lacks BF16, for which a BLS call narrows FP32."""
    return array.astype(NUMPY_TYPES.get(tensor.dtype, np.float32), copy=False)
