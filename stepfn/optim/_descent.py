"""What the optimizers with a learning rate have in common."""

import attrs
from torch import Tensor

from stepfn.errors import ArgumentError, check_number
from stepfn.optim._decay_mask import Ties
from stepfn.optim._schedules import Rate, rate_at
from stepfn.optim._transform import Settings, Transform
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree


@attrs.frozen(repr=False, eq=False)
class Descent(Transform):
    """A transform that turns a gradient into a step down the loss."""

    lr: Rate

    def descends(self) -> bool:
        return True

    def is_shardable(self) -> bool:
        return True

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        return {"lr": rate_at(self.lr, count)[None]}


class Elementwise(Descent):
    __slots__ = ()

    def is_elementwise(self) -> bool:
        return True


def check_length(name: str, values: object, length: int) -> None:
    if not isinstance(values, tuple | list) or len(values) != length:
        raise ArgumentError(f"{name} must be a tuple of {length} numbers, not {values!r}.")


def check_betas(betas: tuple[float, float]) -> None:
    check_length("betas", betas, 2)
    check_number("betas[0]", betas[0], below=1)
    check_number("betas[1]", betas[1], below=1)


def check_real(optimizer: str, params: Tree) -> None:
    for name, param in by_name(params).items():
        if param.is_complex():
            raise ArgumentError(
                f"{optimizer}() takes only real parameters, but {name!r} is complex. Give it to "
                f"another optimizer: groups({{{name!r}: adamw()}}, default={optimizer}())."
            )
