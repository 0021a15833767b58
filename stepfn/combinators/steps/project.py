"""`project`: constrain the parameters after each update."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from stepfn.core.layer import Batch, Metrics, Step, name_of, require_update
from stepfn.core.state import TrainState
from stepfn.errors import CompositionError, check_function
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.pytree import Tree


def project(step: Step, fn: Callable[[Tree], Tree]) -> Step:
    """After each applied update, `params = fn(params)`: to clamp weights, or normalise them."""
    require_update(step, "project")
    check_function("project", "fn", fn)
    return Project(step, fn)


@attrs.frozen(repr=False, eq=False)
class Project(Step):
    inner: Step
    fn: Callable[[Tree], Tree]

    _name = "project"

    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        # Not in place, or a fault in `fn` would cost the caller its state.
        new, metrics = self.inner(state.within(donated=False), batch)
        layout = state.skeleton.layout
        params = layout.params(new.flat_params)
        with prng.borrow(state, ("project",)):
            projected = self.fn(layout.unflatten(ops.clone(params).wholes()))
        if fault := pytree.mismatch("params", projected, layout.like):
            raise CompositionError(
                f"{name_of(self.fn)}(), given to project(), changed their form: {fault}.\n"
                "Return all the parameters, with their shapes and dtypes."
            )
        applied = metrics["applied"]
        params = ops.map(lambda a, b: torch.where(applied, a, b), layout.params(projected), params)
        return new.evolve(params=params, scope=state.scope), metrics

    def _arguments(self) -> list[str]:
        return [name_of(self.fn)]

    def _user_code(self) -> list[Any]:
        return [self.fn]
