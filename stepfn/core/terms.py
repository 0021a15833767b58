"""Losses of several terms, each divided by a count of its own."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from stepfn.core.loss import Loss, as_dict, check_scalar
from stepfn.errors import LossError
from stepfn.metrics.rules import (
    Mean,
    Ratio,
    as_metric_values,
    check_metric_name,
    metric_tensor,
    metrics_if,
)
from stepfn.metrics.term_metrics import Counts, term_mean
from stepfn.tensors import ops, pytree, trace
from stepfn.tensors.pytree import Tree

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
        object.__setattr__(self, "total", total)
        object.__setattr__(self, "per", per)
        object.__setattr__(self, "coefficient", coefficient)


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
        object.__setattr__(self, "terms", terms)
        object.__setattr__(self, "metrics", as_dict("Terms.metrics", metrics))
        object.__setattr__(self, "carry", carry)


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
        value = metric_tensor(name, value, device)
        if value.numel() != 1 or (ops.readable(value) and not value >= 0):
            raise LossError(f"The count {name!r} must be one number of at least 0, not {value}.")
        counts[name] = value.reshape(())
    trace.require(lambda: torch.stack([count >= 0 for count in counts.values()]))
    return counts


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
