"""Stochastic gradient descent."""

import attrs
import torch
from torch import Tensor

from stepfn.errors import ArgumentError, check_flag, check_number
from stepfn.optim._descent import Elementwise, penalized
from stepfn.optim._schedules import Rate, check_rate
from stepfn.optim._transform import Optimizer, Settings, Updates
from stepfn.printing import call_repr
from stepfn.tensors import ops
from stepfn.tensors.pytree import Tree


def sgd(
    lr: Rate = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Optimizer:
    """`torch.optim.SGD`, as a pure optimizer.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        momentum: The decay of the velocity.
        dampening: The share of each gradient that the velocity leaves out.
        weight_decay: This times each parameter is added to its gradient.
        nesterov: Use Nesterov's momentum.
        maximize: Climb the loss.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.sgd(0.5, momentum=0.9))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-1.5000)
    """
    check_rate("lr", lr)
    check_number("momentum", momentum)
    check_number("dampening", dampening)
    check_number("weight_decay", weight_decay)
    check_flag("nesterov", nesterov)
    check_flag("maximize", maximize)
    if nesterov and (momentum == 0 or dampening != 0):
        raise ArgumentError("nesterov=True needs a momentum above 0 and no dampening.")
    return Sgd(lr, momentum, dampening, weight_decay, nesterov, maximize)


@attrs.frozen(repr=False, eq=False)
class Sgd(Elementwise):
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    maximize: bool

    def __repr__(self) -> str:
        return call_repr(sgd, self)

    def init_state(self, params: Tree) -> Tree:
        if not self.momentum:
            return {}
        return {"step": ops.counts(params), "momentum_buffer": ops.zeros(params)}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        grads = penalized(grads, params, self.weight_decay, self.maximize)
        if self.momentum:
            step = opt_state["step"]
            velocity = ops.map(self._accelerate, opt_state["momentum_buffer"], grads, step)
            opt_state = {"step": ops.map(lambda n: n + 1, step), "momentum_buffer": velocity}
            if self.nesterov:
                grads = ops.map(lambda g, v: g.add(v, alpha=self.momentum), grads, velocity)
            else:
                grads = velocity
        return ops.scale(grads, -settings["lr"][0]), opt_state

    def _accelerate(self, velocity: Tensor, grad: Tensor, step: Tensor) -> Tensor:
        if self.dampening:  # which spares a parameter's first gradient
            grad = torch.where(step == 0, grad, grad * (1 - self.dampening))
        return grad.add(velocity, alpha=self.momentum)
