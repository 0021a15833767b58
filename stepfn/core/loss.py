"""What a loss function receives and returns."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from stepfn.compat import records
from stepfn.errors import LossError
from stepfn.metrics.rules import (
    Counts,
    Mean,
    Ratio,
    as_metric_values,
    check_metric_name,
    metric_tensor,
    metrics_if,
    term_mean,
)
from stepfn.tensors import ops, pytree
from stepfn.tensors.pytree import Tree


@attrs.frozen(init=False, eq=False)
class Loss:
    """A summed loss, and the weight that it sums over.

    A step trains on the sum of all totals over the sum of all weights. So its gradient is that of
    `(total / weight).backward()` on the whole batch, however the batch is split.

    Integer weights are summed exactly.

    Args:
        total: A scalar sum, such as `F.cross_entropy(..., reduction="sum")`.
        weight: The count of tokens, examples or boxes in it.
        metrics: By name. A tensor or a number is a mean with this weight. `Sum`, `Mean`, `Max` and
            `Concat` give other rules.
        carry: A pytree of tensors for the next microbatch, such as an RNN's state.

    Examples:
        >>> def loss_fn(model, batch):
        ...     ids, labels = batch
        ...     total = F.cross_entropy(model(ids), labels, reduction="sum")
        ...     return sf.Loss(total, weight=(labels != -100).sum())
        >>> grads, batch = sf.grad(loss_fn), (torch.tensor([0, 1]), torch.tensor([2, -100]))
        >>> grads(grads.init(nn.Embedding(2, 3)), batch).weight
        tensor(1)
    """

    total: Tensor
    weight: Tensor | float
    metrics: dict[str, Any]
    carry: Tree

    def __init__(
        self,
        total: Tensor,
        weight: Tensor | float,
        metrics: Mapping[str, Any] | None = None,
        carry: Tree = None,
    ) -> None:
        check_scalar("Loss.total", total)
        _check_weight(weight)
        records.fill(
            self, total=total, weight=weight, metrics=as_dict("Loss.metrics", metrics), carry=carry
        )

    @classmethod
    def from_mean(
        cls,
        mean: Tensor,
        weight: Tensor | float,
        metrics: Mapping[str, Any] | None = None,
        carry: Tree = None,
    ) -> "Loss":
        """The loss of a model that returns a mean, as those of Hugging Face do.

        Args:
            mean: The scalar mean. With a weight of zero it may be NaN.
            weight: What the mean has been divided by.
            metrics: As for `Loss`.
            carry: As for `Loss`.

        Examples:
            >>> sf.Loss.from_mean(torch.tensor(1.5), weight=4).total
            tensor(6.)
        """
        check_scalar("The loss", mean)
        _check_weight(weight)
        return cls(ops.widen(mean) * weight, weight, metrics, carry)


@attrs.frozen(init=False, eq=False)
class Context:
    """What a loss function gets as its third parameter, if that has no default or defaults to None.

    Args:
        updates: The count of applied updates, as a tensor.
        training: False under `eval_step`.
        carry: What the last microbatch returned as `Loss.carry`.
        totals: The counts of `with_totals`, over all microbatches and ranks.

    Examples:
        >>> grads = sf.grad(lambda w, x, context: w * x * (context.updates + 2))
        >>> grads(grads.init(torch.zeros(())), torch.tensor(3.0)).mean()
        tensor(6.)
    """

    _updates: Tensor | None
    training: bool
    carry: Tree
    totals: dict[str, Tensor]

    def __init__(
        self,
        updates: Tensor | None,
        training: bool,
        carry: Tree = None,
        totals: Mapping[str, Tensor] | None = None,
    ) -> None:
        records.fill(
            self,
            totals=as_dict("Context.totals", totals),
            _updates=updates,
            training=training,
            carry=carry,
        )

    @property
    def updates(self) -> Tensor:
        if self._updates is None:
            raise LossError(
                "Under as_loss() only your own loop knows the count of updates. Put it into the "
                "batch, as Shared(count)."
            )
        return self._updates

    def _mapped(self, fn: Callable[[Tensor], Tensor]) -> "Context":
        updates, carry, totals = pytree.map_tensors(fn, (self._updates, self.carry, self.totals))
        return Context(updates, self.training, carry, totals)


def checked_loss(result: object) -> Loss:
    if isinstance(result, Loss):
        return result
    raise LossError(
        f"The loss function returned {pytree.summary(result)}. Return a scalar tensor, or "
        "Loss(total, weight, metrics={...})."
    )


def as_weight(weight: Tensor | float, total: Tensor) -> Tensor:
    """The weight as a scalar beside the total: int64 for a count, so that its sums are exact."""
    if isinstance(weight, Tensor):
        dtype = total.dtype if weight.is_floating_point() else torch.int64
        return ops.placed(weight.detach().reshape(()), dtype, total.device)
    dtype = torch.int64 if isinstance(weight, (int, numbers.Integral)) else total.dtype
    return ops.constant(weight, dtype, total.device)


def as_dict(name: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise LossError(f"{name} must be a dict, not {pytree.summary(value)}.")
    return {} if value is None else dict(value)


def check_scalar(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        raise LossError(
            f"{name} must be a floating-point scalar tensor, but is {pytree.summary(value)}. "
            "Return a mean, or Loss(losses.sum(), weight=count)."
        )


def _check_weight(weight: Any) -> None:
    if isinstance(weight, Tensor) and weight.numel() == 1:
        if weight.requires_grad:
            raise LossError(
                "Loss.weight requires grad, but the division by it is not differentiated. Detach "
                "it, or divide in the loss function and return that mean."
            )
    elif not isinstance(weight, (int, float, numbers.Real)):
        raise LossError(
            f"Loss.weight must be a number or a scalar tensor, but is {pytree.summary(weight)}. "
            "For a mask, use mask.sum()."
        )
    elif weight < 0:
        raise negative_weight(weight)


def negative_weight(weight: object) -> LossError:
    return LossError(f"Loss.weight is {weight}, but a weight must not be negative.")


CountFn = Callable[[Any], Mapping[str, Any]]

PREFIX = "loss/"  # before a count's name, the metric for the part of the loss that it divides


@attrs.frozen(init=False, eq=False)
class Term:
    """One term of `Terms`, which is `coefficient * total / count`.

    Args:
        total: A scalar sum.
        per: The name of the count that divides it, from `with_totals`.
        coefficient: Its factor in the loss.

    Examples:
        >>> reward = sf.Term(torch.tensor(3.0), per="sentences", coefficient=0.5)
    """

    total: Tensor
    per: str
    coefficient: Tensor | float

    def __init__(self, total: Tensor, per: str, coefficient: Tensor | float = 1.0) -> None:
        check_scalar("Term.total", total)
        if not isinstance(per, str):
            raise LossError(
                f"Term.per is {pytree.summary(per)}, but must be the name of a count that "
                "with_totals() makes, such as 'tokens'."
            )
        records.fill(self, total=total, per=per, coefficient=coefficient)


@attrs.frozen(init=False, eq=False)
class Terms:
    """A loss of several terms, each with its own denominator. It needs `with_totals`.

    The loss is `sum(term.coefficient * term.total / totals[term.per])`.

    Args:
        terms: By name. Each is reported under its name, without its coefficient.
        metrics: As for `Loss`. A plain tensor is a mean by the first term's count.
        carry: As for `Loss`.

    Examples:
        >>> def loss_fn(w, x):
        ...     cells, rows = sf.Term((w * x).sum(), "cells"), sf.Term((w * x[:, 0]).sum(), "rows")
        ...     return sf.Terms({"all": cells, "first": rows})
        >>> grads = sf.with_totals(sf.grad(loss_fn), lambda x: {"cells": x.numel(), "rows": len(x)})
        >>> grads(grads.init(torch.ones(())), torch.tensor([[1.0, 5.0]])).mean()
        tensor(4.)
    """

    terms: dict[str, Term]
    metrics: dict[str, Any]
    carry: Tree

    def __init__(
        self,
        terms: Mapping[str, Term],
        metrics: Mapping[str, Any] | None = None,
        carry: Tree = None,
    ) -> None:
        terms = as_dict("Terms.terms", terms)
        if not terms or not all(isinstance(term, Term) for term in terms.values()):
            raise LossError("Terms takes a dict of at least one Term(total, per, coefficient).")
        records.fill(self, terms=terms, metrics=as_dict("Terms.metrics", metrics), carry=carry)


class Totals(NamedTuple):
    """The counts of a whole step, on their way down to the loss."""

    count_fn: CountFn
    items: tuple[tuple[str, Tensor], ...]
    verdicts: dict[object, tuple[Tensor, Tensor]]  # of `drop_nonfinite`, in earlier passes


def count_batch(count_fn: CountFn, batch: Any, device: torch.device) -> Counts:
    found = count_fn(batch)
    if not isinstance(found, Mapping) or not found:
        raise LossError(
            f"The function given to with_totals() returned {pytree.summary(found)}. Return a "
            "dict of counts, such as {'tokens': mask.sum()}."
        )
    counts = {}
    for name, value in found.items():
        check_metric_name(name)
        counts[name] = _as_count(name, metric_tensor(name, value, device))
    return counts


def _as_count(name: str, value: Tensor) -> Tensor:
    def fault() -> LossError:
        return LossError(f"The count {name!r} must be one number of at least 0, not {value}.")

    if value.numel() != 1:
        raise fault()
    ops.require(value >= 0, fault)
    return value.reshape(())


def terms_as_loss(result: Terms, counts: Counts, totals: Counts) -> Loss:
    """The microbatch's part of the loss. Its weight is the sum of its counts."""
    _check(result, counts)
    first = next(iter(result.terms.values()))
    sums = {per: torch.zeros_like(ops.widen(first.total).reshape(())) for per in counts}
    metrics: dict[str, Any] = {}
    for name, term in result.terms.items():
        total = ops.widen(term.total).reshape(())
        sums[term.per] = sums[term.per] + term.coefficient * total
        metrics[name] = term_mean(total, counts, Ratio(term.per))
    metrics.update(
        {PREFIX + per: term_mean(total, counts, Ratio(per, True)) for per, total in sums.items()}
    )
    metrics.update(as_metric_values(result.metrics, counts[first.per]))
    for name, metric in result.metrics.items():
        if metrics[name].rule != "Mean":
            metrics[name] = metric  # It counts wherever any term does.
        elif not isinstance(metric, Mean):
            metrics.update(metrics_if(counts[first.per] != 0, {name: metrics[name]}))

    loss = torch.stack([ops.divide(total, totals[per]) for per, total in sums.items()]).sum()
    weight = torch.stack(list(counts.values())).sum()
    # A microbatch of weight zero is left out, which is wrong if it has a loss. See `uncounted`.
    weight = torch.where((weight == 0) & (loss.detach().nan_to_num(0, 0, 0) != 0), -1, weight)
    return Loss(loss * torch.stack(list(totals.values())).sum(), weight, metrics, result.carry)


def uncounted() -> LossError:
    return LossError(
        "A microbatch has a loss, but its counts are all zero, as for padding. Let the function "
        "given to with_totals() count something that every example has, such as {'images': len(x)}."
    )


def _check(result: Terms, counts: Counts) -> None:
    if not counts:
        raise LossError(
            "The loss returns Terms, but nothing counts their denominators.\n"
            "Add with_totals(grads, count_fn), outside accumulate() and all_reduce()."
        )
    for name, term in result.terms.items():
        if term.per not in counts:
            raise LossError(
                f"The term {name!r} is per {term.per!r}, but the counts are {list(counts)}."
            )
    taken = [*result.terms, *[PREFIX + per for per in counts], *result.metrics]
    for name in taken:
        if taken.count(name) > 1:
            raise LossError(f"{name!r} is the name of two terms or metrics. Rename one.")
