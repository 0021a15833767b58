"""What an optimizer is, and how one of the user's own joins in."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from .. import _pytree, _tree
from .._errors import ArgumentError
from .._packed import Packed, unpack
from .._pytree import Tree
from .._stack import name_of
from .._state import check_tensors

Settings = Any


class Optimizer(Protocol):
    """Any object with these two methods is an optimizer. Neither may write to its arguments."""

    def init(self, params: Tree, /) -> Tree:
        """The first `opt_state`: a pytree of tensors."""

    def update(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, /
    ) -> tuple[Tree, Tree]:
        """What to add to the parameters, and the next `opt_state`."""


class Transform:
    """An optimizer that takes packed trees as well as plain ones.

    Its work has two parts. `_settings` calls the user's schedules and masks, which may do anything
    that Python can. `_update` is arithmetic on tensors, and is what a backend compiles.
    The rate passes between them with shape (1,), for the reason that `Summed` gives.
    """

    def init(self, params: Tree) -> Tree:
        return ()

    def update(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor
    ) -> tuple[Tree, Tree]:
        count = torch.as_tensor(count)
        return self._update(grads, opt_state, params, count, self._settings(params, count))

    def _settings(self, params: Tree, count: Tensor) -> Settings:
        return {}

    def _update(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, settings: Settings
    ) -> tuple[Tree, Tree]:
        raise NotImplementedError

    def _can_write(self, params: Packed) -> bool:
        return False

    def _write(
        self, grads: Packed, opt_state: Tree, params: Packed, used: Packed, settings: Settings
    ) -> None:
        """Apply the update in place, by a fused kernel. For uncompiled steps on the host."""
        raise NotImplementedError

    def _rate(self, settings: Settings) -> Tensor | None:
        """The learning rate to report."""
        return settings["lr"][0] if "lr" in settings else None

    def _user_code(self) -> list[Any]:
        return [rate] if callable(rate := getattr(self, "lr", None)) else []


def call_repr(builder: Callable[..., Any], value: object) -> str:
    """The call that builds a value, without the arguments that are at their defaults."""
    parts = []
    for index, (name, parameter) in enumerate(inspect.signature(builder).parameters.items()):
        argument = getattr(value, name)
        plain = attrs.has(type(argument)) or not callable(argument)
        text = repr(argument) if plain else name_of(argument)
        if index == 0 or parameter.default is parameter.empty:
            parts.append(text)
        elif argument != parameter.default:
            parts.append(f"{name}={text}")
    return f"{builder.__name__}({', '.join(parts)})"


@attrs.frozen(repr=False, eq=False)
class Foreign(Transform):
    """A user's own optimizer, which sees plain trees."""

    optimizer: Optimizer

    def __repr__(self) -> str:
        return name_of(self.optimizer)

    def _user_code(self) -> list[Any]:
        return [self.optimizer]

    def init(self, params: Tree) -> Tree:
        opt_state = self.optimizer.init(unpack(params))
        check_tensors(f"{self!r}.init()", opt_state)
        return () if opt_state is None else _tree.clone(opt_state)

    def _update(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, settings: Settings
    ) -> tuple[Tree, Tree]:
        grads = unpack(grads)
        result = self.optimizer.update(grads, opt_state, unpack(params), count)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ArgumentError(f"{self!r}.update() must return (updates, opt_state).")
        updates = self._conform("updates", result[0], grads)
        if isinstance(params, Packed):
            updates = params.refill(params.layout.flatten(updates))
        return updates, self._conform(
            "opt_state", () if result[1] is None else result[1], opt_state
        )

    def _conform(self, name: str, tree: Tree, like: Tree) -> Tree:
        if fault := _pytree.mismatch(name, tree, like, dtypes=False):
            raise ArgumentError(f"{self!r}.update() must keep the form of its inputs: {fault}.")
        return _tree.map(lambda old, new: new.to(old.dtype), like, tree)


def as_transform(optimizer: Any) -> Transform:
    if isinstance(optimizer, Transform):
        return optimizer
    if all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        return Foreign(optimizer)
    raise ArgumentError(
        f"optimizer must have init() and update(), but is {name_of(optimizer)}. Call a function "
        "of stepfn.optim, as in optim.adamw(3e-4); those of torch.optim change their own state."
    )
