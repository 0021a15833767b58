"""The stage that a backend compiles for each microbatch: the loss, and its bookkeeping."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stepfn.core import Batch
from stepfn.core.batch import map_batch
from stepfn.core.loss import Context, Loss, Terms, as_loss, as_weight, check_scalar, terms_as_loss
from stepfn.core.stage_runner import StageKind
from stepfn.errors import LossError
from stepfn.execution.denominator import (
    IN_PIECES,
    Denominators,
    WatchAgain,
    bare_weight,
    traced_denominators,
)
from stepfn.metrics.rules import Counts, MetricValue, MetricValues, part_metrics
from stepfn.tensors import ops, pytree
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import full_tensor


class LossInputs(NamedTuple):
    """All that a microbatch's loss depends on, besides the model."""

    loss_fn: Callable[..., Any]
    batch: Batch
    context: Context | None
    examples: Tensor  # the weight of a bare loss that has no other
    scale: Tensor | None
    counts: Counts  # of this microbatch, under `with_totals`
    totals: Counts  # and of the whole step
    attached: bool = False  # whether the caller may differentiate the results
    # Whether to watch for cross-entropies. The last two say what the loss is expected to be.
    watch: Literal["always", "never", "bare", "explicit"] = "never"
    alone: bool = False  # whether it is one example, which counts as one whatever its labels

    def private_copy(self) -> "LossInputs":
        """One whose tensors the loss function may write to, or mark as requiring grad."""

        def copy(leaf: Tensor) -> Tensor:
            return (leaf.detach() if leaf.requires_grad and not self.attached else leaf).clone()

        context = self.context
        if context is not None:
            updates, carry, totals = pytree.map_tensors(
                copy, (context.updates, context.carry, context.totals)
            )
            context = Context(updates, context.training, carry, totals)
        return self._replace(batch=map_batch(self.batch, copy), context=context)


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
    loss_fn, batch, context, examples, scale, counts, totals, attached, watch, alone = inputs
    if watch in ("always", "bare") and not torch.compiler.is_compiling():
        result, found = _watched(model, inputs)
    else:
        traced_denominators()  # which are not this loss's
        result = loss_fn(model, batch) if context is None else loss_fn(model, batch, context)
        found = [] if watch in ("never", "explicit") else [*traced_denominators(), *IN_PIECES]
    counted_by: Any = None
    if isinstance(result, Terms):
        result = terms_as_loss(result, counts, totals)
    elif isinstance(result, Tensor):
        if watch == "explicit":
            raise WatchAgain
        check_scalar("The loss", result)
        weight = bare_weight(result, found, examples)
        result = Loss.from_mean(result, (weight != 0).long() if alone else weight)
        counted_by = "labels" if len(found) == 1 else "examples"
    loss = as_loss(result)
    if loss.total.is_meta:
        raise LossError(
            "The loss was computed from a tensor that the model derived from its parameters "
            "before step.init(). Compute that tensor in forward(), from the parameters."
        )
    total = ops.widen(full_tensor(loss.total)).reshape(()).to(examples.device)
    weight = as_weight(loss.weight, total)

    # The mean is differentiated, as in a plain loop: a sum would overflow in fp16, and hooks and
    # custom backward passes would see gradients of another size.
    objective, factor = ops.divide(total, weight), weight.to(total.dtype, copy=True)
    if scale is not None:
        objective, factor = objective * scale, factor / scale

    # Detaching must happen in the stage. If a compiled graph returned these attached, parameters
    # that only they reach would get gradients of zero and count as used.
    def keep(tensor: Tensor) -> Tensor:
        return (tensor if attached else tensor.detach()).clone()

    empty = weight == 0
    # A negative weight on a device cannot raise without a synchronisation, so it spoils the loss.
    total = torch.where(weight < 0, torch.nan, torch.where(empty, 0, keep(total)))
    metrics = part_metrics(loss.metrics, weight)
    for name, count in counts.items():
        if name in metrics:
            raise LossError(f"{name!r} names both a count and a metric or term. Rename one.")
        metrics[name] = MetricValue("Sum", torch.where(empty, 0, count), weight)
    carry = pytree.map_tensors(keep, loss.carry)
    return LossOutputs(objective, factor, total, weight, metrics, carry, counted_by)


def _watched(model: Any, inputs: LossInputs) -> tuple[object, list[Tensor]]:
    loss_fn, batch, context = inputs[:3]
    with Denominators() as mode:
        result = loss_fn(model, batch) if context is None else loss_fn(model, batch, context)
    if inputs.watch == "bare" and mode.has_slowed_attention and not isinstance(result, Tensor):
        raise WatchAgain
    return result, mode.found or IN_PIECES
