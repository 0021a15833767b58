"""`chain`, and the clips that go first in one."""

from collections.abc import Sequence
from typing import Any

import attrs
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.errors import ArgumentError, CompositionError, check_number
from stepfn.optim._descent import by_parts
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
)
from stepfn.printing import printed_as
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.pytree import Tree


def chain(*optimizers: Optimizer) -> Optimizer:
    """Feed each optimizer's updates to the next as its gradients.

    Args:
        *optimizers: In order, such as a clip and then the optimizer that makes the step.

    Raises:
        CompositionError: If two of them make a step, since the second would climb the loss.

    Examples:
        >>> optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(3e-4, weight_decay=0.1))
        chain(clip_by_global_norm(1.0), adamw(0.0003, weight_decay=0.1))
    """
    if not optimizers:
        raise ArgumentError("chain() needs at least one optimizer.")
    links = tuple(map(as_transform, optimizers))
    for link in links:
        link.check_part_of("chain")
    if len(descents := [link for link in links if link.facts.descends]) > 1:
        raise CompositionError(
            f"{descents[1]} would treat the update of {descents[0]} as a gradient, and so increase "
            "the loss.\n"
            "Keep one of them, or give each its own parameters with groups()."
        )
    return Chain(links)


@attrs.frozen(repr=False, eq=False)
class Chain(Composite):
    links: tuple[Transform, ...]

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.links))})"

    def children(self) -> Sequence[Transform]:
        return self.links

    def init_state(self, params: Tree) -> Tree:
        return tuple(link.init_state(params) for link in self.links)

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        return {"inner": [link.settings(params, count, ties) for link in self.links]}

    def apply(
        self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings, moves: Moves
    ) -> Updates:
        states = []
        for link, state, own in zip(self.links, opt_state, settings["inner"], strict=True):
            grads, state = link.apply(grads, state, params, own, moves)
            states.append(state)
        return grads, tuple(states)

    @property
    def facts(self) -> Facts:
        clips = [link.facts.bare_clip for link in self.links]
        return super().facts._replace(bare_clip=clips[-1] if all(clips) else None)


def clip_by_global_norm(max_norm: float) -> Optimizer:
    """Shrink all gradients together, as `clip_grad_norm_` does. It goes first in a `chain`.

    Args:
        max_norm: The largest norm.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.chain(optim.clip_by_global_norm(2), optim.sgd(1)))
        >>> step(step.init(torch.zeros(())), torch.tensor(50.0))[0].params
        tensor(-2.)
    """
    check_number("max_norm", max_norm, above=0)
    return ClipByGlobalNorm(max_norm)


def clip_by_value(limit: float) -> Optimizer:
    """Clamp each element of the gradients, as `clip_grad_value_` does. It goes first in a `chain`.

    Args:
        limit: The largest magnitude.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.chain(optim.clip_by_value(2), optim.sgd(1)))
        >>> step(step.init(torch.zeros(())), torch.tensor(50.0))[0].params
        tensor(-2.)
    """
    check_number("limit", limit, above=0)
    return ClipByValue(limit)


class Clip(Transform):
    @property
    def facts(self) -> Facts:
        by_value = isinstance(self, ClipByValue)
        return Facts(only_clips=True, shardable=True, elementwise=by_value, bare_clip=self)

    def clip_(self, grads: FlatTree, norm: Tensor | None) -> None:
        """In place. The `norm` may be known."""
        clipped, _ = self.compute(grads, (), grads, {})
        torch_private.copy_all([*grads.buffers], [*clipped.buffers])


@attrs.frozen(repr=False, eq=False)
class ClipByGlobalNorm(Clip):
    max_norm: float

    __repr__ = printed_as(clip_by_global_norm)

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        return ops.scale(grads, self.factor(ops.global_norm(grads))), opt_state

    def clip_(self, grads: FlatTree, norm: Tensor | None) -> None:
        size = ops.as_number(ops.global_norm(grads) if norm is None else norm)
        ops.scale_(grads, self.factor(size))

    def factor(self, norm: Any) -> Any:
        """A tensor for a tensor, and a number for a number."""
        factor = self.max_norm / (norm + 1e-6)
        return ops.hoist(factor.clamp(max=1)) if isinstance(norm, Tensor) else min(factor, 1)


@attrs.frozen(repr=False, eq=False)
class ClipByValue(Clip):
    limit: float

    __repr__ = printed_as(clip_by_value)

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        return ops.map(by_parts(lambda g: g.clamp(-self.limit, self.limit)), grads), opt_state
