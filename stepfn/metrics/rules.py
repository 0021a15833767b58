"""Metrics with a rule for merging them, and the form in which they travel."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch
from torch import Tensor

from stepfn.compat import records, torch_private
from stepfn.errors import LossError
from stepfn.tensors import ops, pytree
from stepfn.tensors.sharding import full_tensor

Metrics: TypeAlias = dict[str, Tensor]

RESERVED_METRICS = (
    *("loss", "weight", "grad_norm", "finite", "applied", "skipped", "lr", "loss_scale"),
    *("dropped", "overflows", "spike", "oom_retries", "oom_dropped"),
)


@attrs.frozen(init=False, eq=False)
class Sum:
    """A metric that is added up over microbatches, ranks and steps: a count, or a confusion matrix.

    Args:
        value: A number, or a tensor that is added element by element. Integers add up exactly.

    Examples:
        >>> step = sf.eval_step(sf.grad(lambda w, x: sf.Loss(w, 1, {"rows": sf.Sum(len(x))})))
        >>> sf.evaluate(step, step.init(torch.ones(())), [torch.ones(1), torch.ones(2)])["rows"]
        3
    """

    value: Tensor | float

    def __init__(self, value: Tensor | float) -> None:
        records.fill(self, value=value)


@attrs.frozen(init=False, eq=False)
class Mean:
    """A metric with a weight of its own. It reports the sum of totals over the sum of weights.

    Args:
        total: A sum, such as the count of right answers.
        weight: What it is divided by, such as the count of questions.

    Examples:
        >>> grads = sf.grad(lambda w, x: sf.Loss(w, 1, {"x": sf.Mean(x.sum(), len(x))}))
        >>> step = sf.eval_step(grads)
        >>> sf.evaluate(step, step.init(torch.ones(())), [torch.ones(1), torch.zeros(3)])["x"]
        0.25
    """

    total: Tensor | float
    weight: Tensor | float

    def __init__(self, total: Tensor | float, weight: Tensor | float) -> None:
        records.fill(self, total=total, weight=weight)


@attrs.frozen(init=False, eq=False)
class Max:
    """A metric of which the largest value over microbatches, ranks and steps is kept.

    Args:
        value: A number, or a tensor that is compared element by element.

    Examples:
        >>> step = sf.eval_step(sf.grad(lambda w, x: sf.Loss(w, 1, {"rows": sf.Max(len(x))})))
        >>> sf.evaluate(step, step.init(torch.ones(())), [torch.ones(1), torch.ones(2)])["rows"]
        2
    """

    value: Tensor | float

    def __init__(self, value: Tensor | float) -> None:
        records.fill(self, value=value)


@attrs.frozen(init=False, eq=False)
class Concat:
    """A metric whose rows are all kept, as by `torch.cat` over microbatches, ranks and steps.

    Leaving rows out, as `drop_nonfinite` does, waits for a GPU. Under `vmap` and your own
    `torch.compile` those rows are kept.

    Args:
        rows: A tensor, usually with a row for each example.
        pad: If rows differ in length, shorter ones are filled up with this.

    Examples:
        >>> step = sf.eval_step(sf.grad(lambda w, x: sf.Loss(w, 1, {"outputs": sf.Concat(w * x)})))
        >>> sf.evaluate(step, step.init(torch.ones(())), [torch.ones(1), torch.zeros(2)])["outputs"]
        [1.0, 0.0, 0.0]
    """

    rows: Tensor
    pad: float | None

    def __init__(self, rows: Tensor, pad: float | None = None) -> None:
        records.fill(self, rows=rows, pad=pad)


class MetricValue(NamedTuple):
    """A metric over some of the data.

    `share` is a mean's weight. For the other rules it only tells whether there was any data.
    Without data the value is zero.
    """

    rule: str  # "Mean", "Sum", "Max", "Concat" or "derived"
    value: Tensor
    share: Tensor
    detail: Any = None  # a Concat's pad, the function that derives the value, or a `Ratio`


MetricValues = dict[str, MetricValue]


class Ratio(NamedTuple):
    """The detail of a mean whose total stands even where its share is zero, and is its value."""

    per: str | None = None  # for a term, its count
    is_loss: bool = False  # whether it is one of the parts that add up to the loss


def count_metric(number: Tensor) -> MetricValue:
    """A Sum that stands whatever becomes of the loss."""
    return MetricValue("Sum", number.long(), torch.ones_like(number, dtype=torch.int64))


def as_metric_values(metrics: Mapping[str, Any], weight: Tensor) -> MetricValues:
    """A loss's metrics, in tensors that share memory with nothing."""
    for name in metrics:
        check_metric_name(name)
    return {name: _as_part(name, metric, weight) for name, metric in metrics.items()}


def part_metrics(metrics: Mapping[str, Any], weight: Tensor) -> MetricValues:
    """The metrics of a part of a batch, whose loss has this weight.

    One with a rule of its own counts at a weight of zero too, as it would in the whole batch: an
    image without boxes has predictions. Only a NaN is then taken for the 0 / 0 of padding.
    """
    parts = as_metric_values(metrics, weight)
    for name, part in parts.items():
        if part.rule != "Concat":
            counts = weight != 0
            if isinstance(metrics[name], (Sum, Max, Mean)):
                counts = counts | ~part.value.isnan().any()
            parts[name] = metrics_if(counts, {name: part})[name]
    return parts


def check_metric_name(name: object) -> None:
    if not isinstance(name, str) or name in RESERVED_METRICS:
        raise LossError(
            f"A metric cannot be named {name!r}. Use a string other than the step's own: "
            f"{', '.join(RESERVED_METRICS)}."
        )


def _as_part(name: str, metric: Any, weight: Tensor) -> MetricValue:
    device = weight.device
    if isinstance(metric, MetricValue):
        return metric
    if isinstance(metric, Mean):
        total, share = ops.widen(metric_tensor(name, metric.total, device)), metric.weight
        if (share := metric_tensor(name, share, device)).numel() != 1:
            raise LossError(f"The weight of {name!r} is {pytree.summary(share)}, not a scalar.")
        share = share.reshape(())
        mean = torch.where(share == 0, total.nan_to_num(0, 0, 0), ops.divide(total, share))
        return MetricValue("Mean", mean, share, Ratio())
    if isinstance(metric, (Sum, Max)):
        rule = "Sum" if isinstance(metric, Sum) else "Max"
        return MetricValue(rule, metric_tensor(name, metric.value, device), torch.ones_like(weight))
    if isinstance(metric, Concat):
        if not isinstance(metric.rows, Tensor):
            raise LossError(
                f"Concat takes a tensor, but {name!r} is {pytree.summary(metric.rows)}."
            )
        rows = torch.atleast_1d(metric.rows.detach().to(device, copy=True))
        return MetricValue("Concat", rows, torch.ones_like(weight), metric.pad)
    return MetricValue("Mean", ops.widen(metric_tensor(name, metric, device)), weight)


def metric_tensor(name: str, value: object, device: torch.device) -> Tensor:
    """A copy in int64, so that counts add up exactly, or in fp32 or wider."""
    if isinstance(value, Tensor):
        value = full_tensor(value)
        whole = not (value.is_floating_point() or value.is_complex())
        return ops.placed(value.detach(), torch.int64 if whole else ops.wide(value.dtype), device)
    if isinstance(value, (int, numbers.Integral)):
        return torch.full((), int(value), dtype=torch.int64, device=device)
    if isinstance(value, (float, numbers.Real)):
        return torch.full((), float(value), dtype=torch.float32, device=device)
    raise LossError(f"The metric {name!r} is {pytree.summary(value)}, not a tensor or a number.")


def metrics_if(kept: Tensor, parts: MetricValues) -> MetricValues:
    """The parts, or nothing, even where they are NaN. Follow it with `without_void_rows`."""

    def select(part: MetricValue) -> MetricValue:
        value = part.value if part.rule == "Concat" else torch.where(kept, part.value, 0)
        return MetricValue(part.rule, value, torch.where(kept, part.share, 0), part.detail)

    return {name: select(part) for name, part in parts.items()}


def without_void_rows(parts: MetricValues) -> MetricValues:
    """Empty each Concat that has no data. That changes a shape, so the host has to look."""
    if torch_private.tracing():
        for share in [part.share for part in parts.values() if part.rule == "Concat"]:
            ops.require(share != 0)
        return parts
    return {
        name: part._replace(value=part.value[:0])
        if part.rule == "Concat" and not part.share
        else part
        for name, part in parts.items()
    }


Counts = dict[str, Tensor]


class WholeLoss(pytree.Opaque):
    """The loss over many steps, with each term divided by its count over all of them."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __call__(self, metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = [metrics[name] for name in self.names if name in metrics]
        return {"loss": torch.stack(found).sum(0)} if found else {}


def loss_parts(parts: MetricValues) -> list[str]:
    return [name for name in terms_in(parts) if parts[name].detail.is_loss]


def apart_from_loss(parts: MetricValues) -> MetricValues:
    """For a loss that is no longer the sum of its terms."""
    freed = {n: parts[n]._replace(detail=Ratio(parts[n].detail.per)) for n in loss_parts(parts)}
    return {**parts, **freed}


def terms_in(parts: MetricValues) -> list[str]:
    return [n for n, part in parts.items() if isinstance(part.detail, Ratio) and part.detail.per]


def over_totals(parts: MetricValues, totals: Counts) -> MetricValues:
    """A term that some microbatches lack is zero there, as it is in the loss."""
    whole = dict(parts)
    for name in terms_in(parts):
        _, mean, share, ratio = parts[name]
        whole[name] = term_mean(mean * (share + (share == 0)).to(mean.dtype), totals, ratio)
    return whole


def term_mean(total: Tensor, counts: Counts, ratio: Ratio) -> MetricValue:
    count = counts[str(ratio.per)]
    return MetricValue("Mean", ops.divide(total.detach(), count), count, ratio)
