"""The gradient side of `lbfgs`: evaluating a gradient function at the parameters that it tries."""

from typing import Any

import torch

from stepfn.combinators.grads.privacy import AddNoise
from stepfn.combinators.grads.ranks import Shard
from stepfn.core import Batch, GradFn, Grads, TrainState
from stepfn.errors import CompositionError
from stepfn.execution.executor import executor_of
from stepfn.optim._lbfgs import Evaluation, Lbfgs, Outcome
from stepfn.optim._transform import Settings
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree

CONFLICTS: dict[type, str] = {
    Shard: "lbfgs() needs all parameters and its whole history on each rank.\nUse all_reduce() in "
    "place of shard().",
    AddNoise: "lbfgs() would get the same noise on each of its many gradients, where it hides "
    "nothing.\nWith add_noise(), use another optimizer, such as adam().",
}


_BRANCHES = (
    "lbfgs() branches on the values of the loss, so its step cannot be differentiated or "
    "vmapped.\nUse another optimizer, or detach the batch and the state. For a derivative "
    "by an input, call requires_grad_() on it inside the loss."
)


def search(
    optimizer: Lbfgs, grad_fn: GradFn, state: TrainState, settings: Settings, batch: Batch
) -> tuple[Grads, Settings]:
    """The first evaluation, and the settings with which the update ends where the search did."""
    executor_of(state).refuse_gradients(state, CompositionError, _BRANCHES)
    executor_of(state).on_host(str(optimizer.facts.host_work))
    objective = Objective(grad_fn, state, batch)
    grads, params, opt_state = objective.first, state._params, state._opt_state
    executor_of(state, grads._raw, grads.total).refuse_gradients(state, CompositionError, _BRANCHES)
    if not grads.weight:  # which is a skip
        return grads, settings

    if (first := _evaluation(grads)).is_finite():
        outcome = optimizer.search(objective, first, params, opt_state, settings["lr"].item())
        if not outcome.finite:  # The guards and the loss scale learn it from the norm.
            grads = grads._evolve(factor=grads._factor * torch.nan)
    else:
        outcome = Outcome.failed(params, opt_state)
    # As in torch, the history may move a parameter that the loss has not used this time.
    grads = grads._evolve(used=ops.map(torch.ones_like, grads._used))
    return grads, {**settings, "outcome": outcome}


class Objective:
    """The loss as a function of the parameters alone: on the same data and random numbers."""

    def __init__(self, grads: GradFn, state: TrainState, batch: Batch) -> None:
        self._grads, self._state, self._batch = grads, state, batch
        self._grad_mode = torch.is_grad_enabled()  # which torch's optimizer changes
        self._spares: list[list[Any]] = []  # what `fit` gave in place of dropped microbatches
        self._redraw = state._scope.position.redraw
        self.first = grads(state._at(redraw=self._redraw and self._kept_redraw), batch)

    def __call__(self, params: FlatTree) -> Evaluation:
        spares = iter(self._spares)
        state = self._state._at(redraw=self._redraw and (lambda: next(spares, [])))
        with torch.set_grad_enabled(self._grad_mode):
            grads = self._grads(state._evolve(params=params), self._batch)
        loss, gradient = _evaluation(grads)
        if not grads.weight or _dropped(grads) > _dropped(self.first):
            # Losing the data on which it does worst must not look like progress.
            nans = ops.map(lambda x: x * torch.nan, gradient)
            return Evaluation(torch.full_like(loss, torch.inf), nans)
        return Evaluation(loss, gradient)

    def _kept_redraw(self) -> list[Any]:
        assert self._redraw is not None
        self._spares.append(self._redraw())
        return self._spares[-1]


def _evaluation(grads: Grads) -> Evaluation:
    with torch.no_grad():
        return Evaluation(ops.divide(grads.total, grads.weight), grads._to_apply())


def _dropped(grads: Grads) -> int:
    return sum(int(grads.metrics.get(name, 0)) for name in ("dropped", "oom_dropped"))
