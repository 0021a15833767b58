"""What a layer knows of the call that it is part of.

It travels with the state as `InCall`. It is never saved, and a step returns the state in the scope
that it came in with.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepfn.comm.group import RankGroup
from stepfn.core.loss import Totals
from stepfn.metrics.merge import Reported
from stepfn.metrics.rules import Metrics
from stepfn.tensors.flat import FlatTree


class Guard:
    """A condition on an update. A skip so costs one select, fused with the optimizer's arithmetic.

    A step combinator adds one to the scope, and each `optimize` under it obeys.
    """

    flag: str | None = None  # the metric that says it has rejected an update that was finite
    reads_own_metrics = False  # whether `allows` needs the loss's metrics beside the step's
    rejects_nonfinite = False  # which a dynamic loss scale needs

    def allows(self, metrics: Metrics, has_run: bool) -> Tensor:
        """A bool tensor. This is compiled with the update, and must not branch on a value.

        `has_run` is false if the batch was empty, so that the loss has reported no metrics.
        """
        return torch.ones_like(metrics["finite"])

    def report(self, gradient: Callable[[], FlatTree]) -> Metrics:
        """More metrics, from the mean gradient as the optimizer is about to get it."""
        return {}


class Position(NamedTuple):
    """Which part of the step's data this is. Its random numbers depend on that."""

    rank: int = 0
    ranks: RankGroup | None = None  # inside a reduction over several
    microbatch: tuple[int, ...] = ()  # an index for each split
    tags: tuple[str | int, ...] = ()  # from `fold_in`, for this call
    next_tags: tuple[str | int, ...] = ()  # and for the next layer that is called
    last: bool = True  # whether it is the step's last microbatch
    examples: int | None = None  # its size, where a split has counted it
    alone: bool = False  # whether it is one example, which counts as one whatever its labels
    by_examples: bool = False  # whether a bare loss is to count by them, whatever it calls
    merged: bool = False  # whether the caller is going to merge the results of several calls
    redraw: Callable[[], list[Any]] | None = None  # gives a batch in place of a dropped one


class Backprop(Protocol):
    """A way to run one forward and backward pass, other than plain autograd."""

    @property
    def sends_gradients(self) -> bool:
        """Whether each gradient leaves for the other ranks as it is made, and not in `Grads`."""

    def run(self, owner: object, inputs: Any, state: Any) -> Any:
        """As `Executor.run_pass`."""

    def into(self, sink: Any) -> "Backprop":
        """For a trial: the same, but that a gradient which would leave goes to this sink."""


class Call(NamedTuple):
    """One that a user's layer has made of a layer inside it."""

    layer: Any
    batch: Any
    metrics: Reported  # if that is a step


class Live(NamedTuple):
    """A call of `as_loss`. No state lasts there, so none counts the steps or holds a seed."""

    calls: int  # before it, by which trials are due
    seeded: bool  # whether `rng` is to seed the passes. Otherwise they use the global generators.


class Scope(NamedTuple):
    executor: Any = None  # a backend's, for `execution.executor_of`; without one, uncompiled
    donate: bool = False  # the update may be written over the incoming state
    training: bool = True
    differentiated: bool = False  # by the caller, through the parameters or the rates
    own_vmap: bool = False  # the one transform at work is stepfn's, so that `rng` can be read
    autocast: torch.dtype | None = None
    position: Position = Position()
    totals: Totals | None = None
    backprop: Backprop | None = None
    guards: tuple[Guard, ...] = ()
    live: Live | None = None
    in_part: bool = False  # of a `sequence`, as `init` sets it up
    # If the call comes straight from a user's layer, the list of that layer's calls.
    from_user: list[Call] | None = None
