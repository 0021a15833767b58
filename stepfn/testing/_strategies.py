"""Hypothesis strategies for batches, and for what can be done to one."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepfn.core import Batch
from stepfn.core.batch import Microbatches
from stepfn.core.split import count_examples, take
from stepfn.errors import ArgumentError, check_count
from stepfn.tensors import pytree


class Needed:
    """A module of the `testing` extra, imported on first use. Lists of batches need none."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        try:
            return getattr(importlib.import_module(self._name), attribute)
        except ImportError as error:
            raise ImportError(
                "This part of stepfn.testing needs its extra: pip install hypothesis cloudpickle"
            ) from error


if TYPE_CHECKING:
    from hypothesis import strategies as st
else:
    st = Needed("hypothesis.strategies")


def batches_like(
    example: Batch, *, min_size: int = 1, max_size: int | None = None
) -> st.SearchStrategy[Batch]:
    """A Hypothesis strategy for batches with an example's structure.

    Their rows are the example's own, or have new values within the range of each tensor's. Special
    values, such as a mask's 0 and 1 or a label of -100, are kept. They shrink to the first rows.

    Args:
        example: One batch.
        min_size: The fewest examples.
        max_size: The most. By default 8, or as many as the example has.

    Examples:
        >>> batches = testing.batches_like({"x": torch.randn(3, 4), "y": torch.tensor([0, 2, 1])})
    """
    if (count := count_examples(example)) == 0:
        raise ArgumentError("batches_like() needs an example batch with at least one example.")
    take(example, [0])  # which refuses a batch that cannot be split
    check_count("min_size", min_size)
    max_size = max(count, min_size, 8) if max_size is None else max_size
    check_count("max_size", max_size, least=min_size)
    rows = st.lists(st.integers(0, count - 1), min_size=min_size, max_size=max_size)

    def build(rows: list[int], seed: int) -> Batch:
        batch, generator = take(example, rows), torch.Generator().manual_seed(seed)
        if seed % 3 == 0:  # A third of the batches have the example's own rows.
            return batch
        whole = dict(pytree.walk(example))
        leaves = (_redrawn(x, whole.get(path, x), generator) for path, x in pytree.walk(batch))
        return pytree.map_leaves(lambda _: next(leaves), batch)

    return st.builds(build, rows, st.integers(0, 2**16))


def _redrawn(leaf: Any, source: Tensor, generator: torch.Generator) -> Any:
    if not isinstance(leaf, Tensor) or not leaf.ndim or not leaf.numel() or leaf.is_complex():
        return leaf
    values = (source if source.numel() else leaf).detach().cpu().flatten()
    drawn = values[torch.randint(len(values), leaf.shape, generator=generator)]
    if values.is_floating_point() and not values.equal(values.round()):
        other = values[torch.randint(len(values), leaf.shape, generator=generator)]
        between = drawn.lerp(other, torch.rand(leaf.shape, generator=generator).to(values.dtype))
        drawn = torch.where(between.isfinite(), between, drawn)
    return drawn.to(leaf.device)


def splits(batch: Batch) -> st.SearchStrategy[Microbatches]:
    """A Hypothesis strategy for a batch as up to five `Microbatches` of any sizes, in order.

    Args:
        batch: Any batch that can be split. An empty part is `None`.

    Examples:
        >>> uneven = testing.splits(torch.randn(6, 3))
    """
    size = count_examples(batch)
    cuts = st.lists(st.integers(0, size), max_size=4)
    return cuts.map(lambda drawn: split_at(batch, sorted(drawn)))


def split_at(batch: Batch, cuts: Sequence[int]) -> Microbatches:
    bounds = pairwise([0, *cuts, count_examples(batch)])
    return Microbatches(take(batch, slice(a, b)) if a < b else None for a, b in bounds)


def masks(rows: int, length: int) -> st.SearchStrategy[Tensor]:
    """A Hypothesis strategy for bool masks with padding at the end of each row.

    Args:
        rows: The count of examples. A row may be all padding.
        length: The count of positions.

    Examples:
        >>> padded = testing.masks(4, 9).map(lambda mask: {"x": torch.ones(4, 9), "mask": mask})
    """
    check_count("rows", rows)
    check_count("length", length)
    lengths = st.lists(st.integers(0, length), min_size=rows, max_size=rows)
    return lengths.map(lambda drawn: torch.arange(length) < torch.tensor(drawn)[:, None])


def poisoned(batch: Batch) -> st.SearchStrategy[Batch]:
    """A Hypothesis strategy for a batch with one element set to NaN or an infinity.

    Args:
        batch: A batch with a floating-point tensor.

    Examples:
        >>> spoilt = testing.batches_like(torch.randn(4, 3)).flatmap(testing.poisoned)
    """
    floats = [x for x in pytree.tensors(batch) if x.is_floating_point() and x.numel()]
    if not floats:
        raise ArgumentError("The batch has no floating-point tensor that could hold a NaN.")

    def build(target: Tensor, place: int, value: float) -> Batch:
        spoilt = target.detach().flatten().clone()
        spoilt[place % len(spoilt)] = value
        return pytree.map_tensors(lambda x: spoilt.view(x.shape) if x is target else x, batch)

    targets = st.integers(0, len(floats) - 1).map(floats.__getitem__)
    values = st.sampled_from([torch.nan, torch.inf, -torch.inf])
    return st.builds(build, targets, st.integers(0, max(x.numel() for x in floats) - 1), values)
