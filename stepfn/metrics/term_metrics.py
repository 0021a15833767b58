"""The metrics that report the terms of a loss, each as a mean over a count of its own."""

from collections.abc import Mapping

import torch
from torch import Tensor

from stepfn.metrics.rules import MetricValue, MetricValues, Ratio
from stepfn.tensors import ops, pytree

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
