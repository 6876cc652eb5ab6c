"""How a runner tells a hosted graph that a call is worth a CUDA graph."""

from collections.abc import Collection, Mapping

from genloop.device.base import Array


class RecurringCall(dict[str, Array]):
    """The inputs of a call whose shapes are among a few that keep coming back."""

    def __init__(self, inputs: Mapping[str, Array], in_place: Collection[str] = ()) -> None:
        super().__init__(inputs)
        self.in_place = in_place
        """The inputs that have the same address whenever the call comes, and so need no copy."""
