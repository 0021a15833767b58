"""Data that is divided between the ranks: checking that it is, and gathering the rows of all."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose, SharedError
from stepfn.core import Batch, TrainState
from stepfn.core import data as checksums
from stepfn.core.data import dataset_length, parts_of, sampler_of
from stepfn.errors import RankError
from stepfn.execution.rows import check_row_shapes, joined_rows
from stepfn.tensors import pytree
from stepfn.tensors.flat import restock
from stepfn.tensors.pytree import Tree


def check_division(ranks: RankGroup, data: Any, first: Batch, what: str) -> None:
    """All ranks call this, each with its data and the first batch of that, if there is one."""
    orders, shares = zip(*ranks.gather(_share(data, first), Purpose.DATA), strict=True)
    if len(kinds := sorted(set(filter(None, orders)))) > 1:
        raise SharedError(
            f"The ranks' samplers differ ({'; '.join(kinds)}), so their shares would overlap or "
            "leave examples out. Build the same sampler on every rank, with the same seed."
        )
    if any(share and shares.count(share) > 1 for share in shares):
        raise SharedError(
            f"Several ranks have the same {what}, so each example would count more than once. Give "
            "each rank its share: DataLoader(dataset, batch_sampler=loop.Sampler(dataset, "
            "batch_size)), or batches[rank::size] of a list. If the batch is only a placeholder, "
            "put the rank in it."
        )


def _share(data: Any, first: Batch) -> tuple[str | None, object]:
    """The order that a sampler divides, and what tells this rank's part from the others'."""
    for part in parts_of(data):
        if isinstance(part, DistributedSampler) and part.num_replicas > 1:
            order = f"{part.total_size} examples, seed={part.seed if part.shuffle else None}"
            return order, f"share {part.rank}"
        if hasattr(part, "rank_and_ranks") and (place := part.rank_and_ranks())[1] > 1:
            return part.order(), f"share {place[0]}"
    if not (contents := checksums.of_contents([first])):
        return None, None
    sampler = getattr(sampler := sampler_of(data), "sampler", sampler)
    each_once = type(sampler) in (RandomSampler, SequentialSampler)
    if each_once and len(sampler) == dataset_length(data) and not vars(sampler).get("replacement"):
        # Each rank may shuffle the whole in its own way, so the first batches say nothing.
        sample, backwards = (checksums.of_first_examples(data, 0, order) for order in (1, -1))
        if sample != backwards:  # or it draws at random, whatever the index
            return None, (len(sampler), checksums.of_dataset(data), sample)
    return None, checksums.of_dataset(data) if isinstance(data, list | tuple) else contents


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
