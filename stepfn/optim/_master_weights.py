"""`master_weights`: fp32 arithmetic over weights in half precision."""

from collections.abc import Sequence

import attrs
from torch import Tensor

from stepfn.errors import CompositionError
from stepfn.optim._chain import Chain
from stepfn.optim._groups import Groups
from stepfn.optim._lbfgs import Lbfgs
from stepfn.optim._transform import (
    Composite,
    Facts,
    Moves,
    Optimizer,
    Settings,
    Ties,
    Transform,
    Updates,
    as_transform,
    choose,
)
from stepfn.tensors import ops
from stepfn.tensors.pytree import Tree


def master_weights(optimizer: Optimizer) -> Optimizer:
    """Let an optimizer update an fp32 copy of bf16 or fp16 weights, so that small updates add up.

    It equals running `optimizer` on `[p.float() for p in params]`, and rounding those into the
    model after each update. The copy is `opt_state["master"]`. Where something else changes a
    weight, as `project` does, the copy follows it.

    A step does this by itself. Use it to call an optimizer's `update` yourself, or to keep a copy
    for only some groups, with `make_step(..., master_weights=False)`.

    The optimizer's own state is `opt_state["inner"]`. A step puts the pair after any clips, and
    inside each group. `lbfgs` has no master weights, since it searches with the model's own.

    Args:
        optimizer: The optimizer that sees the copy. A clip may go before this, or inside it.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.master_weights(optim.sgd(0.001)))
        >>> state = step.init(torch.ones((), dtype=torch.bfloat16))
        >>> for _ in range(125):
        ...     state, _ = step(state, torch.tensor(1.0))
        >>> state.params
        tensor(0.8750, dtype=torch.bfloat16)
    """
    inner = as_transform(optimizer)
    inner.check_part_of("master_weights")
    if inner.facts.only_clips:
        raise CompositionError(
            f"{inner} makes no update for master_weights() to keep.\nLeave it out."
        )
    return MasterWeights(inner)


@attrs.frozen(repr=False, eq=False)
class MasterWeights(Composite):
    inner: Transform

    def __repr__(self) -> str:
        return f"master_weights({self.inner})"

    def children(self) -> Sequence[Transform]:
        return (self.inner,)

    @property
    def facts(self) -> Facts:
        return super().facts._replace(has_master_weights=True)

    def init_state(self, params: Tree) -> Tree:
        master = ops.map(lambda p: p.to(ops.wide(p.dtype), copy=True), params)
        return {"master": master, "inner": self.inner.init_state(master)}

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        return {"inner": [self.inner.settings(params, count, ties)]}

    def apply(
        self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings, moves: Moves
    ) -> Updates:
        old = ops.map(ops.master_of, opt_state["master"], params)
        updates, inner = self.inner.apply(
            ops.map(ops.widen, grads), opt_state["inner"], old, settings["inner"][0], moves
        )
        master = self.inner.updated(old, updates)
        # Added to a parameter, this gives the master, which is then rounded.
        updates = ops.map(lambda new, p: new - p, master, params)
        master = master if moves is None else choose(master, opt_state["master"], moves)
        return updates, {"master": master, "inner": inner}


def with_masters(optimizer: Transform) -> Transform:
    """The optimizer for parameters in half precision. Clips stay in front, where they are fast."""
    if isinstance(optimizer, Groups):
        return Groups(
            tuple(x._replace(optimizer=with_masters(x.optimizer)) for x in optimizer.groups)
        )
    if isinstance(optimizer, Chain):
        *clips, last = optimizer.links
        if all(clip.facts.only_clips for clip in clips):
            return Chain((*clips, with_masters(last)))
    facts = optimizer.facts
    if facts.has_master_weights or facts.only_clips or isinstance(optimizer, Lbfgs):
        return optimizer
    return MasterWeights(optimizer)
