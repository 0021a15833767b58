"""Adam and AdamW."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.errors import check_flag, check_number
from stepfn.optim._descent import (
    Elementwise,
    average,
    average_square,
    by_parts,
    check_betas,
    signed,
    sqrt,
)
from stepfn.optim._schedules import Rate, Schedule
from stepfn.optim._transform import Mask, Optimizer, Settings, Transform, Updates
from stepfn.tensors import ops
from stepfn.tensors.pytree import Tree

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def adam(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float | Schedule = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    mask: Mask | None = None,
) -> Optimizer:
    """`torch.optim.Adam`, as a pure optimizer.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        betas: The decay of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: This times each parameter is added to its gradient. It may be a schedule.
        amsgrad: Divide by the largest average of squares so far.
        maximize: Climb the loss.
        mask: Which parameters decay: a collection of names, or a function from a name to a bool.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.adam(0.5))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-0.5000)
    """
    return Adam(lr, betas, eps, amsgrad, maximize, False, weight_decay=weight_decay, mask=mask)


def adamw(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float | Schedule = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    mask: Mask | None = None,
) -> Optimizer:
    """`torch.optim.AdamW`, as a pure optimizer.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        betas: The decay of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Each update shrinks the parameters by `lr` times this. It may be a schedule.
        amsgrad: Divide by the largest average of squares so far.
        maximize: Climb the loss.
        mask: Which parameters decay: a collection of names, or a function from a name to a bool.

    Raises:
        ArgumentError: From `init`, if `mask` has a name that the model lacks.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.adamw(0.5, mask=lambda name: "bias" not in name))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-0.5000)
    """
    return Adam(lr, betas, eps, amsgrad, maximize, True, weight_decay=weight_decay, mask=mask)


@attrs.frozen(repr=False, eq=False)
class Adam(Elementwise):
    betas: tuple[float, float]
    eps: float
    amsgrad: bool
    maximize: bool
    decoupled: bool

    def __attrs_post_init__(self) -> None:
        Elementwise.__attrs_post_init__(self)
        check_betas(self.betas)
        check_number("eps", self.eps)
        check_flag("amsgrad", self.amsgrad)
        check_flag("maximize", self.maximize)

    @property
    def made_by(self) -> Callable[..., Any]:
        return adamw if self.decoupled else adam

    def with_arguments(self, changes: Mapping[str, Any]) -> Transform:
        own = dict(changes)
        if own.get("decoupled_weight_decay") is self.decoupled:  # as torch's own groups have it
            del own["decoupled_weight_decay"]
        return Elementwise.with_arguments(self, own)

    def init_state(self, params: Tree) -> Tree:
        moments = MOMENTS if self.amsgrad else MOMENTS[:2]
        return {"step": ops.counts(params), **{name: ops.zeros(params) for name in moments}}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        lr, (beta1, beta2) = settings["lr"][0], self.betas
        if self.decoupled:
            grads = signed(grads, self.maximize)
        else:
            grads = self.penalized(grads, params, settings, self.maximize)

        step = ops.map(lambda n: n + 1, opt_state["step"])
        mean = average(opt_state["exp_avg"], grads, beta1)
        square = average_square(opt_state["exp_avg_sq"], grads, beta2)
        new_state = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = ops.map(by_parts(torch.maximum), opt_state["max_exp_avg_sq"], square)
            new_state["max_exp_avg_sq"] = square

        def descend(mean: Tensor, square: Tensor, step: Tensor) -> Tensor:
            # lr * (mean / bias1) / (sqrt(square / bias2) + eps), with the scalars gathered.
            bias1, root2 = 1 - beta1 ** step.to(lr.dtype), (1 - beta2 ** step.to(lr.dtype)).sqrt()
            size = ops.hoist((-lr * root2 / bias1).to(mean.dtype))
            # The floor keeps 0 / 0 out of a packed tree's padding when eps is 0.
            eps = (self.eps * root2).to(mean.dtype).clamp(min=torch.finfo(mean.dtype).tiny)
            return mean / (sqrt(square) + ops.hoist(eps)) * size

        updates = ops.map(by_parts(descend), mean, square, step)
        return self.decayed(updates, params, settings) if self.decoupled else updates, new_state
