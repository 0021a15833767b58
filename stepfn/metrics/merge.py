"""Merging metrics, over microbatches, ranks or a whole pass."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stepfn.errors import LossError
from stepfn.metrics.rules import MetricValue, MetricValues, Ratio
from stepfn.tensors import ops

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
    spare = (
        values.nan_to_num(0, 0, 0)
        if isinstance(stacked.detail, Ratio)
        else torch.zeros_like(values)
    )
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
