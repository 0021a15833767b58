"""A batch with masks: how long its examples are, and its parts without their padding."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepfn.core import Batch
from stepfn.core.batch import on_host
from stepfn.core.split import count_examples, take
from stepfn.errors import ArgumentError, BatchError
from stepfn.tensors import pytree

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
    def __init__(self, batch: Batch, masks: Masks) -> None:
        self.batch, self.size = batch, count_examples(batch)
        leaves = dict(_keyed(batch))
        for mask, others in masks.items():
            _check(leaves, mask, others, self.size)
        self._leaves = leaves
        self._masks = [leaves[mask] for mask in masks]
        self._columns = {key: i for i, mask in enumerate(masks) for key in (mask, *masks[mask])}
        self.widths = tuple(mask.shape[1] for mask in self._masks)
        self.width = sum(self.widths)

    @functools.cached_property
    def lengths(self) -> Lengths:
        """Up to each example's last token. What is padded on the left thus keeps its positions."""
        columns = []
        for mask in self._masks:
            if (values := on_host(mask)).dtype.is_signed and values.lt(0).any():
                raise BatchError(
                    "A mask for trim_padding() has negative values, as labels or an additive mask "
                    "do. Give one with ones for tokens and zeros for padding."
                )
            kept = values.ne(0).numpy()
            ends = (kept * np.arange(1, kept.shape[1] + 1)).max(1, initial=0)
            columns.append(np.maximum(ends, min(_LEAST_WIDTH, kept.shape[1])))
        return np.stack(columns, 1)

    def check_lengths(self, max_tokens: int | None) -> None:
        tokens = self.lengths.sum(1)
        if max_tokens is not None and tokens.max() > max_tokens:
            raise BatchError(
                f"Example {tokens.argmax()} of the batch is {tokens.max()} tokens long, up to its "
                f"last one, but max_tokens is {max_tokens}. Raise that, or truncate the examples."
            )

    def paddings(self) -> Iterator[tuple[str, int, int]]:
        """Of each matrix of integers, the least and the largest value that may be dropped.

        Each comes with the matrix's key, and a row that has it.
        """
        for key, column in self._columns.items():
            if (leaf := self._leaves[key]).ndim == 2 and leaf.dtype in (torch.int32, torch.int64):
                rows, places = np.nonzero(np.arange(leaf.shape[1]) >= self.lengths[:, [column]])
                values = on_host(leaf).numpy()[rows, places]
                for index in (values.argmin(), values.argmax()) if len(values) else ():
                    yield key, int(values[index]), int(rows[index])

    def unlisted(self) -> list[str]:
        """The keys of tensors that are shaped like a mask, but keep their columns."""
        shapes = [mask.shape for mask in self._masks]
        alike = [k for k, x in self._leaves.items() if torch.is_tensor(x) and x.shape[:2] in shapes]
        return [key for key in alike if key not in self._columns]

    def examples(self, rows: list[int]) -> Batch:
        return self.batch if rows == list(range(self.size)) else take(self.batch, rows)

    def trimmed(self, rows: list[int]) -> "Trimmed":
        return Trimmed(self, rows, tuple(self.lengths[rows].max(0).tolist()))

    def cut(self, rows: list[int], widths: tuple[int, ...]) -> Batch:
        part = self.examples(rows)
        if widths == self.widths:
            return part
        leaves = iter(
            leaf[:, : widths[self._columns[key]]].contiguous() if key in self._columns else leaf
            for key, leaf in _keyed(part)
        )
        return pytree.map_leaves(lambda _: next(leaves), part)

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
        return self.padded.cut(self.rows, self.widths)

    def is_whole(self) -> bool:
        return self.widths == self.padded.widths

    def wider(self) -> "Trimmed":
        pairs = zip(self.widths, self.padded.widths, strict=True)
        return self._replace(widths=tuple(min(2 * own, most) for own, most in pairs))


def _keyed(batch: Batch) -> list[tuple[str, Any]]:
    return [(".".join([str(key) for key in path]), leaf) for path, leaf in pytree.walk(batch)]


def _check(leaves: dict[str, Any], mask: str, others: list[str], examples: int) -> None:
    for key in (mask, *others):
        if not isinstance(leaves.get(key), Tensor):
            known = [key for key, leaf in leaves.items() if isinstance(leaf, Tensor)]
            raise BatchError(
                f"trim_padding() needs a tensor {key!r} in the batch, whose tensors are {known}."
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
