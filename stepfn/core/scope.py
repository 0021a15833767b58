"""The static record that travels down a stack with the state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.compiler.backend import Backend
from stepfn.core.loss_scale import DynamicScale
from stepfn.core.terms import Totals


class Scope(NamedTuple):
    """What the outer layers ask of `grad` and `optimize`, which do the work."""

    backend: Backend = Backend(torch.device("cpu"), strict=True)  # eager, which serves any device
    training: bool = True
    autocast: torch.dtype | None = None
    loss_scale: DynamicScale | None = None
    guarded: bool = False  # skip an update that is not finite
    donated: bool = False  # write the update over the incoming state
    limits: tuple[tuple[str, Tensor], ...] = ()  # skip an update whose metric is above its limit
    observer: Callable[[Any], dict[str, Tensor]] | None = None  # more metrics, from the `Grads`
    redraw: Callable[[], list[Any]] | None = (
        None  # a batch in place of a dropped one, if any is left
    )
    attached: bool = False  # the caller differentiates the step, so keep every pass on the tape
    rules: Any = None  # a list in which the rules of metrics are filed, in code that is traced
    totals: Totals | None = None
    mapped: bool = False  # the only transform at work is our own vmap, which leaves `rng` readable
    unread: bool = False  # no layer reads the sums, which may so be written over, or scattered
    sink: Any = None  # a `Reducer`, which takes each gradient as it is made, in place of `Grads`
    run_pass: Callable[..., Any] | None = (
        None  # in place of `_autodiff.run`, for sharded parameters
    )
    last: bool = True  # whether this is the step's last microbatch
    rank: int = 0
    microbatch: tuple[int, ...] = ()
    examples: int | None = None  # the size of this microbatch, where a split has counted it
