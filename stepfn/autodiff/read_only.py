"""Keeping a forward pass from writing to parameters, whose memory is that of the caller's state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfn.compat import torch_private
from stepfn.errors import ModelError


class _Pass(NamedTuple):
    names: list[str]
    weights: list[Tensor]
    lent: list[tuple[Tensor, Tensor]]  # a weight, and the copy that its `.data` has given

    def refusal(self, weight: Tensor) -> ModelError:
        return written(
            [name for name, x in zip(self.names, self.weights, strict=True) if x is weight]
        )


_passes: list[_Pass] = []  # A loss may run a step of its own. `prng.LOCK` keeps other threads out.


@contextmanager
def read_only(names: list[str], weights: list[Tensor], compiled: bool) -> Iterator[None]:
    """A compiler cannot trace the guard, so its backend asks `is_weight` of what a graph writes."""
    plain = [] if compiled else [x for x in weights if type(x) in (Tensor, nn.Parameter)]
    classes = [(x, type(x)) for x in plain if x.is_leaf]
    _passes.append(own := _Pass(names, weights, []))
    for weight, _ in classes:
        weight.__class__ = Parameter
    try:
        yield
    finally:
        for weight, cls in classes:
            weight.__class__ = cls
        _passes.pop()
    for weight, copy in own.lent:
        # A write through NumPy raises no version.
        differs = copy.is_cpu and not (torch.equal(copy, weight) or copy.isnan().any())
        if torch_private.version(copy) or differs:
            raise own.refusal(weight)


def is_weight(tensor: object) -> bool:
    """Whether it shares memory with a parameter of the pass that is running."""

    def memory(x: Any) -> object:
        dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        return x.untyped_storage() if dense else object()

    own = memory(tensor)
    return any(memory(weight) is own for each in _passes for weight in each.weights)


def written(names: list[str]) -> ModelError:
    which = f"the parameter {names[0]!r}" if names else "a parameter"
    return ModelError(
        f"The forward pass wrote to {which}. What a forward pass changes must be a buffer "
        "(register_buffer); to constrain a parameter, change it after the update, with project()."
    )


def _pass_of(weight: Tensor) -> _Pass | None:
    """A deep copy of a weight has its class too, and belongs to no pass."""
    return next((each for each in _passes if any(x is weight for x in each.weights)), None)


class Parameter(nn.Parameter):
    """The class of a weight during a pass. Its `.data` is a copy, which shows a write later."""

    @property
    def data(self) -> Tensor:
        if (own := _pass_of(self)) is None:
            return super().data
        copy = next((copy for weight, copy in own.lent if weight is self), None)
        if copy is None:
            own.lent.append((self, copy := self.detach().clone()))
        return copy

    @data.setter
    def data(self, value: Tensor) -> None:
        if (own := _pass_of(self)) is None:
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        elif value is not self and value is not self.data:  # `Module.to` assigns in any case.
            raise own.refusal(self)


def _refusing(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (own := _pass_of(self)) is not None:
            raise own.refusal(self)
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


_IN_PLACE = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
_IN_PLACE -= {"requires_grad_", "detach_", "share_memory_"}
for _name in (*_IN_PLACE, "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"):
    setattr(Parameter, _name, _refusing(_name))
