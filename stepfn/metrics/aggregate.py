"""The metrics of steps: their rules, and merging them over many steps.

A step returns a flat dict of plain tensors. The state that it returns with them has their rules by
name, so a rule outlasts `detach()` or `cpu()`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from stepfn.compat import devices
from stepfn.errors import CompositionError
from stepfn.metrics.merge import merge_metrics, merge_stacked
from stepfn.metrics.rules import Metrics, MetricValue, MetricValues
from stepfn.metrics.term_metrics import WholeLoss, loss_parts
from stepfn.tensors import pytree

Derive = Callable[[dict[str, Tensor]], Mapping[str, Any]]
Reported = Mapping[str, MetricValue | Tensor]  # A plain tensor is a mean by the step's weight.
M = TypeVar("M", bound=Reported)

_MOST_WAITING = 256


def values_of(metrics: Reported) -> Metrics:
    return {name: x.value if type(x) is MetricValue else x for name, x in metrics.items()}  # type: ignore[misc]


def recall(metrics: Mapping[str, Any], reports: Sequence[Reported]) -> dict[str, Any]:
    """The metrics with their rules, after a user may have renamed or replaced some of these."""
    known = {name: x for report in reports for name, x in report.items()}
    ruled = [x for report in reports for x in report.values() if type(x) is MetricValue]

    def with_rule(name: str, value: Any) -> Any:
        old = known.get(name)
        if value is (old.value if isinstance(old, MetricValue) else old):
            return old
        if renamed := [x for x in ruled if x.value is value]:
            return renamed[-1]
        return _in_place_of(old, value) if isinstance(old, MetricValue) else value

    return {name: with_rule(name, x) for name, x in metrics.items()} if ruled else dict(metrics)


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
    if any(type(x) is not Tensor or x.ndim for column in columns.values() for x in column):
        return None
    if len({x.device for x in steps[0].values()}) > 1:
        return None
    return {name: torch.stack(column) for name, column in columns.items()}


def with_rules(metrics: Reported) -> MetricValues:
    """A step's metrics with their rules. One without a rule is a mean by the step's weight."""
    if (weight := values_of(metrics).get("weight")) is None:
        raise CompositionError(
            "The step's metrics lack 'weight', by which they are merged.\nLet each wrap() keep the "
            "step's own metrics under their names."
        )

    def plain(name: str, value: Tensor) -> MetricValue:
        if (
            not isinstance(value, Tensor)
            or value.device != weight.device
            or value.ndim < weight.ndim
        ):
            try:
                value = torch.as_tensor(value, device=weight.device) + torch.zeros_like(weight)
            except (TypeError, ValueError, RuntimeError) as error:
                raise CompositionError(
                    f"The metric {name!r} is a {type(value).__name__}, but only numbers can be "
                    "merged and logged.\nLeave it out of the metrics, and print it from a hook."
                ) from error
        return MetricValue("Sum" if name == "weight" else "Mean", value, weight)

    return {
        name: x if isinstance(x, MetricValue) else plain(name, x) for name, x in metrics.items()
    }
