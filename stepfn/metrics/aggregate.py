"""Merging the metrics of many steps.

A step returns a flat dict of plain tensors, and their rules are filed beside them, by identity. So
a rule follows its tensor to a new name, and `keep_rules` hands it to a new tensor of the same name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfn.compat import devices
from stepfn.errors import CompositionError
from stepfn.metrics.merge import merge_metrics, merge_stacked
from stepfn.metrics.rules import MetricValue, MetricValues
from stepfn.metrics.term_metrics import WholeLoss, loss_parts

Derive = Callable[[dict[str, Tensor]], Mapping[str, Any]]

_MOST_WAITING = 256
_rules = WeakIdKeyDictionary()


def publish(
    values: Mapping[str, MetricValue | Tensor], filed: list[MetricValue] | None = None
) -> dict[str, Tensor]:
    """The tensors, as a step returns them. Code that is traced files the rules in a list."""
    for x in values.values():
        if isinstance(x, MetricValue) and filed is not None:
            filed.append(x)
        elif isinstance(x, MetricValue) and not torch.compiler.is_compiling():
            _rules[x.value] = x.rule, x.share, x.detail
    return {name: x.value if isinstance(x, MetricValue) else x for name, x in values.items()}


def recall(
    metrics: Mapping[str, Tensor], rules: list[MetricValue] | None = None
) -> dict[str, MetricValue | Tensor]:
    """What `publish` was given. `rules` is the list in which it filed them, if any."""

    def part(value: Tensor) -> MetricValue | Tensor:
        if rules is not None:
            return [value, *[part for part in rules if part.value is value]][-1]  # type: ignore[return-value]
        filed = _rules.get(value) if isinstance(value, Tensor) else None
        return value if filed is None else MetricValue(filed[0], value, *filed[1:])

    return {name: part(value) for name, value in metrics.items()}


def keep_rules(
    metrics: Mapping[str, Any],
    originals: Mapping[str, Tensor],
    filed: list[MetricValue] | None = None,
) -> dict[str, Any]:
    """The metrics after a user has detached, moved or otherwise replaced some of the originals."""
    replaced = {name: x for name, x in metrics.items() if originals.get(name, x) is not x}
    if not replaced:
        return dict(metrics)
    rules, kept = recall({name: originals[name] for name in replaced}, filed), {}
    for name, new in recall(replaced, filed).items():
        if isinstance(old := rules[name], MetricValue) and not isinstance(new, MetricValue):
            if not isinstance(new, Tensor):
                is_plain_mean = old.rule == "Mean" and old.detail is None
                if is_plain_mean or not isinstance(new, (int, float, list, np.ndarray)):
                    continue  # A number is such a mean anyway.
                new = torch.as_tensor(np.array(new))
            if new.ndim == old.value.ndim:  # and not, say, the mean of a Concat's rows
                kept[name] = old._replace(value=new, share=old.share.to(new.device))
    return {**metrics, **publish(kept, filed)}


def fetch_metrics(metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """The metrics with their rules, on the host if they are lazy."""
    if not devices.is_lazy(next(iter(metrics.values())).device):
        return metrics
    return publish({name: _fetched(part) for name, part in recall(metrics).items()})


def _fetched(part: Any) -> Any:
    if not isinstance(part, MetricValue):
        return devices.fetch(part)
    return part._replace(value=devices.fetch(part.value), share=devices.fetch(part.share))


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

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        self.add_parts(with_rules(metrics))

    def add_parts(self, parts: MetricValues) -> None:
        self._waiting.append(parts)
        if len(self._waiting) > _MOST_WAITING:
            self._waiting = [self._merged()]

    def add_stacked(self, parts: MetricValues) -> None:
        """Those of many steps at once, along a first dimension."""
        self.add_parts({name: merge_stacked(x, precise=True) for name, x in parts.items()})

    def _merged(self) -> MetricValues:
        many = self._waiting
        if any(
            devices.is_lazy(part.value.device) for parts in many[-1:] for part in parts.values()
        ):
            many = [{name: _fetched(part) for name, part in parts.items()} for parts in many]
        return merge_metrics(many, precise=True)

    def result(self) -> dict[str, Tensor]:
        return final_values(self._merged())


def final_values(merged: MetricValues) -> dict[str, Tensor]:
    """The values, with each derived one computed anew from the others."""
    values = {name: x.value for name, x in merged.items()}
    for name, x in merged.items():
        if x.rule == "derived":
            values[name] = torch.as_tensor(x.detail(dict(values)).get(name, x.value))
    return values


def stacked_if_plain(steps: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor] | None:
    """The metrics along a first dimension, if all steps have the same plain scalars."""
    names = steps[0].keys()
    if any(metrics.keys() != names for metrics in steps):
        return None
    columns = {name: [metrics[name] for metrics in steps] for name in names}
    values, device = [x for column in columns.values() for x in column], steps[0]["weight"].device
    if any(type(x) is not Tensor or x.ndim for x in values):
        return None
    if any(x.device != device for x in steps[0].values()) or (
        _rules and any(x in _rules for x in values)
    ):
        return None
    return {name: torch.stack(column) for name, column in columns.items()}


def with_rules(
    metrics: Mapping[str, Tensor], filed: list[MetricValue] | None = None
) -> MetricValues:
    """A step's metrics with their rules. One without a rule is a mean by the step's weight."""
    if (weight := metrics.get("weight")) is None:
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
        if name == "weight":  # with a share apart from it, or a filed rule would keep it alive
            return MetricValue("Sum", value, weight.clone())
        return MetricValue("Mean", value, weight)

    parts = recall(metrics, filed).items()
    return {
        name: part if isinstance(part, MetricValue) else plain(name, part) for name, part in parts
    }
