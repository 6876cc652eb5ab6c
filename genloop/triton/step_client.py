"""BLS calls to the step model that one of a generation model's parameters names."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from genloop.device.arrays import is_on_gpu
from genloop.device.base import Array
from genloop.protocol.errors import CacheLostError, ModelError, SetupError, UnavailableError, untag
from genloop.protocol.lease import new_holder
from genloop.protocol.report import Traffic
from genloop.triton.bls import Model, Outputs
from genloop.triton.instance import Instance

_clients_of: Counter[str] = Counter()
"""How many clients this process has made for each step model."""
_SHARING = (
    "Several models can share one cache through a generation model that has --frontends 2 or "
    "more: give Generator that model's name."
)


class StepClient:
    """Every call carries the name of this replica, which genloop's own step model checks against
    that of whoever has claimed its cache."""

    def __init__(self, instance: Instance, parameter: str, host_outputs: bool) -> None:
        names = [name.strip() for name in instance.parameters.get(parameter, "").split(",")]
        if len(names) != instance.replicas or not all(names):
            raise SetupError(
                f"{instance.name} must have exactly one instance for each name in its parameter "
                f"{parameter}, and it has {instance.replicas} for {','.join(names) or 'none'}."
            )
        self.name = names[instance.replica]
        self.folder: Path = instance.repository / self.name / "1"
        self.stale_reason = ""
        """Empty, unless the step model has changed so much that the engine must start afresh."""
        self.last_call: list[Traffic] = []
        # Two Generators in one model must not pass for one, or each would take the other's cache.
        _clients_of[self.name] += 1
        suffix = f"#{_clients_of[self.name]}" if _clients_of[self.name] > 1 else ""
        self._holder = new_holder(f"{instance.name}/{instance.replica}{suffix}")
        self._host_outputs = host_outputs
        self._claimed: tuple[str, bytes] | None = None

    def claim(self, output: str) -> bytes:
        """Take over the step model's cache. Returns the JSON with which it describes itself."""
        try:
            description = self._describe(output)
        except ModelError as error:
            if isinstance(untag(str(error)), SetupError):  # Another model has the cache.
                raise ModelError(f"{error} {_SHARING}", self.name) from error
            raise
        self._claimed = output, description
        self.stale_reason = ""
        return description

    def call(self, inputs: Mapping[str, object], outputs: Sequence[str]) -> Outputs:
        """Raises CacheLostError if the step model has been reloaded with the same limits."""
        if self.stale_reason:
            raise UnavailableError(self.stale_reason)
        try:
            return self._model(outputs).blocking(inputs)
        except ModelError as error:
            cause = untag(str(error)) if self._claimed else None
            if isinstance(cause, CacheLostError) and self._claim_again():
                raise cause from error
            if isinstance(cause, CacheLostError | UnavailableError):
                self.stale_reason = f"{self.name} or its caller has been replaced; ask again"
                raise UnavailableError(self.stale_reason) from error
            raise

    def note_traffic(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        """Record a call's tensors, for `genloop doctor`."""
        self.last_call = [
            Traffic(name, arrays is inputs, is_on_gpu(array), array.nbytes)
            for arrays in (inputs, outputs)
            for name, array in arrays.items()
        ]

    def _describe(self, output: str) -> bytes:
        return bytes(self._model([output]).blocking(describe=np.array([True]))[output][0])

    def _claim_again(self) -> bool:
        """Whether the step model is ours again, and can hold what it could before."""
        assert self._claimed
        output, description = self._claimed
        with contextlib.suppress(ModelError):
            return self._describe(output) == description
        return False

    def _model(self, outputs: Sequence[str]) -> Model:
        return _NamedCaller(self._holder, self.name, outputs, self._host_outputs)


class _NamedCaller(Model):
    def __init__(self, holder: str, name: str, outputs: Sequence[str], host_outputs: bool) -> None:
        super().__init__(name, outputs=outputs, host_outputs=host_outputs)
        self._fields["request_id"] = holder
