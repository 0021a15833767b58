"""The static record that travels down a stack with the state."""

from typing import NamedTuple

import torch

from ._backend import Backend
from ._scaler import DynamicScale


class Plan(NamedTuple):
    """What the outer layers ask of `grad` and `optimize`, which do the work."""

    backend: Backend = Backend(torch.device("cpu"), strict=True)  # eager, which serves any device
    training: bool = True
    autocast: torch.dtype | None = None
    loss_scale: DynamicScale | None = None
    guarded: bool = False  # skip an update that is not finite
    donated: bool = False  # write the update over the incoming state
    merging: bool = False  # `evaluate` wants each metric's own weight
    rank: int = 0
    microbatch: tuple[int, ...] = ()
    examples: int | None = None  # the size of this microbatch, where a split has counted it
