"""The stage that a backend compiles for each microbatch: the loss, and its bookkeeping."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core import Batch
from stepfn.core.batch import map_batch
from stepfn.core.loss import Context, Terms, as_weight, check_scalar, checked_loss, terms_as_loss
from stepfn.errors import LossError
from stepfn.execution.denominator import (
    IN_PIECES,
    Denominators,
    WatchAgain,
    bare_weight,
    traced_denominators,
)
from stepfn.execution.stage import StageKind
from stepfn.metrics.rules import Counts, MetricValue, MetricValues, part_metrics
from stepfn.tensors import mirrors, ops, pytree
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import full_tensor


class LossInputs(NamedTuple):
    """All that a microbatch's loss depends on, besides the model."""

    # The weight of a bare loss that has no other. Dynamo guards each value ahead of a first tensor.
    examples: Tensor
    loss_fn: Callable[..., Any]
    batch: Batch
    context: Context | None
    scale: Tensor | None
    counts: Counts  # of this microbatch, under `with_totals`
    totals: Counts  # and of the whole step
    attached: bool = False  # whether the caller may differentiate the results
    # Whether to watch for cross-entropies. The last two say what the loss is expected to be.
    watch: Literal["always", "never", "bare", "explicit"] = "always"
    alone: bool = False  # whether it is one example, which counts as one whatever its labels

    def private_copy(self) -> "LossInputs":
        """One whose tensors the loss function may write to, or mark as requiring grad."""
        copy = _copy if self.attached else _detached_copy
        context = None if self.context is None else self.context._mapped(copy)  # noqa: SLF001
        batch = map_batch(self.batch, lambda x: mirrors.mapped(copy, x))
        return self._replace(batch=batch, context=context)


class LossOutputs(NamedTuple):
    """A microbatch's loss, tidied. With weight zero the total is zero."""

    objective: Tensor  # what is differentiated
    factor: Tensor  # what turns its gradient into that of the total
    total: Tensor
    weight: Tensor
    metrics: MetricValues
    carry: Tree
    counted_by: Literal["labels", "examples"] | None  # if the loss was bare


@StageKind.LOSS
def forward(model: Any, inputs: LossInputs) -> LossOutputs:
    examples, loss_fn, batch, context, scale, counts, totals, attached, watch, alone = inputs
    if watch in ("always", "bare") and not torch_private.is_compiling():
        result, found = _watched(model, inputs)
    else:
        traced_denominators()  # which are not this loss's
        result = loss_fn(model, batch) if context is None else loss_fn(model, batch, context)
        found = [] if watch in ("never", "explicit") else [*traced_denominators(), *IN_PIECES]
    if isinstance(result, Tensor):
        if watch == "explicit":
            raise WatchAgain("always")
        check_scalar("The loss", result)
        mean = _as_scalar(result, examples)
        weight = bare_weight(mean, found, examples)
        weight = (weight != 0).long() if alone else weight
        factor = ops.converted(weight, mean.dtype)
        total = (mean if attached else mean.detach()) * factor
        objective, metrics, carry = mean.clone(), {}, None
        counted_by: Any = "labels" if len(found) == 1 else "examples"
    else:
        loss = checked_loss(
            terms_as_loss(result, counts, totals) if isinstance(result, Terms) else result
        )
        total, counted_by = _as_scalar(loss.total, examples), None
        weight = as_weight(loss.weight, total)
        # The mean is differentiated, as in a plain loop: a sum would overflow in fp16, and hooks
        # and custom backward passes would see gradients of another size.
        factor = ops.converted(weight, total.dtype)
        objective = ops.divide(total, factor)
        # Detaching must happen in the stage. If a compiled graph returned these attached,
        # parameters that only they reach would get gradients of zero and count as used.
        total, carry = pytree.map_tensors(
            _copy if attached else _detached_copy, (total, loss.carry)
        )
        metrics = part_metrics(loss.metrics, weight)
    if not (ops.known(weight) or 0) > 0:
        # On a device a negative weight cannot raise without a wait, so its root spoils the loss.
        total = torch.where(weight > 0, total, factor.sqrt())
    if scale is not None:
        objective, factor = objective * scale, factor / scale
    for name, count in counts.items():
        if name in metrics:
            raise LossError(f"{name!r} names both a count and a metric or term. Rename one.")
        metrics[name] = MetricValue("Sum", torch.where(weight == 0, 0, count), weight)
    return LossOutputs(objective, factor, total, weight, metrics, carry, counted_by)


def _as_scalar(loss: Tensor, beside: Tensor) -> Tensor:
    if loss.is_meta:
        raise LossError(
            "The loss was computed from a tensor that the model derived from its parameters "
            "before step.init(). Compute that tensor in forward(), from the parameters."
        )
    loss = ops.widen(full_tensor(loss))
    return (loss.reshape(()) if loss.ndim else loss).to(beside.device)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


def _detached_copy(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def _watched(model: Any, inputs: LossInputs) -> tuple[object, list[Tensor]]:
    loss_fn, batch, context = inputs[1:4]
    mode = Denominators()
    with mode:  # After a graph break, torch 2.11 would lose a name that `as` has bound.
        result = loss_fn(model, batch) if context is None else loss_fn(model, batch, context)
    if inputs.watch == "bare" and mode.has_slowed_attention and not isinstance(result, Tensor):
        raise WatchAgain("never")
    return result, mode.found or IN_PIECES
