"""Merging means by their weights, over microbatches, ranks or a whole pass."""

from collections.abc import Mapping

from torch import Tensor

from . import _tree
from ._errors import LossError


class Tally:
    """Weighted sums of metrics. A metric is a mean over the parts that reported it."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.weights: dict[str, Tensor] = {}

    def add(
        self, means: Mapping[str, Tensor], weight: Tensor, shares: Mapping[str, Tensor]
    ) -> None:
        """Add one part. `shares` has the weights of metrics whose weight is not `weight`."""
        for name, mean in means.items():
            share = shares.get(name, weight)
            total = _tree.weigh(mean, share)
            if name in self.sums:
                check_shapes(name, tuple(self.sums[name].shape), tuple(total.shape))
                total, share = self.sums[name] + total, self.weights[name] + share
            self.sums[name], self.weights[name] = total, share

    def means(self) -> dict[str, Tensor]:
        return {name: _tree.divide(total, self.weights[name]) for name, total in self.sums.items()}


def check_shapes(name: str, first: tuple[int, ...], second: tuple[int, ...]) -> None:
    if first != second:
        raise LossError(
            f"The metric {name!r} has shape {first} in one part of the batch and {second} in "
            "another, so they cannot be averaged. Reduce it over the examples."
        )
