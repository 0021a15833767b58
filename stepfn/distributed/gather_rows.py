"""Gathering the rows of all ranks, which may have any number of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose
from stepfn.core import TrainState
from stepfn.errors import RankError
from stepfn.execution.rows import check_row_shapes, joined_rows
from stepfn.tensors import pytree
from stepfn.tensors.flat import restock
from stepfn.tensors.pytree import Tree


class Span(NamedTuple):
    """Where this rank's rows lie among all."""

    start: int
    stop: int
    total: int


def gather_rows(
    compute: Callable[[], list[Tree]], ranks: RankGroup | None, state: TrainState
) -> tuple[Tree, Span]:
    """All rows, in the order of the ranks. If `compute` raises on one rank, all raise."""
    own: list[Tree] = []

    def described() -> tuple[int, list[tuple[torch.Size, torch.dtype]]]:
        parts = compute()
        own.append(joined_rows(parts) if parts else None)
        leaves = pytree.tensors(own)
        return len(leaves[0]) if leaves else 0, [(x.shape[1:], x.dtype) for x in leaves]

    if ranks is None:
        count, _ = described()
        return own[0], Span(0, count, count)
    counts, forms = zip(*ranks.each(described, RankError, Purpose.ROWS), strict=True)
    span = Span(sum(counts[: ranks.rank]), sum(counts[: ranks.rank + 1]), sum(counts))
    known = [form for form in forms if form]
    check_row_shapes(known)
    # Each rank fills its own rows in tensors of zeros, so that a sum gathers them.
    leaves = [
        torch.zeros(span.total, *shape, dtype=dtype, device=state.device)
        for shape, dtype in (known[0] if known else ())
    ]
    for leaf, rows in zip(leaves, pytree.tensors(own), strict=False):
        leaf[span.start : span.stop] = rows
    return restock(own[0], ranks.sum(leaves, state.counters.steps)), span
