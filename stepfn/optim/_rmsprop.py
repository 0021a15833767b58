"""RMSprop."""

import attrs
import torch
from torch import Tensor

from stepfn.errors import check_flag, check_number
from stepfn.optim._descent import (
    Elementwise,
    average,
    average_square,
    by_parts,
    over_root,
    penalized,
)
from stepfn.optim._schedules import Rate, check_rate
from stepfn.optim._transform import Optimizer, Settings, Updates
from stepfn.printing import call_repr
from stepfn.tensors import ops
from stepfn.tensors.pytree import Tree


def rmsprop(
    lr: Rate = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum: float = 0,
    centered: bool = False,
    *,
    maximize: bool = False,
) -> Optimizer:
    """`torch.optim.RMSprop`, as a pure optimizer.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        alpha: The decay of the average of squares.
        eps: Added to the denominator.
        weight_decay: This times each parameter is added to its gradient.
        momentum: The decay of the velocity.
        centered: Divide by the gradient's standard deviation, and not by its root mean square.
        maximize: Climb the loss.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.rmsprop(0.25, alpha=0.75))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-0.5000)
    """
    check_rate("lr", lr)
    check_number("alpha", alpha, below=1)
    check_number("eps", eps)
    check_number("weight_decay", weight_decay)
    check_number("momentum", momentum)
    check_flag("centered", centered)
    check_flag("maximize", maximize)
    return RmsProp(lr, alpha, eps, weight_decay, momentum, centered, maximize)


@attrs.frozen(repr=False, eq=False)
class RmsProp(Elementwise):
    alpha: float
    eps: float
    weight_decay: float
    momentum: float
    centered: bool
    maximize: bool

    def __repr__(self) -> str:
        return call_repr(rmsprop, self)

    def init_state(self, params: Tree) -> Tree:
        kept = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum > 0}
        return {name: ops.zeros(params) for name, keep in kept.items() if keep}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        grads = penalized(grads, params, self.weight_decay, self.maximize)
        square = average_square(opt_state["square_avg"], grads, self.alpha)
        new_state = {"square_avg": square}
        if self.centered:
            new_state["grad_avg"] = average(opt_state["grad_avg"], grads, self.alpha)
            square = ops.map(by_parts(_variance), square, new_state["grad_avg"])
        direction = ops.map(by_parts(lambda g, s: over_root(g, s, self.eps)), grads, square)
        if self.momentum:
            direction = new_state["momentum_buffer"] = ops.map(
                lambda d, v: d.add(v, alpha=self.momentum), direction, opt_state["momentum_buffer"]
            )
        return ops.scale(direction, -settings["lr"][0]), new_state


def _variance(square: Tensor, mean: Tensor) -> Tensor:
    """Rounding can take the difference below zero when the gradient is steady."""
    return torch.addcmul(square, mean, mean, value=-1).clamp(min=0)
