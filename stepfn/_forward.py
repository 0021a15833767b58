"""The stage that a backend compiles for each microbatch: the loss, and its bookkeeping."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _pytree, _tree
from ._errors import LossError
from ._loss import Context, as_loss, as_metrics, as_weight
from ._pytree import Tree
from ._stack import Batch


class Question(NamedTuple):
    """All that a microbatch's loss depends on, besides the model."""

    loss_fn: Callable[..., Any]
    batch: Batch
    context: Context | None
    examples: Tensor  # the weight of a bare mean
    scale: Tensor | None
    attached: bool = False  # whether the caller may differentiate the results

    def private_copy(self) -> "Question":
        """One whose tensors the loss function may write to, or mark as requiring grad."""

        def copy(leaf: Any) -> Any:
            if isinstance(leaf, PackedSequence):
                return leaf._replace(data=copy(leaf.data))
            if not isinstance(leaf, Tensor):
                return leaf
            return (leaf.detach() if leaf.requires_grad and not self.attached else leaf).clone()

        context = self.context
        if context is not None:
            carry = _pytree.map_leaves(copy, context.carry)
            context = Context(copy(context.updates), context.training, carry)
        return self._replace(batch=_pytree.map_leaves(copy, self.batch), context=context)


class Outcome(NamedTuple):
    """A microbatch's loss, tidied. With weight zero the total and the metrics are zero."""

    objective: Tensor  # what is differentiated
    factor: Tensor  # what turns its gradient into that of the total
    total: Tensor
    weight: Tensor
    metrics: dict[str, Tensor]
    carry: Tree


def forward(model: Any, question: Question) -> Outcome:
    loss_fn, batch, context, examples, scale, attached = question
    result = loss_fn(model, batch) if context is None else loss_fn(model, batch, context)
    loss = as_loss(result, examples)
    if loss.total.is_meta:
        raise LossError(
            "The loss was computed from a tensor that the model derived from its parameters "
            "before step.init(). Compute that tensor in forward(), from the parameters."
        )
    total = _tree.widen(loss.total).reshape(()).to(examples.device)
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
    metrics = as_metrics(loss.metrics, total.device)
    metrics = {name: torch.where(empty, 0, value) for name, value in metrics.items()}
    return Outcome(objective, factor, total, weight, metrics, _pytree.map_tensors(keep, loss.carry))
