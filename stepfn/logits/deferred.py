"""Logits as a recipe: a linear layer's operands, and what has been done to its output since."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.compat import devices
from stepfn.tensors import ops

_TIMES = ("mul", "__mul__", "__rmul__")
_OVER = ("div", "truediv", "__truediv__")
_ALL = slice(None)


class Deferred(NamedTuple):
    """`scale * linear(hidden, weight, bias)`, or with a `cap`, `cap * tanh` of that.

    Whatever selects or reshapes rows of logits is done to `hidden` instead.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None
    transposed: bool = False  # to (examples, classes, positions), as cross_entropy wants them

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.hidden, self.weight, self.bias

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, _ = self.hidden.shape
        classes = self.weight.shape[0]
        return (rows[0], classes, rows[1]) if self.transposed else (*rows, classes)

    def value(self) -> Tensor:
        with devices.no_autocast(self.hidden.device):
            logits = F.linear(*self.operands).to(self.dtype) * self.scale
        logits = logits if self.cap is None else logits.tanh() * self.cap
        return logits.transpose(1, 2) if self.transposed else logits

    def gradients(self, then: Callable[[Tensor], Tensor], upstream: Tensor) -> list[Tensor | None]:
        """Those of `then(self.value())` for the operands, by plain autograd."""
        twice = torch.is_grad_enabled()
        with torch.enable_grad():
            own: Any = [x if x is None else x.view_as(x) for x in self.operands]
            output = then(self._replace(hidden=own[0], weight=own[1], bias=own[2]).value())
        live = [x is not None and x.requires_grad for x in own]
        inputs = [x for x, is_live in zip(own, live, strict=True) if is_live]
        found = iter(torch.autograd.grad(output, inputs, upstream, create_graph=twice))
        return [next(found) if is_live else None for is_live in live]

    def after(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> "Deferred | None":
        """The result of the tensor method of that name, unless it needs the values."""
        if name == "contiguous":
            return self
        if name in ("float", "to"):
            return self._cast([torch.float32] if name == "float" else [*args, *kwargs.values()])
        if name == "tanh" and self.cap is None and not kwargs:
            return self._replace(cap=1.0)
        if name in _TIMES + _OVER and not kwargs and type(args[0]) in (int, float) and args[0]:
            factor = args[0] if name in _TIMES else 1 / args[0]
            if self.cap is None:
                return self._replace(scale=self.scale * factor)
            return self._replace(cap=self.cap * factor)
        if self.transposed:
            return None
        if not kwargs and self.hidden.ndim == 3 and _swaps_last_two(name, args):
            return self._replace(transposed=True)
        hidden = self._rows_after(name, args, kwargs)
        return None if hidden is None else self._replace(hidden=hidden)

    def _cast(self, targets: list[Any]) -> "Deferred | None":
        dtype = self.dtype
        for target in targets:
            if isinstance(target, torch.dtype) and target.is_floating_point:
                dtype = target
            elif target != self.hidden.device:
                return None
        is_as_precise = ops.wide(dtype) == ops.wide(self.weight.dtype)
        return self._replace(dtype=dtype) if is_as_precise else None

    def _rows_after(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        hidden, last = self.hidden, self.hidden.ndim - 1
        if name in ("view", "reshape") and args:
            *rows, classes = _sizes(args)
            all_rows = classes == -1 and math.prod(rows) == math.prod(hidden.shape[:-1])
            if all_rows or classes == self.weight.shape[0]:
                return hidden.reshape(*rows, hidden.shape[-1])
        if name == "flatten":
            end = kwargs.get("end_dim", args[1] if len(args) > 1 else -1)
            if end not in (-1, last):
                return hidden.flatten(*args, **kwargs)
        if name in ("getitem", "__getitem__") and _spares_last(args[0], hidden.ndim):
            return hidden[args[0]]
        return None


def _sizes(args: Sequence[Any]) -> Sequence[Any]:
    return args[0] if isinstance(args[0], tuple | list) else args


def _swaps_last_two(name: str, args: Sequence[Any]) -> bool:
    if name == "mT" or (name == "getattr" and args[0] == "mT"):
        return True
    if name == "transpose":
        return sorted(dim % 3 for dim in args) == [1, 2]
    return name == "permute" and [dim % 3 for dim in _sizes(args)] == [0, 2, 1]


def _spares_last(key: Any, ndim: int) -> bool:
    """Whether an index leaves the last dimension as it is."""
    keys = key if isinstance(key, tuple) else (key,)
    if not keys or not all(x is ... or isinstance(x, int | slice | Tensor) for x in keys):
        return False
    if keys[-1] is ... or (isinstance(keys[-1], slice) and keys[-1] == _ALL):
        return _count_indexed(keys[:-1]) < ndim
    return not any(x is ... for x in keys) and _count_indexed(keys) < ndim


def _count_indexed(keys: Sequence[Any]) -> int:
    masks = (torch.bool, torch.uint8)
    return sum(x.ndim if isinstance(x, Tensor) and x.dtype in masks else x is not ... for x in keys)
