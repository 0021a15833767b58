"""Optimizers made of others: `chain` with its clips, and `groups`."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import attrs
import torch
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
    UpdateMask,
    Updates,
    as_transform,
)
from stepfn.printing import printed_as
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, Layout, remembered
from stepfn.tensors.names import FlatPartition, Partition, as_patterns, matching, show_patterns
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
            f"{descents[1]} would take the step of {descents[0]} for a gradient, and so climb the "
            "loss.\nKeep one of them, or give each its own parameters with groups()."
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


def groups(optimizers: Mapping[Any, Optimizer], default: Optimizer | None = None) -> Optimizer:
    """An optimizer for each group of parameters, in place of torch's parameter groups.

    Each sees only its own parameters, as a dict by name. Its rate is the metric `lr/<key>`.

    Args:
        optimizers: By a name pattern or a tuple of them, in which `*` stands for any text. A
            parameter goes to the first that matches.
        default: The optimizer of the rest.

    Raises:
        ArgumentError: From `init`, if a pattern gets no parameter, or a parameter no optimizer.

    Examples:
        >>> optim.groups({("*.bias", "norm.*"): optim.adam(3e-4)}, default=optim.adamw(3e-4))
        groups({('*.bias', 'norm.*'): adam(0.0003)}, default=adamw(0.0003))
    """
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise ArgumentError(
            "optimizers must be a dict from name patterns to optimizers, as in "
            f"groups({{'head.*': sgd(0.1)}}, default=sgd(0.01)), not {optimizers!r}."
        )
    found = [
        Group(as_patterns("A key of groups()", key), as_transform(optimizer))
        for key, optimizer in optimizers.items()
    ]
    if default is not None:
        found.append(Group((), as_transform(default)))
    for group in found:
        group.optimizer.check_part_of("groups")
    keys = [group.key for group in found]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ArgumentError(f"Two groups would be called {twice[0]!r}. Spell one in another way.")
    return Groups(tuple(found))


class Group(NamedTuple):
    patterns: tuple[str, ...]  # none for the default
    optimizer: Transform

    @property
    def key(self) -> str:
        """Where its state lies in `opt_state`."""
        return ",".join(self.patterns) or "default"


@attrs.frozen(repr=False, eq=False)
class Groups(Composite):
    """Only the default, which is last, can be left with no parameters. It then drops out."""

    groups: tuple[Group, ...]
    _known: dict[tuple[Layout, torch.device], Partition] = attrs.field(init=False, factory=dict)

    def __repr__(self) -> str:
        items = [f"{show_patterns(own)}: {inner}" for own, inner in self.groups if own]
        default = [f", default={inner}" for patterns, inner in self.groups if not patterns]
        return f"groups({{{', '.join(items)}}}{''.join(default)})"

    def children(self) -> Sequence[Transform]:
        return [group.optimizer for group in self.groups]

    def init_state(self, params: Tree) -> Tree:
        parts = zip(self.groups, self._partition(params).split(params), strict=False)
        return {group.key: group.optimizer.init_state(part) for group, part in parts}

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        partition = self._partition(params)
        parts = zip(self.children(), partition.outlines(params), strict=False)
        return {
            "partition": partition,
            "inner": [t.settings(part, count, ties) for t, part in parts],
        }

    def apply(
        self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings, moves: Moves
    ) -> Updates:
        partition, updates, states = settings["partition"], [], {}
        grads_of, params_of = partition.split(grads), partition.split(params)
        moves_of: Sequence[UpdateMask | None] = [None] * len(self.groups)
        if moves is not None:
            moves_of = [UpdateMask(each, moves.applied) for each in partition.split(moves.each)]
        for i, (group, own) in enumerate(zip(self.groups, settings["inner"], strict=False)):
            update, states[group.key] = group.optimizer.apply(
                grads_of[i], opt_state[group.key], params_of[i], own, moves_of[i]
            )
            updates.append(update)
        return partition.join(updates, params), states

    def group_rates(self, settings: Settings) -> dict[str, Tensor]:
        rates = {}
        for group, own in zip(self.groups, settings["inner"], strict=False):
            if nested := group.optimizer.group_rates(own):
                rates.update({f"{group.key}/{key}": rate for key, rate in nested.items()})
            elif (rate := group.optimizer.reported_lr(own)) is not None:
                rates[group.key] = rate.clone()
        return rates

    def has_lr(self, settings: Settings) -> bool:
        return all(inner.has_lr(own) for inner, own in self._paired(settings))

    @property
    def facts(self) -> Facts:
        return super().facts._replace(elementwise=False)  # Its groups have layouts of their own.

    def _partition(self, params: Tree) -> Partition:
        if not isinstance(params, FlatTree):
            return Partition(self._members(ops.names(params)))
        return remembered(
            self._known,
            (params.layout, params.device),
            lambda: FlatPartition(self._members(params.layout.names), params),
        )

    def _members(self, names: list[str]) -> list[list[str]]:
        members, left = [], names
        for group in self.groups:
            members.append(_claim(group.patterns, names, left) if group.patterns else left)
            taken = set(members[-1])
            left = [name for name in left if name not in taken]
        if left:
            raise ArgumentError(
                f"The parameter {left[0]!r} is in no group. Add a pattern for it, pass default=, "
                "or freeze it with requires_grad_(False)."
            )
        return [own for own in members if own]


def _claim(patterns: Sequence[str], names: list[str], left: list[str]) -> list[str]:
    """The names that are left and that a pattern matches. Each pattern must find one."""
    for pattern in patterns:
        if set(compress(names, matching(names, [pattern]))).isdisjoint(left):
            raise ArgumentError(
                f"Every parameter that {pattern!r} matches is in an earlier group, and the first "
                "match wins. Put the narrower pattern first."
            )
    return list(compress(left, matching(left, patterns)))
