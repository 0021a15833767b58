"""What the optimizers with a learning rate have in common."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from stepfn.errors import ArgumentError, check_number
from stepfn.optim._schedules import Rate, rate_at
from stepfn.optim._transform import Facts, Settings, Ties, Transform
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import ShardInfo


@attrs.frozen(repr=False, eq=False)
class Descent(Transform):
    """A transform that turns a gradient into a step down the loss."""

    lr: Rate

    @property
    def facts(self) -> Facts:
        return Facts(descends=True, shardable=True, elementwise=isinstance(self, Elementwise))

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        return {"lr": rate_at(self.lr, count)[None]}


class Elementwise(Descent):
    __slots__ = ()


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


def penalized(grads: Tree, params: Tree, weight_decay: float, maximize: bool) -> Tree:
    """The gradient of what is minimized: the loss or its negative, with an L2 penalty."""
    if maximize:
        grads = ops.map(torch.neg, grads)
    if weight_decay:
        grads = ops.map(lambda g, p: g.add(p, alpha=weight_decay), grads, params)
    return grads


def decayed(updates: Tree, params: Tree, lr: Tensor, weight_decay: float) -> Tree:
    """The updates with a decoupled weight decay."""
    if not weight_decay:
        return updates
    return ops.map(lambda u, p: ops.add_times(u, p, -lr * weight_decay), updates, params)


def average(means: Tree, grads: Tree, beta: float) -> Tree:
    """The next value of an exponential moving average."""
    return ops.map(lambda m, g: m.lerp(g.to(m.dtype), 1 - beta), means, grads)


def average_square(squares: Tree, grads: Tree, beta: float) -> Tree:
    """The next value of an exponential moving average of squares."""
    blend = by_parts(lambda square, g: torch.addcmul(square * beta, g, g, value=1 - beta))
    return ops.map(blend, squares, grads)


def over_root(grad: Tensor, square: Tensor, eps: float) -> Tensor:
    """`grad / (sqrt(square) + eps)`. The floor keeps 0 / 0 out of padding when eps is 0."""
    return grad / (sqrt(square) + max(eps, torch.finfo(square.dtype).tiny))


def sqrt(square: Tensor) -> Tensor:
    """A square root whose derivative at zero is zero, for differentiating through a step."""
    if not square.requires_grad:
        return square.sqrt()
    zero = square == 0
    return torch.where(zero, 0, torch.where(zero, 1, square).sqrt())


def by_parts(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Treat a complex number as two real ones, as `torch.optim` does."""

    def apply(*tensors: Tensor) -> Tensor:
        if not tensors[0].is_complex():
            return fn(*tensors)
        real = fn(*[x.real if x.is_complex() else x for x in tensors])
        return torch.complex(real, fn(*[x.imag if x.is_complex() else x for x in tensors]))

    return apply


def wide_copy(param: Tensor) -> Tensor:
    """A parameter for a torch optimizer to write to, in fp32 or wider.

    It is contiguous, as the restored state is: fused kernels take the two to have the same strides.
    """
    return param.new_empty(param.shape, dtype=ops.wide(param.dtype)).copy_(param.detach())


def per_tensor(fn: Callable[..., Tensor], tree: Tree, *rest: Tree) -> Tree:
    """`fn(leaf, info, *other_leaves)` for each parameter, as a plain tree.

    Of a sharded tensor `fn` gets this rank's part, and must keep its padding at zero. `info` is the
    `ShardInfo` of the leaf of `tree`.
    """
    if isinstance(tree, FlatTree):
        infos = tree.layout.unflatten(tree.layout.shard_infos)
    else:
        infos = ops.map(lambda leaf: ShardInfo(tuple(leaf.shape)), tree)
    return ops.map(fn, parts(tree), infos, *map(parts, rest))


def parts(tree: Tree) -> Tree:
    """A plain tree of what this rank holds, with no DTensors."""
    return tree.layout.unflatten(tree.leaves()) if isinstance(tree, FlatTree) else tree


def packed_as(like: Tree, result: Tree) -> Tree:
    """A result of `per_tensor`, flat if `like` is."""
    return like.refill(pytree.leaves(result)) if isinstance(like, FlatTree) else result
