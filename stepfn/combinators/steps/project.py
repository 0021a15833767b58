"""`project`: constrain the parameters after each update."""

from collections.abc import Callable

import attrs
import torch

from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState
from stepfn.core.seeding import borrow_generators
from stepfn.errors import CompositionError, check_function
from stepfn.printing import name_of
from stepfn.tensors import ops, pytree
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
                f"{name_of(self.fn)}(), given to project(), changed their form: {fault}.\n"
                "Return all the parameters, with their shapes and dtypes."
            )
        applied = metrics["applied"]
        params = ops.map(lambda a, b: torch.where(applied, a, b), layout.params(projected), params)
        return new._evolve(params=params), metrics
