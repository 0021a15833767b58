"""What the optimizers with a learning rate have in common."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.errors import ArgumentError, check_number
from stepfn.optim._schedules import Rate, Schedule, check_rate, rate_at
from stepfn.optim._transform import (
    Facts,
    Mask,
    ModelNames,
    Settings,
    Ties,
    Transform,
    as_mask,
    as_transform,
    check_mask,
    decaying,
)
from stepfn.printing import call_repr
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import ShardInfo


@attrs.frozen(repr=False, eq=False)
class Descent(Transform):
    """A transform that turns a gradient into a step down the loss.

    Its fields are the arguments of the function `made_by`, which checks them.
    """

    lr: Rate
    weight_decay: float | Schedule = attrs.field(default=0, kw_only=True)
    mask: Mask | None = attrs.field(default=None, kw_only=True, converter=as_mask)

    def __attrs_post_init__(self) -> None:
        check_rate("lr", self.lr)
        if not callable(self.weight_decay):
            check_number("weight_decay", self.weight_decay)

    @property
    def made_by(self) -> Callable[..., Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return call_repr(self.made_by, self)

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(self.made_by).parameters}

    def with_arguments(self, changes: Mapping[str, Any]) -> Transform:
        own = self.arguments()
        if unknown := changes.keys() - own.keys():
            raise ArgumentError(
                f"A parameter group sets {min(unknown)!r}, but {self} takes only {list(own)}. "
                "Delete that key, or use the optimizer that the groups were made for."
            )
        return as_transform(self.made_by(**{**own, **changes}))

    @property
    def facts(self) -> Facts:
        return Facts(descends=True, shardable=True, elementwise=isinstance(self, Elementwise))

    def user_code(self) -> list[Any]:
        return [*super().user_code(), *filter(callable, [self.weight_decay])]

    def check_names(self, model: ModelNames) -> None:
        if isinstance(self.mask, frozenset):
            check_mask(self.mask, model)

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        decays = ops.flags(params, decaying(self.mask, ops.names(params), ties))
        settings = {"lr": rate_at(self.lr, count)[None], "decays": decays}
        if callable(self.weight_decay):
            settings["weight_decay"] = rate_at(self.weight_decay, count, "weight_decay")[None]
        return settings

    def penalized(self, grads: Tree, params: Tree, settings: Settings, maximize: bool) -> Tree:
        """The gradient of what is minimized: the loss or its negative, with an L2 penalty."""
        return _plus_decay(signed(grads, maximize), params, settings, self.weight_decay, 1)

    def decayed(self, updates: Tree, params: Tree, settings: Settings) -> Tree:
        """The updates with a decoupled weight decay."""
        return _plus_decay(updates, params, settings, self.weight_decay, -settings["lr"][0])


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


def _plus_decay(tree: Tree, params: Tree, settings: Settings, decay: Any, factor: Any) -> Tree:
    if not decay:
        return tree
    decay = settings["weight_decay"][0] if "weight_decay" in settings else decay
    dtype = settings["lr"].dtype
    each = ops.map(lambda flag: flag.to(dtype) * decay * factor, settings["decays"])
    return ops.map(ops.add_times, tree, params, each)


def signed(grads: Tree, maximize: bool) -> Tree:
    return ops.map(torch.neg, grads) if maximize else grads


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
