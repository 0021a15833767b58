"""Merging metrics, over microbatches, ranks, steps or a whole pass."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from stepfn.compat import devices
from stepfn.errors import CompositionError, LossError
from stepfn.metrics.rules import Metrics, MetricValue, MetricValues, Ratio, WholeLoss, loss_parts
from stepfn.tensors import ops, pytree

Shape = tuple[int, ...]


def merge_metrics(many: Iterable[MetricValues], *, precise: bool = False) -> MetricValues:
    """Each metric, over those that reported it; if `precise`, in double precision."""
    by_name: dict[str, list[MetricValue]] = {}
    for parts in many:
        for name, part in parts.items():
            by_name.setdefault(name, []).append(part)
    return {name: _merge(name, parts, precise) for name, parts in by_name.items()}


def _merge(name: str, parts: list[MetricValue], precise: bool) -> MetricValue:
    last = next((part for part in parts[::-1] if part.rule == "derived"), parts[-1])
    if (len(parts) == 1 and not precise) or last.rule == "derived":
        return last
    axis = last.share.ndim  # 1 for the metrics of a stack of models
    forms = [(part.rule, tuple(part.value.shape[axis:])) for part in parts]
    shape, shares = merged_shape(name, forms, last.detail), torch.stack([p.share for p in parts])
    if last.rule == "Concat":
        rows = [pad_rows(part.value, shape[1:], last.detail) for part in parts]
        return last._replace(value=torch.cat(rows, axis), share=shares.sum(0))
    values = torch.stack([part.value for part in parts])
    return merge_stacked(last._replace(value=values, share=shares), precise)


def merge_stacked(stacked: MetricValue, precise: bool = False) -> MetricValue:
    """Merge along a first dimension, which the value and the share both have. Not for Concat."""
    rule = stacked.rule
    if precise and rule != "Max" and (rule == "Mean" or stacked.value.is_floating_point()):
        value, share = (x.detach().to(ops.precise(x.device)) for x in stacked[1:3])
        stacked = stacked._replace(value=value, share=share)
    values, share = stacked.value, stacked.share.sum(0)
    shares = spread(stacked.share, values)
    keeps_total = isinstance(stacked.detail, Ratio)  # even where its share is zero
    spare = values.nan_to_num(0, 0, 0) if keeps_total else torch.zeros_like(values)
    values = torch.where(shares == 0, spare, values)
    if stacked.rule == "Sum":
        value = values.sum(0)
    elif stacked.rule == "Max":
        value = torch.where(shares == 0, values.amin(0), values).amax(0)
    else:
        totals = values * (shares + (shares == 0)).to(values.dtype)
        value = ops.divide(totals.sum(0), shares.sum(0))
    return stacked._replace(value=value, share=share)


def spread(share: Tensor, value: Tensor) -> Tensor:
    """The share, shaped to broadcast over a value that begins with its dimensions."""
    return share.reshape(*share.shape, *[1] * (value.ndim - share.ndim)) if value.ndim else share


def merged_shape(name: str, forms: Sequence[tuple[str, Shape]], pad: float | None) -> Shape:
    """The shape that parts with these rules and shapes merge into."""
    rule, first = forms[0]
    for other, shape in forms:
        if other != rule:
            raise LossError(
                f"The metric {name!r} is a {rule} in one part of the batch, and a {other} in "
                "another."
            )
        if rule != "Concat":
            fits, fix = shape == first, "Reduce it over the examples, or keep them with Concat."
        else:
            fits = shape[1:] == first[1:] or (pad is not None and len(shape) == len(first))
            fix = "For rows of uneven length, use Concat(rows, pad=...)."
        if not fits:
            raise LossError(
                f"The metric {name!r} has shape {first} in one part of the batch and {shape} in "
                f"another, so they cannot be merged. {fix}"
            )
    if rule != "Concat":
        return first
    sizes = list(zip(*[shape for _, shape in forms], strict=True))
    return sum(sizes[0]), *[max(column) for column in sizes[1:]]


def pad_rows(rows: Tensor, shape: Shape, pad: float | None) -> Tensor:
    """The rows, each filled up to this shape."""
    gaps = [size - rows.shape[index - len(shape)] for index, size in enumerate(shape)]
    if not any(gaps):
        return rows
    return torch.nn.functional.pad(rows, [n for gap in gaps[::-1] for n in (0, gap)], value=pad)


# A step returns a flat dict of plain tensors. Their rules go by name, in the state that it returns
# with them, so that a rule outlasts `detach()`, `cpu()` and any trace. A name cannot follow a
# metric that is renamed, or logged beside another state. For those its tensor carries the rule too.


Derive = Callable[[dict[str, Tensor]], Mapping[str, Any]]
Reported = Mapping[str, MetricValue | Tensor]  # A plain tensor is a mean by the step's weight.
M = TypeVar("M", bound=Reported)

_MOST_WAITING = 256


def values_of(metrics: Reported) -> Metrics:
    return {name: x.value if type(x) is MetricValue else x for name, x in metrics.items()}  # type: ignore[misc]


class _Rule:
    """What a metric's tensor carries to the caller, who may put it under any name in any dict."""

    def __init__(self, metric: MetricValue) -> None:
        self.rule, value, share, self.detail = metric
        # A compiler may give one tensor for both, which would then keep itself alive.
        self.share = share.detach() if share is value else share

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # It is not saved, and `torch.load` takes this as safe.


def attach_rules(metrics: Reported) -> None:
    for metric in metrics.values():
        if type(metric) is MetricValue:
            metric.value._stepfn_rule = _Rule(metric)  # type: ignore[attr-defined]  # noqa: SLF001


def recall(metrics: Mapping[str, Any], reports: Sequence[Reported]) -> dict[str, Any]:
    """The metrics with their rules, after a user may have renamed, copied or added some."""
    known = {name: x for report in reports for name, x in report.items()}

    def with_rule(name: str, value: Any) -> Any:
        old = known.get(name)
        if value is (old.value if isinstance(old, MetricValue) else old):
            return old
        ruled = [x for report in reports for x in report.values() if type(x) is MetricValue]
        if renamed := [x for x in ruled if x.value is value]:
            return renamed[-1]
        if isinstance(own := getattr(value, "_stepfn_rule", None), _Rule):  # from another call
            return MetricValue(own.rule, value, own.share, own.detail)
        return _in_place_of(old, value) if isinstance(old, MetricValue) else value

    return {name: with_rule(name, value) for name, value in metrics.items()}


def _in_place_of(old: MetricValue, given: Any) -> Any:
    new = given
    if not isinstance(given, Tensor):
        is_plain_mean = old.rule == "Mean" and old.detail is None
        if is_plain_mean or not isinstance(given, (int, float, list, np.ndarray)):
            return given  # A number is such a mean anyway.
        new = torch.as_tensor(np.array(given))
    if new.ndim != old.value.ndim:  # It is, say, the mean of a Concat's rows.
        return given
    return old._replace(value=new, share=old.share.to(new.device))


def fetched(steps: list[M]) -> list[M]:
    """The metrics of some steps, where they can be worked on outside a step."""
    some = pytree.tensors(steps[-1:])[:1]
    if not some or devices.workplace(some[0].device) == some[0].device:
        return steps
    moved: list[M] = pytree.map_tensors(devices.fetch, steps)
    return moved


def derived_metric(function: Derive, value: Tensor) -> MetricValue:
    """A value that is not merged, but computed again from the merged metrics."""
    return MetricValue("derived", value, torch.ones_like(value), function)


def loss_metrics(loss: Tensor, values: MetricValues) -> MetricValues:
    """Those that a step reports for its loss. A loss of several terms is merged term by term."""
    if names := loss_parts(values):
        return {**values, "loss": derived_metric(WholeLoss(names), loss)}
    return values


class MetricAggregator:
    """The metrics of steps, merged on their device in double precision."""

    def __init__(self) -> None:
        self._waiting: list[MetricValues] = []

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, parts: MetricValues) -> None:
        self._waiting.append(parts)
        if len(self._waiting) > _MOST_WAITING:
            self._waiting = [self._merged()]

    def add_stacked(self, parts: MetricValues) -> None:
        """Those of many steps at once, along a first dimension."""
        self.add({name: merge_stacked(x, precise=True) for name, x in parts.items()})

    def _merged(self) -> MetricValues:
        return merge_metrics(fetched(self._waiting), precise=True)

    def result(self) -> dict[str, Tensor]:
        return final_values(self._merged())


def final_values(merged: MetricValues) -> dict[str, Tensor]:
    """The values, with each derived one computed anew from the others."""
    values = {name: x.value for name, x in merged.items()}
    for name, x in merged.items():
        if x.rule == "derived":
            values[name] = torch.as_tensor(x.detail(dict(values)).get(name, x.value))
    return values


def stacked_if_plain(steps: Sequence[Mapping[str, Any]]) -> dict[str, Tensor] | None:
    """The metrics along a first dimension, if all steps have the same plain scalars."""
    names = steps[0].keys()
    if any(metrics.keys() != names for metrics in steps):
        return None
    columns = {name: [metrics[name] for metrics in steps] for name in names}
    if {*map(type, itertools.chain(*columns.values()))} != {Tensor}:
        return None
    if any(map(Tensor.dim, itertools.chain(*columns.values()))):
        return None
    if len({x.device for x in steps[0].values()}) > 1:
        return None
    return {name: torch.stack(column) for name, column in columns.items()}


def with_rules(metrics: Reported) -> MetricValues:
    """A step's metrics with their rules. One without a rule is a mean by the step's weight."""
    if not isinstance(weight := values_of(metrics).get("weight"), Tensor):
        raise CompositionError(
            "The step's metrics lack the tensor 'weight', by which they are merged.\nKeep the "
            "step's own metrics as tensors under their names, in each wrap() and for a Logger."
        )

    def plain(name: str, value: Tensor) -> MetricValue:
        is_beside = isinstance(value, Tensor) and value.device == weight.device
        if not is_beside or value.ndim < weight.ndim:
            try:
                value = torch.as_tensor(value, device=weight.device) + torch.zeros_like(weight)
            except (TypeError, ValueError, RuntimeError) as error:
                raise CompositionError(
                    f"The metric {name!r} is a {type(value).__name__}, but only numbers can be "
                    "merged and logged.\nLeave it out of the metrics, and print it from a hook."
                ) from error
        if name == "weight":  # with a share apart from it, or its rule would keep it alive
            return MetricValue("Sum", value, weight.clone())
        return MetricValue("Mean", value, weight)

    return {
        name: x if isinstance(x, MetricValue) else plain(name, x) for name, x in metrics.items()
    }
