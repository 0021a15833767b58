"""The parts of `trim_padding`: measuring examples, and cutting them into microbatches.

A trial shows that a few give the same gradient trimmed and apart as padded and together.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepfn.core import Batch, GradFn, Grads, TrainState
from stepfn.core.layer import stack_traits
from stepfn.core.split import count_examples, take
from stepfn.errors import ArgumentError, BatchError, LossError, StepfnError, warn
from stepfn.execution.bare_loss import compare_splits
from stepfn.metrics.rules import MetricValues
from stepfn.tensors import mirrors, pytree
from stepfn.trial.compare import Schedule, Shortcut, Verdict, is_running

Masks = dict[str, list[str]]
Lengths = NDArray[np.int64]  # a row for each example, and a column for each mask

_LEAST_WIDTH = 2  # A compiler makes another graph for a size of one.


def as_masks(masks: Any) -> Masks:
    def is_keys(keys: object) -> bool:
        return isinstance(keys, Iterable) and not isinstance(keys, str)

    if not (isinstance(masks, Mapping) and masks and all(map(is_keys, masks.values()))):
        raise ArgumentError(
            "masks must give a list of keys for each mask, as in "
            f"{{'attention_mask': ['input_ids', 'labels']}}, not {masks!r}."
        )
    found = {str(mask): [str(x) for x in keys if x != mask] for mask, keys in masks.items()}
    keys = [key for mask, others in found.items() for key in (mask, *others)]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ArgumentError(f"masks names {twice[0]!r} twice, but a tensor has only one length.")
    return found


class PaddedBatch:
    def __init__(self, batch: Batch, masks: Masks, max_tokens: int | None = None) -> None:
        self.batch, self.size, self._max_tokens = batch, count_examples(batch), max_tokens or np.inf
        self._leaves, aliases = dict(_keyed(batch)), dict[int, Tensor]()
        for mask, others in masks.items():
            _check(self._leaves, mask, others, self.size)
            for key in (mask, *others):
                # What is read here of the labels serves a fused head too.
                if not (leaf := self._leaves[key]).is_cpu and leaf.ndim == 2:
                    self._leaves[key] = aliases.setdefault(id(leaf), mirrors.read_on_demand(leaf))
        self.batch = pytree.map_leaves(lambda x: aliases.get(id(x), x), batch) if aliases else batch
        self._masks = [self._leaves[mask] for mask in masks]
        self.columns = {key: i for i, mask in enumerate(masks) for key in (mask, *masks[mask])}
        self.widths = tuple(mask.shape[1] for mask in self._masks)
        self.width = sum(self.widths)

    @functools.cached_property
    def lengths(self) -> Lengths:
        """Up to each example's last token. What is padded on the left thus keeps its positions.

        On a device they are rounded up, as far as `max_tokens` allows.
        """
        columns = []
        for mask in self._masks:
            if (values := _on_host(mask)).dtype.is_signed and values.lt(0).any():
                raise BatchError(
                    "A mask for trim_padding() has negative values, as labels or an additive mask "
                    "do. Give one with ones for tokens and zeros for padding."
                )
            kept = values.ne(0).numpy()
            ends = (kept * np.arange(1, kept.shape[1] + 1)).max(1, initial=0)
            columns.append(np.maximum(ends, min(_LEAST_WIDTH, kept.shape[1])))
        exact = np.stack(columns, 1)
        if (tokens := exact.sum(1)).max() > self._max_tokens:
            raise BatchError(
                f"Example {tokens.argmax()} of the batch is {tokens.max()} tokens long, up to its "
                f"last one, but max_tokens is {self._max_tokens}. Raise that, or truncate the "
                "examples."
            )
        if self._masks[0].is_cpu:
            return exact
        rounded = np.minimum(_rounded_up(exact), self.widths)
        return np.where(rounded.sum(1, keepdims=True) <= self._max_tokens, rounded, exact)

    def paddings(self) -> Iterator[tuple[str, int, int]]:
        """Of each matrix of integers, the least and the largest value that may be dropped.

        Each comes with the matrix's key, and a row that has it.
        """
        for key, column in self.columns.items():
            if (leaf := self._leaves[key]).ndim == 2 and leaf.dtype in (torch.int32, torch.int64):
                rows, places = np.nonzero(np.arange(leaf.shape[1]) >= self.lengths[:, [column]])
                values = _on_host(leaf).numpy()[rows, places]
                for index in (values.argmin(), values.argmax()) if len(values) else ():
                    yield key, int(values[index]), int(rows[index])

    def unlisted(self) -> list[str]:
        """The keys of tensors that are shaped like a mask, but keep their columns."""
        shapes = [mask.shape for mask in self._masks]
        alike = [k for k, x in self._leaves.items() if torch.is_tensor(x) and x.shape[:2] in shapes]
        return [key for key in alike if key not in self.columns]

    def examples(self, rows: list[int]) -> Batch:
        return self.batch if rows == list(range(self.size)) else take(self.batch, rows)

    def trimmed(self, rows: list[int]) -> "Trimmed":
        return Trimmed(self, rows, tuple(self.lengths[rows].max(0).tolist()))

    def untrimmed(self, max_tokens: int | None) -> list["Trimmed"]:
        """In as few even microbatches as can be."""
        most = self.size if max_tokens is None else max(max_tokens // self.width, 1)
        count = -(-self.size // most)
        starts = [-(-self.size * index // count) for index in range(count + 1)]
        return [Trimmed(self, [*range(*ends)], self.widths) for ends in itertools.pairwise(starts)]


class Trimmed(NamedTuple):
    """Some examples of a batch, with so many columns for each mask."""

    padded: PaddedBatch
    rows: list[int]
    widths: tuple[int, ...]

    def batch(self) -> Batch:
        part, columns = self.padded.examples(self.rows), self.padded.columns
        if self.is_whole():
            return part

        def cut(leaf: Tensor, width: int) -> Tensor:
            return mirrors.mapped(lambda x: x[:, :width].contiguous(), leaf)

        leaves = (cut(x, self.widths[columns[k]]) if k in columns else x for k, x in _keyed(part))
        return pytree.map_leaves(lambda _: next(leaves), part)

    def is_whole(self) -> bool:
        return self.widths == self.padded.widths

    def wider(self) -> "Trimmed":
        pairs = zip(self.widths, self.padded.widths, strict=True)
        return self._replace(widths=tuple(min(2 * own, most) for own, most in pairs))


def _rounded_up(lengths: Lengths) -> Lengths:
    """To a few widths that suit a device's kernels: steps of 16, of 64, then four to a doubling."""
    steps = np.maximum(2 ** np.ceil(np.log2(lengths.clip(1))).astype(np.int64) // 8, 64)
    steps = np.where(lengths <= 64, 16, steps)
    return -(-lengths // steps) * steps


def _on_host(tensor: Tensor) -> Tensor:
    """With no wait for the device, if `fit` or `evaluate` has sent it."""
    values: Tensor | None = mirrors.of(tensor)
    return tensor.cpu() if values is None else values


def _keyed(batch: Batch) -> list[tuple[str, Any]]:
    return [(".".join([str(key) for key in path]), leaf) for path, leaf in pytree.walk(batch)]


def _check(leaves: dict[str, Any], mask: str, others: list[str], examples: int) -> None:
    for key in (mask, *others):
        if not isinstance(leaves.get(key), Tensor):
            known = [key for key, leaf in leaves.items() if isinstance(leaf, Tensor)]
            raise BatchError(
                f"trim_padding() needs a tensor {key!r} in the batch, whose tensors are {known}. "
                "Name only keys that it has, or leave trim_padding() out if it has no padding."
            )
    shape = leaves[mask].shape
    if len(shape) != 2 or shape[0] != examples:
        raise BatchError(
            f"The mask {mask!r} has shape {tuple(shape)}, but trim_padding() needs one of "
            f"({examples}, positions), with zeros for padding."
        )
    for key in others:
        if leaves[key].shape[:2] != shape:
            raise BatchError(
                f"{key!r} has shape {tuple(leaves[key].shape)}, which does not begin with that of "
                f"its mask {mask!r}, {tuple(shape)}. List only tensors with a column for each of "
                "the mask's."
            )


# What one more pass costs, in tokens: reading all weights, and launching all kernels.
_PASS_ON_CPU, _PASS_ELSEWHERE = 64, 2048


def cheapest(
    lengths: Lengths, max_tokens: int | None, device: torch.device, sort: bool
) -> list[list[int]]:
    """The rows of each microbatch. One costs its tokens, padded to its longest, and a pass."""
    count = len(lengths)
    order = np.argsort(-lengths.sum(1), kind="stable") if sort else np.arange(count)
    lengths, overhead = lengths[order], _PASS_ON_CPU if device.type == "cpu" else _PASS_ELSEWHERE
    # The least cost of the first n examples, and the size of the last microbatch at that cost.
    costs, sizes = np.zeros(count + 1), [0]
    for end in range(1, count + 1):
        tokens = np.maximum.accumulate(lengths[:end][::-1]).sum(1) * np.arange(1, end + 1)
        totals = costs[:end][::-1] + tokens + overhead
        best = int(totals[tokens <= (max_tokens or np.inf)].argmin())
        costs[end] = totals[best]
        sizes.append(best + 1)
    parts, end = [], count
    while end:
        parts.append(sorted(order[end - sizes[end] : end].tolist()))
        end -= sizes[end]
    return parts[::-1]


def in_batch_order(
    merged: MetricValues, reports: list[MetricValues], places: list[list[int]]
) -> MetricValues:
    """Put the rows of `Concat` metrics back into the order of the batch.

    `reports` are the microbatches' own metrics, and `places` their rows in the batch.
    """
    everyone = [place for own in places for place in own]
    if everyone == sorted(everyone):
        return merged
    result = dict(merged)
    for name in [name for name, metric in merged.items() if metric.rule == "Concat"]:
        kept = []
        for report, own in zip(reports, places, strict=True):
            rows = len(report[name].value) if name in report else 0
            if rows not in (0, len(own)):
                raise LossError(
                    f"The metric {name!r} has {rows} rows for {len(own)} examples, so "
                    "trim_padding() cannot put them back in order. Give it a row for each example, "
                    "with Concat(rows, pad=...)."
                )
            kept += own[:rows]
        if kept:
            value = merged[name].value
            ordered = torch.stack([value[row] for row in np.argsort(kept).tolist()])
            result[name] = merged[name]._replace(value=ordered)
    return result


class Widening:
    """Gives a microbatch some of its padding back, if the model fails on so few positions.

    The width doubles until it will do, so that it depends on no earlier batch.
    """

    def __init__(self) -> None:
        self._too_short: set[tuple[int, ...]] = set()

    def run(self, grads: GradFn, state: TrainState, part: Trimmed) -> Grads:
        failed: list[tuple[int, ...]] = []
        cause = ""
        while not part.is_whole():
            if part.widths not in self._too_short:
                try:
                    result = grads(state, part.batch())
                    break
                except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                    if isinstance(error, StepfnError | torch.OutOfMemoryError):
                        raise
                    cause = str(error)
                    failed.append(part.widths)
            part = part.wider()
        else:
            result = grads(state, part.batch())  # If this fails too, the width was not at fault.
            if failed and is_running() and (unlisted := part.padded.unlisted()):
                raise BatchError(
                    f"The loss fails on trimmed examples ({cause}). {unlisted} are shaped like a "
                    "mask but are not trimmed with it. List them for trim_padding() too."
                )
        self._too_short.update(failed)
        return result


_MOST_EXAMPLES = 4
# Some models change their ways above a length, which is mostly a power of two. So a batch is tried
# if it is past another such power, or this much wider than any so far.
_WIDER = 1.25

_CAUSES = (
    "Either the model or the loss sees the padding (pass the mask to the model, and give padding "
    "the label -100), or the examples affect each other (as in BatchNorm or a router's loss), or "
    "the loss's weight is not what it divides by."
)


class Trimming(Shortcut):
    """What is known of trimming for one loss and one model, in training or in evaluation."""

    def __init__(self) -> None:
        super().__init__("trim_padding()", _tell)
        self.sorts = True  # unless a metric has other rows than one for each example
        self.widening = Widening()
        self._schedule = Schedule()
        self._widest = 0
        self._paddings: set[tuple[str, int]] = set()

    def allows(
        self, grads: GradFn, state: TrainState, batch: PaddedBatch, most_tokens: int
    ) -> bool:
        """Whether to trim this batch. The trial holds no more tokens than the step does.

        A new value in the padding may be a real label, and brings a trial on. A tensor that has
        passed with several values is not watched further.
        """
        if self.refusal is not None:
            return False
        counts = Counter(key for key, _ in self._paddings)
        found = {(key, value): row for key, value, row in batch.paddings() if counts[key] < 2}
        new = [row for padding, row in found.items() if padding not in self._paddings]
        step, next_power = state._rng_offset(), 1 << max(self._widest - 1, 0).bit_length()
        is_wider = batch.width > min(_WIDER * self._widest, next_power)
        has_padding = batch.lengths.sum(1).min() < batch.width
        if not has_padding or not (new or is_wider or self._schedule.is_due(step)):
            return True
        count = min(max(most_tokens // batch.width, 2), _MOST_EXAMPLES)
        shortest_first = batch.lengths.sum(1).argsort(kind="stable").tolist()
        # The shortest examples may have no label, and so show nothing.
        for order in (shortest_first, shortest_first[batch.size // 2 :]):
            rows = _sample(order, count, new if self._widest else [])
            verdict = self._try(grads, state, batch, rows, most_tokens)
            if not (verdict.obstacle and verdict.degenerate):
                break
        else:
            return False  # This batch cannot tell.
        if verdict.differing:
            self.refuse(f"without it {verdict}. {_CAUSES}")
        elif verdict.obstacle:
            self.refuse(
                f"it cannot be compared with the padded batch: {verdict.obstacle.rstrip('.')}."
            )
        self._schedule.note(step, verdict)
        self._widest = max(self._widest, batch.width)
        self._paddings.update(found)
        return self.refusal is None

    def _try(
        self,
        grads: GradFn,
        state: TrainState,
        batch: PaddedBatch,
        rows: list[int],
        most_tokens: int,
    ) -> Verdict:
        def run(given: TrainState, part: Trimmed) -> Grads:
            result = self.widening.run(grads, given, part)
            counts = [len(x.value) for x in result._metrics.values() if x.rule == "Concat"]
            if result.weight != 0 and any(count != len(part.rows) for count in counts):
                self.sorts = False
            return result

        whole = [Trimmed(batch, rows, batch.widths)]
        if len(rows) * batch.width > most_tokens:
            # Then one example shows the padding, and two short ones the split.
            pair = batch.trimmed(sorted(batch.lengths.sum(1).argsort()[:2].tolist()))
            whole = [Trimmed(batch, rows[:1], batch.widths)]
            whole += [pair] * (2 * sum(pair.widths) <= most_tokens)
        parts = [batch.trimmed([row]) for group in whole for row in group.rows]
        reads_grads = stack_traits(grads).reads_grads
        return compare_splits(run, state, whole, parts, reads_grads=reads_grads, strict=True)[0]


def trimming_for(owner: object, state: TrainState) -> Trimming:
    known: dict[Hashable, Trimming] = state._skeleton.trials.setdefault(owner, {})
    trimming = known.get(state.training) or known.setdefault(state.training, Trimming())
    if (ranks := state._scope.position.ranks) is not None and trimming not in ranks.shortcuts:
        ranks.shortcuts.append(trimming)
    return trimming


def _sample(order: list[int], count: int, first: list[int]) -> list[int]:
    """After the `first`, from the shortest example to the longest."""
    spread = [order[index * (len(order) - 1) // (count - 1)] for index in range(count)]
    return list(dict.fromkeys(first + spread))[:count]


def _tell(reason: str) -> None:
    warn(f"trim_padding() leaves the padding in, which costs speed, as {reason}")
