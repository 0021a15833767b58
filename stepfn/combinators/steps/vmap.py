"""`vmap`: many models in one step."""

from typing import Any

import attrs
import torch

from stepfn.combinators.grads.ranks import Shard
from stepfn.combinators.steps.optimize import LineSearch
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.ensemble import count_members
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.core.state import Start
from stepfn.errors import BatchError, CompositionError, check_flag
from stepfn.execution.executor import executor_of
from stepfn.execution.functional import vmap_tree
from stepfn.execution.rehearsal import rehearsal_for
from stepfn.metrics.merge import Derive
from stepfn.metrics.rules import MetricValue
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.pytree import Tree


def vmap(step: Step, *, shared_batch: bool = True) -> Step:
    """Train a `stack` of states at once, as `torch.func.vmap` runs an ensemble.

    Each member has its own dropout, skips and `lr_scale`. Metrics get a leading axis too.

    Args:
        step: The step for one state.
        shared_batch: If false, each tensor of the batch has a row for each member.

    Raises:
        StateError: From a call, for a state that is no stack.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.sgd(1.0))
        >>> sweep = sf.stack([step.init(torch.zeros(()))] * 2).with_lr_scale([0.5, 2.0])
        >>> sf.vmap(step)(sweep, torch.tensor(1.0))[0].params
        tensor([-0.5000, -2.0000])
    """
    check_flag("shared_batch", shared_batch)
    return Vmap(step, shared_batch=shared_batch)


@attrs.frozen
class Vmap(Step):
    inner: Step
    shared_batch: bool = attrs.field(default=True, kw_only=True)
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    _rules = Rules(
        "vmap",
        Level.ENSEMBLE,
        refusal="{outer}() works on one model.\nMove it inside: vmap({outer}(...)).",
        once="states are stacked once.\nStack all the states at once, and keep one.",
        conflicts={
            Shard: "vmap() cannot map sharded states.\nUse all_reduce() in its place.",
            LineSearch: "vmap() cannot map the search of lbfgs().\nLoop over the states.",
        },
    )

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        count = count_members(state, "vmap")
        if not self.shared_batch:
            _check_members(batch, count)
        executor = executor_of(state, state._trees(), batch)
        rng = executor.joined_rng(state.rng)
        fields = pytree.map_leaves(_as_marked, {**state._trees(), "rng": rng})
        given = state._sharing(**fields)._within(donate=False)
        executor.in_python(lambda: self._rehearse(state, batch))
        fields, advance, metrics = executor.mapped(
            self, self._each, given, batch, "loop over the states"
        )
        new = state._evolve(**fields, rng=state.rng + advance)
        return new._report({name: _for_all(value) for name, value in metrics.items()})

    def _rehearse(self, state: TrainState, batch: Batch) -> None:
        """With the first member."""
        rehearsal = rehearsal_for(self, state, state._scope.position.merged)
        if rehearsal.is_due(state, batch):
            first = state._evolve(**ops.map(lambda x: x[0].detach(), state._trees()))
            own = batch if self.shared_batch else pytree.map_tensors(lambda x: x[0], batch)
            rehearsal.run(self.inner, first, own)

    def _each(self, state: TrainState, batch: Batch) -> Tree:
        def one(inputs: Tree) -> Tree:
            fields, own = inputs
            new, metrics = self.inner(state._evolve(**fields), batch if self.shared_batch else own)
            return new._device_trees(), new.rng - state.rng, new._recall(metrics)

        return vmap_tree(one, (state._device_trees(), None if self.shared_batch else batch))

    def _first_state(self, start: Start) -> TrainState:
        raise CompositionError(
            "vmap(step) runs a stack of states, and init() makes one state.\nMake them with the "
            "step inside: stack([step.init(model, seed) for ...])."
        )


def _as_marked(leaf: Any) -> Any:
    """Leaves in place of a buffer, if someone wants gradients for them."""
    return leaf.tree() if isinstance(leaf, FlatTree) and leaf.marked() else leaf


@attrs.frozen
class _ForEach:
    """A derivation, for the metrics of a stack."""

    derive: Derive

    def __call__(self, metrics: Metrics) -> Any:
        return torch.func.vmap(self.derive)(metrics)


def _for_all(part: Any) -> Any:
    if isinstance(part, MetricValue) and part.rule == "derived":
        return part._replace(detail=_ForEach(part.detail))
    return part


def _check_members(batch: Batch, count: int) -> None:
    for path, leaf in pytree.walk(batch):
        if isinstance(leaf, torch.Tensor) and leaf.shape[:1] != (count,):
            raise BatchError(
                f"{pytree.describe('batch', path)} is {pytree.summary(leaf)}, but with "
                f"shared_batch=False it needs a row for each of the {count} members. Mark what "
                "they share as Shared(value)."
            )
