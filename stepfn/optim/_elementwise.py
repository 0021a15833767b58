"""SGD, Adagrad, RMSprop and Lion, whose updates go element by element, as Adam's do."""

import attrs
import torch
from torch import Tensor

from stepfn.errors import ArgumentError, check_flag, check_number
from stepfn.optim._descent import (
    Elementwise,
    average,
    average_square,
    by_parts,
    check_betas,
    over_root,
)
from stepfn.optim._schedules import Rate, Schedule
from stepfn.optim._transform import Mask, Optimizer, Settings, Updates
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, unpack
from stepfn.tensors.pytree import Tree


def sgd(
    lr: Rate = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float | Schedule = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    mask: Mask | None = None,
) -> Optimizer:
    """`torch.optim.SGD`, as a pure optimizer.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        momentum: The decay of the velocity.
        dampening: The share of each gradient that the velocity leaves out.
        weight_decay: This times each parameter is added to its gradient. It may be a schedule.
        nesterov: Use Nesterov's momentum.
        maximize: Climb the loss.
        mask: Which parameters decay: a collection of names, or a function from a name to a bool.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.sgd(0.5, momentum=0.9))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-1.5000)
    """
    check_number("momentum", momentum)
    check_number("dampening", dampening)
    check_flag("nesterov", nesterov)
    check_flag("maximize", maximize)
    if nesterov and (momentum == 0 or dampening != 0):
        raise ArgumentError("nesterov=True needs a momentum above 0 and no dampening.")
    return Sgd(lr, momentum, dampening, nesterov, maximize, weight_decay=weight_decay, mask=mask)


@attrs.frozen(repr=False, eq=False)
class Sgd(Elementwise):
    momentum: float
    dampening: float
    nesterov: bool
    maximize: bool

    made_by = staticmethod(sgd)

    def init_state(self, params: Tree) -> Tree:
        if not self.momentum:
            return {}
        return {"step": ops.counts(params), "momentum_buffer": ops.zeros(params)}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        grads = self.penalized(grads, params, settings, self.maximize)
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


def adagrad(
    lr: Rate = 1e-2,
    lr_decay: float = 0,
    weight_decay: float | Schedule = 0,
    initial_accumulator_value: float = 0,
    eps: float = 1e-10,
    *,
    maximize: bool = False,
    mask: Mask | None = None,
) -> Optimizer:
    """`torch.optim.Adagrad`, as a pure optimizer.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        lr_decay: The rate is divided by one plus this times the count of updates.
        weight_decay: This times each parameter is added to its gradient. It may be a schedule.
        initial_accumulator_value: The first sum of squares.
        eps: Added to the denominator.
        maximize: Climb the loss.
        mask: Which parameters decay: a collection of names, or a function from a name to a bool.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.adagrad(0.5))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-0.5000)
    """
    check_number("lr_decay", lr_decay)
    check_number("initial_accumulator_value", initial_accumulator_value)
    check_number("eps", eps)
    check_flag("maximize", maximize)
    return Adagrad(
        lr, lr_decay, initial_accumulator_value, eps, maximize, weight_decay=weight_decay, mask=mask
    )


@attrs.frozen(repr=False, eq=False)
class Adagrad(Elementwise):
    lr_decay: float
    initial_accumulator_value: float
    eps: float
    maximize: bool

    made_by = staticmethod(adagrad)

    def init_state(self, params: Tree) -> Tree:
        fill = by_parts(lambda zero: zero + self.initial_accumulator_value)
        total = ops.map(fill, unpack(zeros := ops.zeros(params)))  # and not the padding
        if isinstance(zeros, FlatTree):
            total = zeros.refill(zeros.layout.flatten(total))
        return {"step": ops.counts(params), "sum": total}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        lr, step = settings["lr"][0], opt_state["step"]
        grads = self.penalized(grads, params, settings, self.maximize)
        total = ops.map(by_parts(lambda s, g: torch.addcmul(s, g, g)), opt_state["sum"], grads)

        def descend(grad: Tensor, total: Tensor, step: Tensor) -> Tensor:
            size = -lr / (1 + step.to(lr.dtype) * self.lr_decay)
            return over_root(grad, total, self.eps) * ops.hoist(size.to(total.dtype))

        updates = ops.map(by_parts(descend), grads, total, step)
        return updates, {"step": ops.map(lambda n: n + 1, step), "sum": total}


def rmsprop(
    lr: Rate = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float | Schedule = 0,
    momentum: float = 0,
    centered: bool = False,
    *,
    maximize: bool = False,
    mask: Mask | None = None,
) -> Optimizer:
    """`torch.optim.RMSprop`, as a pure optimizer.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        alpha: The decay of the average of squares.
        eps: Added to the denominator.
        weight_decay: This times each parameter is added to its gradient. It may be a schedule.
        momentum: The decay of the velocity.
        centered: Divide by the gradient's standard deviation, and not by its root mean square.
        maximize: Climb the loss.
        mask: Which parameters decay: a collection of names, or a function from a name to a bool.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.rmsprop(0.25, alpha=0.75))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-0.5000)
    """
    check_number("alpha", alpha, below=1)
    check_number("eps", eps)
    check_number("momentum", momentum)
    check_flag("centered", centered)
    check_flag("maximize", maximize)
    return RmsProp(
        lr, alpha, eps, momentum, centered, maximize, weight_decay=weight_decay, mask=mask
    )


@attrs.frozen(repr=False, eq=False)
class RmsProp(Elementwise):
    alpha: float
    eps: float
    momentum: float
    centered: bool
    maximize: bool

    made_by = staticmethod(rmsprop)

    def init_state(self, params: Tree) -> Tree:
        kept = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum > 0}
        return {name: ops.zeros(params) for name, keep in kept.items() if keep}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        grads = self.penalized(grads, params, settings, self.maximize)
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


def lion(
    lr: Rate = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float | Schedule = 0,
    *,
    mask: Mask | None = None,
) -> Optimizer:
    """Lion (Chen et al., 2023), which steps by the sign of a momentum.

    Each update is:

        param -= lr * (sign(beta1 * exp_avg + (1 - beta1) * grad) + weight_decay * param)
        exp_avg = beta2 * exp_avg + (1 - beta2) * grad

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        betas: `beta1` and `beta2`.
        weight_decay: Each update shrinks the parameters by `lr` times this. It may be a schedule.
        mask: Which parameters decay: a collection of names, or a function from a name to a bool.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.lion(0.5))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-0.5000)
    """
    check_betas(betas)
    return Lion(lr, betas, weight_decay=weight_decay, mask=mask)


@attrs.frozen(repr=False, eq=False)
class Lion(Elementwise):
    betas: tuple[float, float]

    made_by = staticmethod(lion)

    def init_state(self, params: Tree) -> Tree:
        return {"exp_avg": ops.zeros(params)}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        lr, mean, (beta1, beta2) = settings["lr"][0], opt_state["exp_avg"], self.betas
        signs = ops.map(by_parts(_sign), average(mean, grads, beta1))
        updates = self.decayed(ops.scale(signs, -lr), params, settings)
        return updates, {"exp_avg": average(mean, grads, beta2)}


def _sign(tensor: Tensor) -> Tensor:
    """To torch the sign of NaN is 0, which would stop a parameter for good and in silence."""
    return torch.where(tensor.isnan(), tensor, tensor.sign())
