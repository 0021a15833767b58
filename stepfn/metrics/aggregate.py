"""Merging the metrics of many steps.

A step returns a flat dict of plain tensors, and their rules are filed beside them, by identity. So
a rule follows its tensor through any `wrap`, and a tensor computed from it is a plain mean.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfn.compat import devices
from stepfn.core.scope import Scope
from stepfn.core.terms import WholeLoss, loss_parts
from stepfn.core.weight_guess import Guess
from stepfn.errors import CompositionError
from stepfn.metrics.merge import merge_metrics
from stepfn.metrics.rules import MetricValue, MetricValues

Derive = Callable[[dict[str, Tensor]], Mapping[str, Any]]

_MOST_WAITING = 256
_rules = WeakIdKeyDictionary()
_guesses = WeakIdKeyDictionary()


def publish(parts: Mapping[str, MetricValue | Tensor], scope: Scope) -> dict[str, Tensor]:
    """The values, as a step returns them."""
    for part in parts.values():
        if isinstance(part, MetricValue) and scope.rules is not None:
            scope.rules.append(part)
        elif isinstance(part, MetricValue) and not torch.compiler.is_compiling():
            _rules[part.value] = part.rule, part.share, part.detail
    return {
        name: part.value if isinstance(part, MetricValue) else part for name, part in parts.items()
    }


def recall(
    metrics: Mapping[str, Tensor], rules: list[MetricValue] | None = None
) -> dict[str, MetricValue | Tensor]:
    """What `publish` was given. `rules` is the list that its plan had, if any."""

    def part(value: Tensor) -> MetricValue | Tensor:
        if rules is not None:
            return [value, *[part for part in rules if part.value is value]][-1]  # type: ignore[return-value]
        filed = _rules.get(value) if isinstance(value, Tensor) else None
        return value if filed is None else MetricValue(filed[0], value, *filed[1:])

    return {name: part(value) for name, value in metrics.items()}


def fetch_metrics(metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """The metrics with their rules, on the host if they are lazy."""
    if not devices.is_lazy(metrics["loss"].device):
        return metrics
    return publish({name: _fetched(part) for name, part in recall(metrics).items()}, Scope())


def _fetched(part: Any) -> Any:
    if not isinstance(part, MetricValue):
        return devices.fetched(part)
    return part._replace(value=devices.fetched(part.value), share=devices.fetched(part.share))


def derived_metric(function: Derive, value: Tensor) -> MetricValue:
    """A value that is not merged, but computed again from the merged metrics."""
    return MetricValue("derived", value, torch.ones_like(value), function)


def with_loss_metrics(
    metrics: dict[str, Tensor], parts: MetricValues, scope: Scope
) -> dict[str, Tensor]:
    """A step's metrics, and those of its loss. A loss of several terms is merged term by term."""
    if names := loss_parts(parts):
        parts = {**parts, "loss": derived_metric(WholeLoss(names), metrics["loss"])}
    return {**metrics, **publish(parts, scope)} if parts else metrics


def file_guess(weight: Tensor, guess: Guess | None) -> None:
    """Have a `MetricAggregator` check a guessed weight, if it merges it with another."""
    if guess is not None:
        _guesses[weight] = guess


class MetricAggregator:
    """The metrics of steps, merged on their device in double precision."""

    def __init__(self) -> None:
        self._waiting: list[MetricValues] = []
        self._unchecked: list[Guess | None] = []

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        parts = with_rules(metrics)
        self._unchecked.append(_guesses.pop(metrics["weight"], None))
        while self._waiting and self._unchecked:
            if (guess := self._unchecked.pop(0)) is not None:
                guess.check()
        self.add_parts(parts)

    def add_parts(self, parts: MetricValues) -> None:
        self._waiting.append(parts)
        if len(self._waiting) > _MOST_WAITING:
            self._waiting = [self._merged()]

    def _merged(self) -> MetricValues:
        many = self._waiting
        if any(
            devices.is_lazy(part.value.device) for parts in many[-1:] for part in parts.values()
        ):
            many = [{name: _fetched(part) for name, part in parts.items()} for parts in many]
        return merge_metrics(many, precise=True)

    def result(self) -> dict[str, Tensor]:
        parts = self._merged()
        values = {name: part.value for name, part in parts.items()}
        results: dict[Derive, Mapping[str, Any]] = {}
        for name, part in parts.items():
            if part.rule == "derived":
                if part.detail not in results:
                    results[part.detail] = part.detail(dict(values))
                values[name] = torch.as_tensor(results[part.detail].get(name, part.value))
        return values


def with_rules(metrics: Mapping[str, Tensor]) -> MetricValues:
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
            value = torch.as_tensor(value, device=weight.device) + torch.zeros_like(weight)
        return MetricValue("Sum" if name == "weight" else "Mean", value, weight)

    parts = recall(metrics).items()
    return {
        name: part if isinstance(part, MetricValue) else plain(name, part) for name, part in parts
    }
