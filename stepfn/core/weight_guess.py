"""Warning when the weight that is guessed for a bare mean may be wrong.

A bare mean counts by its batch's examples. That is right if it is a mean over them, or over
something that each has equally many of. It matters only where parts are merged.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from stepfn.compat import devices, torch_private
from stepfn.core.batch import Batch, batch_tensors
from stepfn.core.split import count_elements
from stepfn.errors import warn
from stepfn.metrics.aggregate import check_if_merged
from stepfn.tensors import ops, prng, trace

_listener: ContextVar["MeanAudit | None"] = ContextVar("listener", default=None)


class MeanAudit:
    """What is known of the mean that one loss function returns."""

    def __init__(self) -> None:
        self._watched = self._checked = self._warned = False
        self._uneven: str | None = None  # why examples are known to count unequally
        self._ignored: set[int] = set()  # the labels that a cross-entropy leaves out
        self._density: float | None = None  # elements per example, in the first part

    @contextmanager
    def watching(self, compiled: bool, examples: int) -> Iterator[None]:
        """Look for cross-entropies: in the first pass, or else in each graph that is compiled."""
        token = _listener.set(self)
        try:
            if self._watched or compiled:
                yield
            else:
                note = functools.partial(self.note_mean, examples=examples)
                with prng.LOCK, torch_private.watching_cross_entropies(note):
                    yield
                self._watched = True
        finally:
            _listener.reset(token)

    def note_mean(
        self, labels: object, class_weights: object, ignored: int, examples: int = 1
    ) -> None:
        self._ignored.add(ignored)
        if class_weights is not None:
            self._uneven = "its cross-entropy has class weights"
        elif type(labels) is Tensor and self._holds_ignored(_unpadded(labels, examples)):
            self._uneven = "its cross-entropy ignores some labels"

    def note_nodes(self, nodes: Iterable[fx.Node]) -> None:
        """Of a graph that Dynamo has traced, since a compiled loss cannot be watched as it runs."""
        for node in nodes:
            if node.target in (F.cross_entropy, F.nll_loss):
                call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
                call.apply_defaults()
                ignored = call.arguments["ignore_index"]
                if call.arguments["reduction"] == "mean" and isinstance(ignored, int):
                    self.note_mean(None, call.arguments["weight"], ignored)

    def check(self, density: float, labels: Sequence[Tensor]) -> None:
        """For a part that is merged with others. `density` is its elements per example."""
        if self._warned:
            return
        self._density = self._density or density
        reason = self._uneven
        if density != self._density:
            reason = "the batches are ragged, or hold more than their examples"
        if self._ignored and any(map(self._holds_ignored, labels)):
            reason = "its cross-entropy ignores some labels"
        self._checked = True
        if reason is not None:
            self._warned = True
            warn(
                "The loss is a bare mean, so microbatches, ranks and evaluation batches are "
                f"weighted by their numbers of examples. That may be wrong, as {reason}. Return "
                "Loss(total, weight) or Loss.from_mean(mean, weight), with the weight that the "
                "mean divides by. To count a batch type of your own, use register_batch()."
            )

    def _holds_ignored(self, labels: Tensor) -> bool:
        """A device is waited for only until the first merge."""
        if labels.dtype != torch.int64 or labels.is_nested or devices.is_lazy(labels.device):
            return False
        if self._checked and not ops.readable(labels):
            return False
        return any(ops.peek((labels == ignored).any()) for ignored in self._ignored)


def _unpadded(labels: Tensor, examples: int) -> Tensor:
    """Without a last label that is the same in all rows: shifting pads each with an ignored one."""
    if labels.is_nested or labels.numel() % examples or labels.numel() == examples:
        return labels
    rows = labels.reshape(examples, -1)
    alike = (rows[:, -1] == rows[0, -1]).all()
    return torch.cat([rows[:, :-1], torch.where(alike, rows[:, :1], rows[:, -1:])], 1)


class Guess(NamedTuple):
    """A part whose weight was guessed. Whoever merges it with another calls `check`."""

    audit: MeanAudit
    batch: Batch
    examples: int

    def check(self) -> None:
        trace.call_on_host(MeanAudit.check, self.audit, *self._signs())

    def check_if_merged(self, weight: Tensor) -> None:
        """For a step with this weight, whose metrics may be merged with those of others."""
        trace.call_on_host(_check_if_merged, weight, self.audit, *self._signs())

    def _signs(self) -> tuple[float, list[Tensor]]:
        labels = [tensor for tensor in batch_tensors(self.batch) if tensor.dtype == torch.int64]
        return count_elements(self.batch) / self.examples, labels


def _check_if_merged(weight: Tensor, audit: MeanAudit, *signs: Any) -> None:
    check_if_merged(weight, functools.partial(audit.check, *signs))


def note_cross_entropy(class_weights: Tensor | None, ignored: int) -> None:
    """For a mean that is taken without torch's kernel."""
    if (audit := _listener.get()) is not None:
        audit.note_mean(None, class_weights, ignored)


def note_graph(graph: fx.GraphModule) -> None:
    """For a backend, of the loss that it is compiling."""
    if (audit := _listener.get()) is not None:
        audit.note_nodes(graph.graph.nodes)
