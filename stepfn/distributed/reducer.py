"""Summing gradients over the ranks, a bucket at a time, while more are computed."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepfn.comm import collectives
from stepfn.comm.protocol import talking
from stepfn.core import Grads
from stepfn.distributed.buckets import Bucket
from stepfn.distributed.sharded_params import ShardedParams
from stepfn.execution.accumulation import RunningSum
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, Layout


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
        self._sent = 0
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
            while self._sent < len(self.buckets) and not self._missing[self._sent]:
                self._send_next()

    def finish(self) -> FlatTree:
        while self._sent < len(self.buckets):
            self._send_next()
        return self.received()

    def received(self, but: int = 0) -> FlatTree:
        """The sums, once all but so many of the buckets under way have arrived."""
        while len(self._under_way) > but:
            transfer, then = self._under_way.popleft()
            then(transfer.wait())
        return self.sums

    def _send_next(self) -> None:
        self._sent += 1
        self.send(self._sent - 1)

    def send(self, number: int) -> None:
        rows = self._rows(number)
        wire = self._narrowed(rows)
        with talking():
            work = dist.all_reduce(wire, group=self._group, async_op=True)
        then = (lambda _: None) if wire is rows else rows.copy_
        self._under_way.append((collectives.Transfer([work], wire), then))

    def _rows(self, number: int) -> Tensor:
        bucket = self.buckets[number]
        return self.sums.buffers[bucket.buffer][bucket.rows]

    def _narrowed(self, tensor: Tensor) -> Tensor:
        return tensor if self._dtype is None or tensor.is_complex() else tensor.to(self._dtype)


class ScatterReducer(Reducer):
    """A reduce-scatter: each rank ends with the sums for its own parts.

    `pool` keeps wires from step to step. On the host, new memory costs more than the sum.
    """

    def __init__(
        self,
        shards: ShardedParams,
        buckets: Sequence[Bucket],
        dtype: torch.dtype | None,
        device: torch.device,
        pool: dict[Any, Tensor] | None = None,
    ) -> None:
        super().__init__(shards.layout, buckets, shards.group, dtype, device)
        self._shards, self._pool = shards, pool
        self._wires: dict[int, Tensor] = {}

    def add_all(self, grads: Grads) -> None:
        for index, gradient in enumerate(grads._raw.leaves() if grads._raw else ()):
            self.add(index, gradient, grads._factor)

    def add(self, index: int, gradient: Tensor, factor: Tensor) -> None:
        number = self.bucket_of[index]
        wire = self._wires[number] = self._wire(number)
        for chunks, parts in self._shards.pairs(wire, self.buckets[number], index, gradient):
            ops.add_weighted_(parts, chunks, factor)

    def send(self, number: int) -> None:
        """A bucket may be sent again, with what has been added since."""
        rows, wire = self._rows(number).flatten(), self._wire(number)

        def add(arrived: list[Tensor]) -> None:
            for row in arrived:
                rows.add_(row)
            if self._pool is not None:
                self._pool[self.layout, number] = wire

        self._under_way.append((collectives.scatter(self._narrowed(wire), self._group), add))
        self.received(but=1)

    def _wire(self, number: int) -> Tensor:
        """Take out what has been added to the bucket."""
        if number in self._wires:
            return self._wires.pop(number)
        if self._pool and (self.layout, number) in self._pool:
            return self._pool.pop((self.layout, number)).zero_()
        return self._rows(number).new_zeros(self._shards.size, self._rows(number).numel())
