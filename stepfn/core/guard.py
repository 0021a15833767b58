"""Guards, which can reject an update from inside it."""

from collections.abc import Callable

import torch
from torch import Tensor

from stepfn.metrics.rules import Metrics
from stepfn.tensors.flat import FlatTree


class Guard:
    """A condition on an update. A skip so costs one select, fused with the optimizer's arithmetic.

    A step combinator adds one to the scope, and each `optimize` under it obeys.
    """

    flag: str | None = None  # the metric that says it has rejected an update that was finite
    reads_own_metrics = False  # whether `rejects` needs the loss's metrics beside the step's
    rejects_nonfinite = False  # which a dynamic loss scale needs

    def rejects(self, metrics: Metrics, has_run: bool) -> Tensor:
        """A bool tensor. This is compiled with the update, and must not branch on a value.

        `has_run` is false if the batch was empty, so that the loss has reported no metrics.
        """
        return torch.zeros_like(metrics["finite"])

    def report(self, gradient: Callable[[], FlatTree]) -> Metrics:
        """More metrics, from the mean gradient as the optimizer is about to get it."""
        return {}
