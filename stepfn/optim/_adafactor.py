"""Adafactor."""

import math
from numbers import Real

import attrs
import torch
from torch import Tensor

from stepfn.errors import ArgumentError, check_flag, check_number
from stepfn.optim._arithmetic import decayed, penalized, per_tensor
from stepfn.optim._descent import Descent, check_length, check_real
from stepfn.optim._schedules import Rate, check_rate
from stepfn.optim._transform import Optimizer, Settings
from stepfn.printing import call_repr
from stepfn.tensors import ops
from stepfn.tensors.flat import unpack
from stepfn.tensors.pytree import Tree


def adafactor(
    lr: Rate = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Optimizer:
    """`torch.optim.Adafactor`. `lr` is a number or a function of the count of applied updates."""
    check_rate("lr", lr)
    if not (isinstance(beta2_decay, Real) and beta2_decay <= 0):
        raise ArgumentError(f"beta2_decay must be a number, at most 0, not {beta2_decay!r}.")
    check_length("eps", eps, 2)
    if eps[0] is not None:
        check_number("eps[0]", eps[0])
    check_number("eps[1]", eps[1])
    if not (isinstance(d, Real) and d >= 1):
        raise ArgumentError(f"d must be a number, at least 1, not {d!r}.")
    check_number("weight_decay", weight_decay)
    check_flag("maximize", maximize)
    return Adafactor(lr, beta2_decay, eps, d, weight_decay, maximize)


@attrs.frozen(repr=False, eq=False)
class Adafactor(Descent):
    """A vector is not factored: its `row_var` is its whole variance, and `col_var` goes unread."""

    beta2_decay: float
    eps: tuple[float | None, float]
    d: float
    weight_decay: float
    maximize: bool

    def __repr__(self) -> str:
        return call_repr(adafactor, self)

    def is_elementwise(self) -> bool:
        return False

    def init_state(self, params: Tree) -> Tree:
        check_real("adafactor", params)
        zeros = unpack(ops.zeros(params))
        rows, columns = ops.map(_row_means, zeros), ops.map(_column_means, zeros)
        return {"step": ops.counts(params), "row_var": rows, "col_var": columns}

    def compute(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, settings: Settings
    ) -> tuple[Tree, Tree]:
        lr = settings["lr"][0]
        grads = ops.map(ops.widen, penalized(grads, params, 0, self.maximize))
        step = ops.map(lambda n: n + 1, opt_state["step"])
        share = ops.map(lambda n: n.to(lr.dtype) ** self.beta2_decay, step)
        rate = ops.map(lambda n: torch.minimum(lr, n.to(lr.dtype).rsqrt()), step)

        rows = ops.map(_blend, opt_state["row_var"], ops.map(_row_means, unpack(grads)), share)
        columns = ops.map(
            _blend, opt_state["col_var"], ops.map(_column_means, unpack(grads)), share
        )
        updates = per_tensor(self._descend, grads, params, rows, columns, rate)
        new_state = {"step": step, "row_var": rows, "col_var": columns}
        return decayed(updates, params, lr, self.weight_decay), new_state

    def _descend(
        self, grad: Tensor, param: Tensor, rows: Tensor, columns: Tensor, rate: Tensor
    ) -> Tensor:
        eps = torch.finfo(param.dtype).eps if self.eps[0] is None else self.eps[0]
        tiny, variance = torch.finfo(grad.dtype).tiny, rows
        if grad.ndim > 1:
            variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=max(eps, tiny))
        direction = grad * variance.clamp(min=max(eps * eps, tiny)).rsqrt()
        size = _rms(param).clamp(min=self.eps[1]) / (_rms(direction) / self.d).clamp(min=1)
        return direction * ops.hoist(size * -rate.to(size.dtype))


def _row_means(grad: Tensor) -> Tensor:
    return grad.square().mean(-1, keepdim=True) if grad.ndim > 1 else grad.square()


def _column_means(grad: Tensor) -> Tensor:
    return grad.square().mean(-2, keepdim=True) if grad.ndim > 1 else grad.new_zeros(())


def _blend(old: Tensor, new: Tensor, share: Tensor) -> Tensor:
    return old.lerp(new, share.to(old.dtype))


def _rms(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(ops.widen(tensor))
    return norm / math.sqrt(tensor.numel())
