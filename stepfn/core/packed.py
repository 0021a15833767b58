"""A state whose tensors a backend keeps in a few buffers, until someone reads one of its fields."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Packed(Protocol):
    @property
    def device(self) -> torch.device: ...

    def trained(self) -> Sequence[Tensor]:
        """The buffers that a donation writes over."""

    def without_trained(self) -> "Packed": ...

    def rng_values(self) -> list[int]: ...

    def counters(self) -> Any: ...

    def rng(self) -> Tensor: ...

    def fields(self) -> dict[str, Any]:
        """By the names of the state's attributes."""


class UnpackedOnRead:
    """An attribute of a state that has `packed`. One that has been set hides it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, state: Any, owner: type | None = None) -> Any:
        if state is None:
            return self
        if torch.compiler.is_compiling():
            return state.packed.fields()[self.name]
        if self.name in ("counters", "rng"):  # which a loop reads at each step
            with torch.inference_mode(False):
                vars(state)[self.name] = getattr(state.packed, self.name)()
        else:
            unpack_state(state)
        return vars(state)[self.name]


def unpack_state(state: Any) -> None:
    """From here on the fields count, since whoever has them may mark or replace their tensors."""
    if (packed := state.packed) is not None:
        with torch.inference_mode(False):
            vars(state).update({**packed.fields(), **vars(state), "packed": None})
