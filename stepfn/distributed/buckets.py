"""Grouping parameters into blocks and buckets, and summing their gradients over the ranks.

A block is a submodule whose parameters are gathered, or first made, together. A bucket is a run of
parameters that travels in one collective, while more gradients are computed.
"""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepfn.comm import collectives
from stepfn.comm.protocol import talking
from stepfn.core import Grads
from stepfn.model.skeleton import Skeleton
from stepfn.tensors.flat import ROW, FlatTree, Layout, Slot
from stepfn.tensors.running_sum import RunningSum

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def blocks_of(root: nn.Module) -> dict[str, nn.Module]:
    """The outermost submodules that are no container and hold at most a third of the model."""

    def size(module: nn.Module) -> int:
        return sum(param.numel() for param in module.parameters())

    def visit(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            large = isinstance(child, _CONTAINERS) or 3 * size(child) > total
            if large and next(child.children(), None) is not None:
                yield from visit(f"{prefix}{name}.", child)
            elif size(child):
                yield prefix + name, child

    total = size(root)
    return dict(visit("", root))


def block_names(skeleton: Skeleton) -> list[str]:
    """For each trained parameter its block's name, or its own if it is in none."""
    blocks = blocks_of(skeleton.root) if hasattr(skeleton, "root") else {}

    def block(name: str) -> str:
        parts = name.split(".")
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts)))
        return next((prefix for prefix in prefixes if prefix in blocks), name)

    return [block(name) for name in skeleton.layout.names]


class Bucket(NamedTuple):
    """Whole rows of one of a layout's buffers."""

    buffer: int
    rows: slice
    slots: dict[int, tuple[int, Slot]]  # by parameter, where its elements start among these rows


def buckets_of(layout: Layout, least_bytes: float, keys: Sequence[Hashable] = ()) -> list[Bucket]:
    """Each has at least so many bytes, unless it is the first of its buffer.

    They fill from the end, where a backward pass begins. Neighbours with one key stay together.
    """
    found = []
    for buffer, slots in enumerate(layout.groups):
        row_bytes, stop = ROW * layout.dtypes[buffer].itemsize, sum(slot.rows for slot in slots)
        runs = itertools.groupby(slots[::-1], lambda slot: keys[slot.leaf] if keys else slot.leaf)
        taken: list[Slot] = []
        for _, run in runs:
            taken += run
            rows = sum(slot.rows for slot in taken)
            if rows * row_bytes >= least_bytes or rows == stop:
                taken.reverse()
                starts = itertools.accumulate([slot.rows * ROW for slot in taken], initial=0)
                places = {slot.leaf: (at, slot) for slot, at in zip(taken, starts, strict=False)}
                found.append(Bucket(buffer, slice(stop - rows, stop), places))
                taken, stop = [], stop - rows
    return sorted(found, key=lambda bucket: -min(bucket.slots))


class Reducer(RunningSum):
    """An all-reduce. Every rank sends the same buckets in the same order, zeros if need be."""

    def __init__(
        self,
        layout: Layout,
        buckets: Sequence[Bucket],
        group: Any,
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        super().__init__(layout, device)
        self.buckets = buckets
        self._group, self._dtype = group, dtype
        self.bucket_of = {leaf: i for i, bucket in enumerate(buckets) for leaf in bucket.slots}
        self._missing = [len(bucket.slots) for bucket in buckets]
        self._unsent = deque(range(len(buckets)))
        self._under_way: deque[tuple[collectives.Transfer, Callable[[Any], object]]] = deque()

    def add_all(self, grads: Grads) -> None:
        """The whole gradient at once, in place of `add`."""
        self._sums = grads._summed()

    def add(self, index: int, gradient: Tensor, factor: Tensor) -> None:
        super().take(index, gradient, factor)

    def take(self, index: int, gradient: Tensor, factor: Tensor, last: bool = False) -> None:
        """Add a gradient from a backward pass. In the `last`, send each bucket that is complete."""
        self.add(index, gradient, factor)
        if last:
            self._missing[self.bucket_of[index]] -= 1
            while self._unsent and not self._missing[self._unsent[0]]:
                self.send(self._unsent.popleft())

    def finish(self) -> FlatTree:
        while self._unsent:
            self.send(self._unsent.popleft())
        self.wait()
        return self.sums

    def wait(self, but: int = 0) -> None:
        """Until all but so many of the buckets under way have arrived."""
        while len(self._under_way) > but:
            transfer, then = self._under_way.popleft()
            then(transfer.wait())

    def send(self, number: int) -> None:
        rows = self._rows(number)
        wire = self._narrowed(rows)
        with talking(wire.is_cpu):
            work = dist.all_reduce(wire, group=self._group, async_op=True)
        then = (lambda _: None) if wire is rows else rows.copy_
        self._under_way.append((collectives.Transfer([work], wire), then))

    def _rows(self, number: int) -> Tensor:
        bucket = self.buckets[number]
        return self.sums.buffers[bucket.buffer][bucket.rows]

    def _narrowed(self, tensor: Tensor) -> Tensor:
        return tensor if self._dtype is None or tensor.is_complex() else tensor.to(self._dtype)
