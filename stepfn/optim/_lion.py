"""Lion."""

import attrs
import torch
from torch import Tensor

from stepfn.errors import check_number
from stepfn.optim._descent import Elementwise, average, by_parts, check_betas, decayed
from stepfn.optim._schedules import Rate, check_rate
from stepfn.optim._transform import Optimizer, Settings, Updates
from stepfn.printing import call_repr
from stepfn.tensors import ops
from stepfn.tensors.pytree import Tree


def lion(
    lr: Rate = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0
) -> Optimizer:
    """Lion (Chen et al., 2023), which steps by the sign of a momentum.

    Each update is:

        param -= lr * (sign(beta1 * exp_avg + (1 - beta1) * grad) + weight_decay * param)
        exp_avg = beta2 * exp_avg + (1 - beta2) * grad

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        betas: `beta1` and `beta2`.
        weight_decay: Each update shrinks the parameters by `lr` times this.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.lion(0.5))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-0.5000)
    """
    check_rate("lr", lr)
    check_betas(betas)
    check_number("weight_decay", weight_decay)
    return Lion(lr, betas, weight_decay)


@attrs.frozen(repr=False, eq=False)
class Lion(Elementwise):
    betas: tuple[float, float]
    weight_decay: float

    def __repr__(self) -> str:
        return call_repr(lion, self)

    def init_state(self, params: Tree) -> Tree:
        return {"exp_avg": ops.zeros(params)}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        lr, mean, (beta1, beta2) = settings["lr"][0], opt_state["exp_avg"], self.betas
        signs = ops.map(by_parts(_sign), average(mean, grads, beta1))
        updates = decayed(ops.scale(signs, -lr), params, lr, self.weight_decay)
        return updates, {"exp_avg": average(mean, grads, beta2)}


def _sign(tensor: Tensor) -> Tensor:
    """To torch the sign of NaN is 0, which would stop a parameter for good and in silence."""
    return torch.where(tensor.isnan(), tensor, tensor.sign())
