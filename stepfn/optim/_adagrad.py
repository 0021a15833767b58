"""Adagrad."""

import attrs
import torch
from torch import Tensor

from stepfn.errors import check_flag, check_number
from stepfn.optim._descent import Elementwise, by_parts, over_root, penalized
from stepfn.optim._schedules import Rate, check_rate
from stepfn.optim._transform import Optimizer, Settings, Updates
from stepfn.printing import call_repr
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, unpack
from stepfn.tensors.pytree import Tree


def adagrad(
    lr: Rate = 1e-2,
    lr_decay: float = 0,
    weight_decay: float = 0,
    initial_accumulator_value: float = 0,
    eps: float = 1e-10,
    *,
    maximize: bool = False,
) -> Optimizer:
    """`torch.optim.Adagrad`, as a pure optimizer.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        lr_decay: The rate is divided by one plus this times the count of updates.
        weight_decay: This times each parameter is added to its gradient.
        initial_accumulator_value: The first sum of squares.
        eps: Added to the denominator.
        maximize: Climb the loss.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.adagrad(0.5))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-0.5000)
    """
    check_rate("lr", lr)
    check_number("lr_decay", lr_decay)
    check_number("weight_decay", weight_decay)
    check_number("initial_accumulator_value", initial_accumulator_value)
    check_number("eps", eps)
    check_flag("maximize", maximize)
    return Adagrad(lr, lr_decay, weight_decay, initial_accumulator_value, eps, maximize)


@attrs.frozen(repr=False, eq=False)
class Adagrad(Elementwise):
    lr_decay: float
    weight_decay: float
    initial_accumulator_value: float
    eps: float
    maximize: bool

    def __repr__(self) -> str:
        return call_repr(adagrad, self)

    def init_state(self, params: Tree) -> Tree:
        fill = by_parts(lambda zero: zero + self.initial_accumulator_value)
        total = ops.map(fill, unpack(zeros := ops.zeros(params)))  # and not the padding
        if isinstance(zeros, FlatTree):
            total = zeros.refill(zeros.layout.flatten(total))
        return {"step": ops.counts(params), "sum": total}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        lr, step = settings["lr"][0], opt_state["step"]
        grads = penalized(grads, params, self.weight_decay, self.maximize)
        total = ops.map(by_parts(lambda s, g: torch.addcmul(s, g, g)), opt_state["sum"], grads)

        def descend(grad: Tensor, total: Tensor, step: Tensor) -> Tensor:
            size = -lr / (1 + step.to(lr.dtype) * self.lr_decay)
            return over_root(grad, total, self.eps) * ops.hoist(size.to(total.dtype))

        updates = ops.map(by_parts(descend), grads, total, step)
        return updates, {"step": ops.map(lambda n: n + 1, step), "sum": total}
