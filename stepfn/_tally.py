"""Merging the metrics of many steps.

A step returns a flat dict of plain tensors, and their rules are filed beside them, by identity. So
a rule follows its tensor through any `wrap`, and a tensor computed from it is a plain mean.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import _terms
from ._merge import merge
from ._metrics import Part, Parts

Derive = Callable[[dict[str, Tensor]], Mapping[str, Any]]

_MOST_WAITING = 256
_rules = WeakIdKeyDictionary()


def publish(parts: Mapping[str, Part | Tensor]) -> dict[str, Tensor]:
    """The values, as a step returns them."""
    if not torch.compiler.is_compiling():
        for part in parts.values():
            if isinstance(part, Part):
                _rules[part.value] = part.rule, part.share, part.detail
    return {name: part.value if isinstance(part, Part) else part for name, part in parts.items()}


def recall(metrics: Mapping[str, Tensor]) -> dict[str, Part | Tensor]:
    """What `publish` was given."""

    def part(value: Tensor) -> Part | Tensor:
        filed = _rules.get(value) if isinstance(value, Tensor) else None
        return value if filed is None else Part(filed[0], value, *filed[1:])

    if torch.compiler.is_compiling():
        return dict(metrics)
    return {name: part(value) for name, value in metrics.items()}


def derived(function: Derive, value: Tensor) -> Part:
    """A value that is not merged, but computed again from the merged metrics."""
    return Part("derived", value, torch.ones_like(value), function)


def note_terms(metrics: Mapping[str, Tensor]) -> None:
    """Let a loss of several terms be merged term by term."""
    if _terms.loss_parts(metrics):
        publish({"loss": derived(_terms.whole_loss, metrics["loss"])})


class Tally:
    """The metrics of steps, merged on their device in double precision."""

    def __init__(self) -> None:
        self._waiting: list[Parts] = []

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        self.add_parts(as_parts(metrics))

    def add_parts(self, parts: Parts) -> None:
        self._waiting.append(parts)
        if len(self._waiting) > _MOST_WAITING:
            self._waiting = [merge(self._waiting, precise=True)]

    def result(self) -> dict[str, Tensor]:
        parts = merge(self._waiting, precise=True)
        values = {name: part.value for name, part in parts.items()}
        results: dict[Derive, Mapping[str, Any]] = {}
        for name, part in parts.items():
            if part.rule == "derived":
                if part.detail not in results:
                    results[part.detail] = part.detail(dict(values))
                values[name] = torch.as_tensor(results[part.detail].get(name, part.value))
        return values


def as_parts(metrics: Mapping[str, Tensor]) -> Parts:
    """A step's metrics with their rules. One without a rule is a mean by the step's weight."""
    weight = metrics["weight"]

    def plain(name: str, value: Tensor) -> Part:
        if (
            not isinstance(value, Tensor)
            or value.device != weight.device
            or value.ndim < weight.ndim
        ):
            value = torch.as_tensor(value, device=weight.device) + torch.zeros_like(weight)
        return Part("Sum" if name == "weight" else "Mean", value, weight)

    parts = recall(metrics).items()
    return {name: part if isinstance(part, Part) else plain(name, part) for name, part in parts}
