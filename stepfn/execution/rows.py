"""The loss functions into which `cached_grad` cuts a loss: up to the rows, and from the rows on."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.core import Batch
from stepfn.core.loss import Loss
from stepfn.errors import LossError
from stepfn.tensors import ops, pytree
from stepfn.tensors.pytree import Tree

# For each leaf of the rows its gradient, or `None` if the loss does not reach it.
Slopes = list[Tensor | None]


@attrs.frozen(eq=False)
class Embed:
    """A loss whose gradient is that of the rows times their slopes. It carries the rows out."""

    embed_fn: Callable[..., Tree]

    def __call__(self, model: Any, inputs: tuple[Batch, Slopes | None]) -> Loss:
        batch, slopes = inputs
        rows = self.embed_fn(model, batch)
        leaves = pytree.tensors(rows)
        if slopes is None:
            terms = [ops.widen(x).sum() for x in leaves if x.is_floating_point()]
        else:
            pairs = zip(leaves, slopes, strict=True)
            terms = [(ops.widen(x) * slope).sum() for x, slope in pairs if slope is not None]
        return Loss(sum(terms, torch.zeros(())), 1, carry=rows)


@attrs.frozen(eq=False)
class Head:
    """The user's loss, which tells `note(index, gradient)` of each leaf of the rows."""

    loss_fn: Callable[..., Any]

    def __call__(self, model: Any, inputs: tuple[Tree, Callable[..., None]], *context: Any) -> Any:
        (rows, note), indices = inputs, itertools.count()

        def tapped(leaf: Tensor) -> Any:
            index = next(indices)
            if not (leaf.is_floating_point() and torch.is_grad_enabled()):
                return leaf
            tap: Callable[..., Tensor] = _Tap.apply
            return tap(leaf.requires_grad_(), functools.partial(note, index))

        return self.loss_fn(model, pytree.map_tensors(tapped, rows), *context)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, note: Callable[[Tensor], None]) -> Tensor:
        ctx.note = note
        return leaf.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.note(gradient)
        return None, None


@attrs.frozen(eq=False)
class Whole:
    """Both as one loss, of a list of microbatches."""

    embed_fn: Callable[..., Tree]
    loss_fn: Callable[..., Any]

    def __call__(self, model: Any, parts: list[Batch], *context: Any) -> Any:
        return self.loss_fn(model, joined_rows([self.embed_fn(model, x) for x in parts]), *context)


def checked_rows(rows: Tree, examples: int) -> Tree:
    for path, leaf in list(pytree.walk(rows)) or [((), None)]:
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (examples,):
            raise LossError(
                f"embed_fn returned {pytree.summary(leaf)} as {pytree.describe('rows', path)}, but "
                f"must return tensors with a row for each of the {examples} examples."
            )
    return rows


def joined_rows(parts: list[Tree]) -> Tree:
    def join(*leaves: Tensor) -> Tensor:
        check_row_shapes([leaf.shape[1:] for leaf in leaves])
        return torch.cat(leaves)

    return ops.map(join, *parts)


def check_row_shapes(shapes: Sequence[object]) -> None:
    for shape in shapes:
        if shape != shapes[0]:
            raise LossError(
                f"embed_fn gave rows of shape {shapes[0]} for one part of the batch and {shape} "
                "for another. Pool or pad them to one shape."
            )
