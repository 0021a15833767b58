"""The arithmetic that optimizers share."""

from collections.abc import Callable

import torch
from torch import Tensor

from stepfn.tensors import ops
from stepfn.tensors.pytree import Tree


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
