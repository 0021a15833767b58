"""Metrics on their way between ranks.

Each rank fills its own places in tensors of zeros, so that a sum gathers them. That keeps a NaN,
which a collective `max` would lose, and lets the metrics share a bucket with the loss.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from stepfn.metrics.merge import merge_stacked, merged_shape, pad_rows
from stepfn.metrics.rules import MetricValue, MetricValues


class MetricForm(NamedTuple):
    rule: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    pad: float | None


def forms_of(parts: MetricValues) -> dict[str, MetricForm]:
    return {
        name: MetricForm(part.rule, tuple(part.value.shape), part.value.dtype, part.detail)
        for name, part in parts.items()
    }


def promoted(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


class MetricExchange:
    """One exchange, given each rank's forms. A rank may lack any metric."""

    def __init__(self, forms: list[dict[str, MetricForm]], rank: int, device: torch.device) -> None:
        self._forms, self._rank, self._device = forms, rank, device
        self._merged: dict[str, MetricForm] = {}
        for name in {name: None for own in forms for name in own}:
            found = [own[name] for own in forms if name in own]
            shape = merged_shape(name, [(f.rule, f.shape) for f in found], found[0].pad)
            dtype = promoted(form.dtype for form in found)
            self._merged[name] = found[0]._replace(shape=shape, dtype=dtype)

    def offer(self, parts: MetricValues) -> dict[str, tuple[Tensor, Tensor]]:
        return {name: self._offer(name, parts.get(name)) for name in self._merged}

    def merged(self, summed: dict[str, tuple[Tensor, Tensor]]) -> MetricValues:
        parts = {}
        for name, (rule, _, dtype, pad) in self._merged.items():
            values, shares = summed[name]
            if rule == "Concat":
                parts[name] = MetricValue(rule, values.to(dtype), shares.sum(), pad)
            else:
                part = merge_stacked(MetricValue(rule, values, shares, pad))
                parts[name] = part._replace(value=part.value.to(dtype))
        return parts

    def _offer(self, name: str, part: MetricValue | None) -> tuple[Tensor, Tensor]:
        rule, shape, dtype, pad = self._merged[name]
        rank, size = self._rank, len(self._forms)
        if rule == "Concat":
            start = sum(own[name].shape[0] for own in self._forms[:rank] if name in own)
            rows = part and pad_rows(part.value, shape[1:], pad)
            values = self._placed(rows, start, shape, dtype)
        else:
            values = self._placed(part and part.value[None], rank, (size, *shape), torch.float64)
        return values, self._placed(part and part.share[None], rank, (size,), torch.float64)

    def _placed(
        self, rows: Tensor | None, start: int, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        zeros = torch.zeros(shape, dtype=dtype, device=self._device)
        if rows is None:
            return zeros
        return torch.cat([zeros[:start], rows.to(dtype), zeros[start + len(rows) :]])
