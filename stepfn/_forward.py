"""The stage that a backend compiles for each microbatch: the loss, and its bookkeeping."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _batch, _cut, _metrics, _pytree, _terms, _tree
from ._errors import LossError
from ._loss import Context, as_loss, as_weight
from ._metrics import Part, Parts
from ._pytree import Tree
from ._stack import Batch
from ._terms import Counts, Terms


class Question(NamedTuple):
    """All that a microbatch's loss depends on, besides the model."""

    loss_fn: Callable[..., Any]
    batch: Batch
    context: Context | None
    examples: Tensor  # the weight of a bare mean
    scale: Tensor | None
    counts: Counts  # of this microbatch, under `with_totals`
    totals: Counts  # and of the whole step
    attached: bool = False  # whether the caller may differentiate the results

    def private_copy(self) -> "Question":
        """One whose tensors the loss function may write to, or mark as requiring grad."""

        def copy(leaf: Tensor) -> Tensor:
            return (leaf.detach() if leaf.requires_grad and not self.attached else leaf).clone()

        context = self.context
        if context is not None:
            updates, carry, totals = _pytree.map_tensors(
                copy, (context.updates, context.carry, context.totals)
            )
            context = Context(updates, context.training, carry, totals)
        return self._replace(batch=_batch.moved(self.batch, copy), context=context)


class Outcome(NamedTuple):
    """A microbatch's loss, tidied. With weight zero the total and the metrics are zero."""

    objective: Tensor  # what is differentiated
    factor: Tensor  # what turns its gradient into that of the total
    total: Tensor
    weight: Tensor
    metrics: Parts
    carry: Tree
    guessed: bool  # whether the loss was a bare mean


def forward(model: Any, question: Question) -> Outcome:
    loss_fn, batch, context, examples, scale, counts, totals, attached = question
    result = loss_fn(model, batch) if context is None else loss_fn(model, batch, context)
    if isinstance(result, Terms):
        result = _terms.as_loss(result, counts, totals)
    loss = as_loss(result, examples)
    if loss.total.is_meta:
        raise LossError(
            "The loss was computed from a tensor that the model derived from its parameters "
            "before step.init(). Compute that tensor in forward(), from the parameters."
        )
    total = _tree.widen(_cut.whole(loss.total)).reshape(()).to(examples.device)
    weight = as_weight(loss.weight, total)

    # The mean is differentiated, as in a plain loop: a sum would overflow in fp16, and hooks and
    # custom backward passes would see gradients of another size.
    objective, factor = _tree.divide(total, weight), weight.to(total.dtype, copy=True)
    if scale is not None:
        objective, factor = objective * scale, factor / scale

    # Detaching must happen in the stage. If a compiled graph returned these attached, parameters
    # that only they reach would get gradients of zero and count as used.
    def keep(tensor: Tensor) -> Tensor:
        return (tensor if attached else tensor.detach()).clone()

    empty = weight == 0
    # A negative weight on a device cannot raise without a synchronisation, so it spoils the loss.
    total = torch.where(weight < 0, torch.nan, torch.where(empty, 0, keep(total)))
    metrics = _metrics.as_parts(loss.metrics, weight)
    for name, count in counts.items():
        if name in metrics:
            raise LossError(f"{name!r} names both a count and a metric or term. Rename one.")
        metrics[name] = Part("Sum", count, weight)
    metrics = _metrics.only_if(~empty, metrics) if metrics else {}
    carry = _pytree.map_tensors(keep, loss.carry)
    return Outcome(objective, factor, total, weight, metrics, carry, isinstance(result, Tensor))
