"""What an optimizer is, and how one of the user's own joins in."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import attrs
import torch
from torch import Tensor

from stepfn.core.state import check_tensors
from stepfn.errors import ArgumentError
from stepfn.printing import name_of
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, unpack
from stepfn.tensors.pytree import Tree

Mask: TypeAlias = Callable[[str], bool] | Collection[str]

# Every name of a model's parameters, with the name under which it is trained, or `None` if frozen.
ModelNames: TypeAlias = Mapping[str, str | None]

# Each later name of a tied parameter, with its first.
Ties: TypeAlias = tuple[tuple[str, str], ...]


Settings = Any
Updates = tuple[Tree, Tree]  # what to add to the parameters, and the next `opt_state`


class Optimizer(Protocol):
    """Any object with these two methods is an optimizer. Neither may write to its arguments.

    Examples:
        >>> class Sign:
        ...     def init(self, params):
        ...         return ()
        ...     def update(self, grads, opt_state, params, count):
        ...         return grads.sign(), opt_state
        >>> step = sf.make_step(torch.mul, optim.chain(Sign(), optim.sgd(0.5)))
        >>> step(step.init(torch.zeros(())), torch.tensor(7.0))[0].params
        tensor(-0.5000)
    """

    def init(self, params: Tree, /) -> Tree:
        """The first `opt_state`: a pytree of tensors."""

    def update(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, /
    ) -> tuple[Tree, Tree]:
        """What to add to the parameters, and the next `opt_state`."""


class UpdateMask(NamedTuple):
    each: FlatTree  # a bool per parameter: whether it was used, in a step that is applied
    applied: Tensor

    def merged(self) -> "UpdateMask":
        """From one whose `each` says only whether a parameter was used."""
        each = ops.map(lambda used: ops.hoist(used & self.applied), self.each)
        return UpdateMask(each, self.applied)


Moves = UpdateMask | None


def choose(new: Tree, old: Tree, moves: UpdateMask) -> Tree:
    """A part shaped like the parameters stands still with them; any other only on a skip."""
    if isinstance(old, FlatTree):
        if old.layout is moves.each.layout:
            return ops.map(_choose_rows, new, old, moves.each)
        leaves = zip(moves.each.leaves(), new.leaves(), old.leaves(), strict=True)
        return old.refill([torch.where(*choice) for choice in leaves])  # which have other shapes
    if moves.each.layout.matches(old):
        return ops.map(lambda a, b, move: torch.where(move, a, b), new, old, moves.each)
    items = pytree.children(old)
    if items is None:
        return None if old is None else torch.where(moves.applied, new, old)
    by_key = dict(pytree.children(new) or ())
    return pytree.rebuild(old, [choose(by_key[key], part, moves) for key, part in items])


def _choose_rows(new: Tensor, old: Tensor, moves: Tensor) -> Tensor:
    """Never `old` itself: two states that shared it could not be donated apart."""
    if new is not old and ops.known(moves.all()):
        return new
    return torch.where(moves, new, old)


class Facts(NamedTuple):
    """What others must know of an optimizer."""

    descends: bool = False  # Some of its updates are known to be steps, and no longer gradients.
    only_clips: bool = False
    has_master_weights: bool = False
    shardable: bool = False  # It is right when each rank has a part of each parameter.
    elementwise: bool = False  # No element's update depends on another, and all its state is flat.
    bare_clip: "Transform | None" = None  # one whose result would be added to a parameter as it is
    host_work: str | None = None  # why its update can be neither compiled nor captured


class Transform:
    """An optimizer that takes flat trees as well as plain ones.

    Only `init` and `update` are public. Its work has two parts. `settings` calls the user's
    schedules and masks, which may do anything that Python can. `compute` is arithmetic on tensors,
    and is what a backend compiles. The rate passes between them with shape (1,), as `boxed` says.
    """

    @property
    def facts(self) -> Facts:
        return Facts()

    def init(self, params: Tree) -> Tree:
        self.check_names({name: name for name in ops.names(params)})
        return self.init_state(params)

    def update(self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor) -> Updates:
        settings = self.settings(params, torch.as_tensor(count))
        return self.apply(grads, opt_state, params, settings, None)

    def check_names(self, model: ModelNames) -> None:
        """Raise if it names a parameter that the whole model lacks. It may be given only some."""

    def check_part_of(self, outer: str) -> None:
        """Raise if it works only alone. `outer` names the function that would combine it."""

    def with_arguments(self, changes: Mapping[str, Any]) -> "Transform":
        """The same optimizer with other arguments, as a torch parameter group gives them."""
        raise ArgumentError(
            f"A list of parameter groups needs one optimizer whose arguments it can set, not "
            f"{self}. A clip goes in front: chain(clip, groups(...))."
        )

    def spelled_keys(self) -> dict[str, str]:
        """The name of each of its groups, by that group's patterns, joined by commas."""
        return {}

    def init_state(self, params: Tree) -> Tree:
        return ()

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        return {}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        raise NotImplementedError

    def apply(
        self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings, moves: Moves
    ) -> Updates:
        """`compute`, but what does not move keeps its state. Outside a step all of it moves."""
        updates, new_state = self.compute(grads, opt_state, params, settings)
        return updates, new_state if moves is None else choose(new_state, opt_state, moves)

    def updated(self, params: Tree, updates: Tree) -> Tree:
        """The next parameters, from what `apply` has given."""
        return ops.map(lambda p, u: (p + u).to(p.dtype), params, updates)

    def reported_lr(self, settings: Settings) -> Tensor | None:
        """The learning rate to report."""
        return settings["lr"][0] if "lr" in settings else None

    def group_rates(self, settings: Settings) -> dict[str, Tensor]:
        """The learning rate of each group of parameters, by its key."""
        return {}

    def rescale_lr(self, settings: Settings, factor: Tensor) -> Settings:
        """The settings with every learning rate multiplied by a scalar."""
        if "lr" not in settings:
            return settings
        return {**settings, "lr": settings["lr"] * factor.to(settings["lr"])}

    def has_lr(self, settings: Settings) -> bool:
        """Whether `rescale_lr` reaches the update of every parameter."""
        return "lr" in settings

    def user_code(self) -> list[Any]:
        rate = getattr(self, "lr", None)
        return [rate] if callable(rate) or isinstance(rate, Tensor) else []


class Composite(Transform):
    """A transform made of others, whose settings it lists in `settings["inner"]`."""

    def children(self) -> Sequence[Transform]:
        raise NotImplementedError

    def check_names(self, model: ModelNames) -> None:
        for inner in self.children():
            inner.check_names(model)

    def spelled_keys(self) -> dict[str, str]:
        return {old: new for inner in self.children() for old, new in inner.spelled_keys().items()}

    def _paired(self, settings: Settings) -> Iterator[tuple[Transform, Settings]]:
        return zip(self.children(), settings["inner"], strict=False)

    def reported_lr(self, settings: Settings) -> Tensor | None:
        rates = [inner.reported_lr(own) for inner, own in self._paired(settings)]
        return next((rate for rate in rates if rate is not None), None)

    def group_rates(self, settings: Settings) -> dict[str, Tensor]:
        found = [inner.group_rates(own) for inner, own in self._paired(settings)]
        return {key: rate for rates in found for key, rate in rates.items()}

    def rescale_lr(self, settings: Settings, factor: Tensor) -> Settings:
        rescaled = [inner.rescale_lr(own, factor) for inner, own in self._paired(settings)]
        return {**settings, "inner": rescaled}

    def has_lr(self, settings: Settings) -> bool:
        return any(inner.has_lr(own) for inner, own in self._paired(settings))

    def user_code(self) -> list[Any]:
        return [code for inner in self.children() for code in inner.user_code()]

    @property
    def facts(self) -> Facts:
        each = [inner.facts for inner in self.children()]
        return Facts(
            descends=any(own.descends for own in each),
            only_clips=all(own.only_clips for own in each),
            has_master_weights=any(own.has_master_weights for own in each),
            shardable=all(own.shardable for own in each),
            elementwise=all(own.elementwise for own in each),
            bare_clip=next(filter(None, (own.bare_clip for own in each)), None),
            host_work=next(filter(None, (own.host_work for own in each)), None),
        )


@attrs.frozen(repr=False, eq=False)
class Foreign(Transform):
    """A user's own optimizer, which sees plain trees."""

    optimizer: Optimizer

    def __repr__(self) -> str:
        return name_of(self.optimizer)

    def user_code(self) -> list[Any]:
        return [self.optimizer]

    def init_state(self, params: Tree) -> Tree:
        opt_state = self.optimizer.init(unpack(params))
        check_tensors(f"{self!r}.init()", opt_state)
        return () if opt_state is None else ops.clone(opt_state)

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        return {"count": count}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        grads = unpack(grads)
        result = self.optimizer.update(grads, opt_state, unpack(params), settings["count"])
        if not isinstance(result, tuple) or len(result) != 2:
            raise ArgumentError(f"{self!r}.update() must return (updates, opt_state).")
        updates = self._conform("updates", result[0], grads)
        if isinstance(params, FlatTree):
            updates = params.refill(params.layout.flatten(updates))
        return updates, self._conform(
            "opt_state", () if result[1] is None else result[1], opt_state
        )

    def _conform(self, name: str, tree: Tree, like: Tree) -> Tree:
        if fault := pytree.mismatch(name, tree, like, dtypes=False):
            raise ArgumentError(
                f"{self!r}.update() must keep the structure and shapes of its inputs: {fault}."
            )
        return ops.map(lambda old, new: new.to(old.dtype), like, tree)


def as_transform(optimizer: Any) -> Transform:
    if isinstance(optimizer, Transform):
        return optimizer
    if all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        return Foreign(optimizer)
    raise ArgumentError(
        f"optimizer must have init() and update(), but is {name_of(optimizer)}. Call a function "
        "of stepfn.optim, as in optim.adamw(3e-4), or adapt a class of torch.optim with "
        "optim.from_torch(cls, lr=...)."
    )


def as_mask(mask: Mask | None) -> Mask | None:
    if mask is None or callable(mask):
        return mask
    if isinstance(mask, str | dict) or not isinstance(mask, Collection):
        raise ArgumentError(
            f"mask must be a function of a parameter's name, or a list of names, not {mask!r}."
        )
    return frozenset(mask)


def check_mask(mask: frozenset[str], model: ModelNames) -> None:
    if unknown := mask - model.keys():
        raise ArgumentError(f"mask names {min(unknown)!r}, which is not a parameter of the model.")


def decaying(mask: Mask | None, names: list[str], ties: Ties) -> tuple[bool, ...]:
    """A function is asked about first names, as a loop over `named_parameters()` would ask."""
    if mask is None:
        return (True,) * len(names)
    if callable(mask):
        return tuple(bool(mask(name)) for name in names)
    tied = [first for later, first in ties if later in mask]
    return tuple(name in mask or name in tied for name in names)
