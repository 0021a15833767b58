"""`project` and `prune`: constraining the parameters after each update."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.combinators.steps.optimize import Optimize
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState
from stepfn.core.focus import trained_under
from stepfn.core.layer import layers, wrt_of
from stepfn.core.seeding import borrow_generators
from stepfn.core.slots import MASKS
from stepfn.errors import (
    ArgumentError,
    CompositionError,
    check_count,
    check_flag,
    check_function,
    check_number,
)
from stepfn.execution.executor import executor_of
from stepfn.model.skeleton import Skeleton
from stepfn.optim._schedules import Schedule, rate_at
from stepfn.printing import name_of
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.names import as_patterns, matching
from stepfn.tensors.pytree import Tree


def project(step: Step, fn: Callable[[Tree], Tree]) -> Step:
    """After each applied update, `params = fn(params)`: to clamp weights, or to normalise them.

    Args:
        step: The step.
        fn: It gets a copy of `state.params`, and returns the same names, shapes and dtypes.

    Examples:
        >>> step = sf.project(sf.make_step(torch.mul, optim.sgd(1.0)), lambda w: w.clamp(-1, 1))
        >>> step(step.init(torch.zeros(())), torch.tensor(5.0))[0].params
        tensor(-1.)
    """
    check_function("project", "fn", fn)
    return Project(step, fn)


@attrs.frozen
class Project(Step):
    inner: Step
    fn: Callable[[Tree], Tree]

    _rules = Rules("project", Level.UPDATE)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        # Not in place, or a fault in `fn` would cost the caller its state.
        new, metrics = self.inner(state._within(donate=False), batch)
        layout = state._skeleton.layout
        params = layout.params(new._params)
        with borrow_generators(state, ("project",)):
            projected = self.fn(layout.unflatten(ops.clone(params).wholes()))
        if fault := pytree.mismatch("params", projected, layout.like):
            raise CompositionError(
                f"{name_of(self.fn)}(), given to project(), changed the parameters' structure: "
                f"{fault}.\n"
                "Return all the parameters, with their shapes and dtypes."
            )
        applied = metrics["applied"]
        params = ops.map(lambda a, b: torch.where(applied, a, b), layout.params(projected), params)
        return new._evolve(params=params), metrics


def prune(
    step: Step,
    sparsity: float | Schedule,
    *,
    params: str | Iterable[str] | None = None,
    scope: str = "tensor",
    start: int = 1,
    every: int = 1,
    cumulative: bool = True,
) -> Step:
    """Set the weights of smallest magnitude to zero, as `prune.l1_unstructured` does.

    The masks are `state.extras["masks"]`, and are applied after each update.

    Args:
        step: The step.
        sparsity: The fraction of weights to mask, or a schedule of it.
        params: Name patterns. By default, all trained parameters of two or more dimensions.
        scope: Rank the weights within each `"tensor"`, or by one `"global"` ranking.
        start: The masks are first chosen after the update of this number.
        every: They are chosen again after every this many updates.
        cumulative: Whether a pruned weight stays pruned for good.

    Examples:
        >>> step = sf.prune(sf.make_step(lambda w, x: (w * x).sum(), optim.sgd(0.0)), 0.5)
        >>> step(step.init(torch.tensor([[1.0, 4.0, 2.0, 3.0]])), torch.ones(1))[0].params
        tensor([[0., 4., 0., 3.]])
    """
    if not callable(sparsity):
        check_number("sparsity", sparsity, below=1)
    if scope not in ("tensor", "global"):
        raise ArgumentError(f"scope must be 'tensor' or 'global', not {scope!r}.")
    check_count("start", start, least=0)
    check_count("every", every)
    check_flag("cumulative", cumulative)
    patterns = None if params is None else as_patterns("params", params)
    options: Any = {"scope": scope, "start": start, "every": every, "cumulative": cumulative}
    return Prune(step, sparsity, params=patterns, **options)


@attrs.frozen
class Prune(Step):
    inner: Step
    sparsity: float | Schedule
    params: tuple[str, ...] | None = attrs.field(default=None, kw_only=True)
    scope: str = attrs.field(default="tensor", kw_only=True)
    start: int = attrs.field(default=1, kw_only=True)
    every: int = attrs.field(default=1, kw_only=True)
    cumulative: bool = attrs.field(default=True, kw_only=True)
    wrts: list[tuple[str, ...] | None] = attrs.field(init=False)

    _rules = Rules("prune", Level.UPDATE, once="a state has one set of masks.\nKeep one.")

    @wrts.default
    def _wrt_of_each_update(self) -> list[tuple[str, ...] | None]:
        return [wrt_of(layer) for layer in layers(self.inner) if isinstance(layer, Optimize)]

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        layout = state._skeleton.layout
        old = layout.alike("state.extras['masks']", state._slot(MASKS))
        sparsity = rate_at(self.sparsity, state.counters.updates, "sparsity", below=1)
        state, metrics = self.inner(state, batch)
        params, applied = layout.params(state._params), metrics["applied"]

        since = state.counters.updates - self.start
        due = applied & (since >= 0) & (since % self.every == 0)
        masks = ops.cond(due, lambda: self._choose(state, old, sparsity, due), old)
        params = ops.map(lambda p, mask: torch.where(applied & ~mask, 0, p), params, masks)
        return state._evolve(params=params)._with_slot(MASKS, masks), metrics

    def _choose(
        self, state: TrainState, masks: FlatTree, sparsity: Tensor, due: Tensor
    ) -> FlatTree:
        layout = state._skeleton.layout
        weights, old = layout.params(state._params).wholes(), masks.wholes()
        chosen, new = self._chosen(state._skeleton), list(old)
        for group in [chosen] if self.scope == "global" else [[index] for index in chosen]:
            sizes = torch.cat([weights[index].detach().abs().flatten() for index in group])
            alive = torch.cat([old[index].flatten() for index in group])
            if self.cumulative:
                sizes = torch.where(alive, sizes, -1)
            places = torch.arange(len(sizes), device=sizes.device)
            order = executor_of(state).argsort_if(due, sizes)
            kept = alive.scatter(0, order, places >= (sparsity * len(sizes)).round())
            kept = kept & alive if self.cumulative else kept
            for index, mask in zip(group, kept.split([old[i].numel() for i in group]), strict=True):
                new[index] = mask.view(old[index].shape)
        chosen_masks: FlatTree = ops.select(
            due, layout.alike("masks", layout.unflatten(new)), masks
        )
        return chosen_masks

    def _chosen(self, skeleton: Skeleton) -> list[int]:
        layout = skeleton.layout
        if self.params is None:
            trained = {name for wrt in self.wrts for name in trained_under(skeleton, wrt)}
            leaves = zip(layout.names, pytree.leaves(layout.like), strict=True)
            flags = tuple(name in trained and leaf.ndim > 1 for name, leaf in leaves)
        else:
            flags = matching(layout.names, self.params)
        return [index for index, flag in enumerate(flags) if flag]

    def init_slots(self, state: TrainState) -> TrainState:
        layout = state._skeleton.layout
        if not self._chosen(state._skeleton):
            raise ArgumentError("No parameter has two dimensions. Name those to prune: params='*'.")
        one = torch.ones((), dtype=torch.bool, device=state.device)
        ones = layout.unflatten([one.expand(shape) for shape in layout.shapes])
        return state._with_slot(MASKS, layout.alike("masks", ones))
