"""Parameters cut over the data axis, and the way between a rank's parts and the whole.

On the wire, a bucket is every rank's rows of it, one after another.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfn.comm import collectives
from stepfn.comm.group import RankGroup
from stepfn.core import Grads
from stepfn.distributed.buckets import Bucket, Reducer, buckets_of
from stepfn.model.skeleton import Skeleton, Unsharded
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import ROW, FlatTree, Layout, layout_of
from stepfn.tensors.sharding import REPLICATED, shard_spec_of

_GATHER_BYTES = 2**21  # of each rank


class ShardedParams(Unsharded):
    """`layout` is that of a rank's parts, and `parent` that of the model's parameters."""

    def __init__(self, parent: Layout, mesh: Any, what: str) -> None:
        self.parent, self.what, self._mesh = parent, what, mesh
        self.group, self.size, self.rank = mesh.get_group(0), mesh.size(0), mesh.get_local_rank(0)
        uncut = [(None,) * (mesh.ndim - 1)] * len(parent.names)
        others = parent.shard_spec.dims if parent.shard_spec else uncut
        shapes = [leaf.shape for leaf in pytree.leaves(parent.like)]
        self.dims = [_best_dim(*pair, self.size) for pair in zip(shapes, others, strict=True)]
        dims = [(dim, *other) for dim, other in zip(self.dims, others, strict=True)]
        self.layout = layout_of(parent.like, shard_spec_of(mesh, dims))
        self._buckets = buckets_of(self.layout, _GATHER_BYTES)
        self.habits: dict[Hashable, int] = {}  # what a pass has gathered next, for `ParamGatherer`

    def own(self, tree: FlatTree) -> FlatTree:
        return tree if tree.layout is self.layout else self.part(tree)

    def outline(self, tree: FlatTree) -> FlatTree:
        return FlatTree(self.layout, [buffer[:0] for buffer in tree.buffers])

    def own_flags(self, flags: FlatTree) -> FlatTree:
        if flags.layout is self.layout:
            return flags
        return self.layout.pack_scalars(flags.leaves()).alike_as(flags)

    def rejoined(self, own: FlatTree, old: FlatTree, in_place: bool) -> FlatTree:
        return own if old.layout is self.layout else self.whole(own, old if in_place else None)

    def gathered(self, params: FlatTree) -> FlatTree:
        if params.layout is not self.layout:
            return params
        RankGroup(self.group).gather(None)  # which tells a rank that calls this alone so
        return self.whole(params)

    def apply_to(self, skeleton: Skeleton) -> Skeleton:
        return skeleton.sharded(ShardedParams(skeleton.layout, self._mesh, str(self.what)))

    def part(self, whole: FlatTree) -> FlatTree:
        """A copy of this rank's part."""
        pairs = zip(self.layout.zeros(whole.device).buffers, whole.buffers, strict=True)
        parts = FlatTree(self.layout, [zeros.to(like.dtype) for zeros, like in pairs])
        for index, (part, leaf) in enumerate(zip(parts.leaves(), whole.leaves(), strict=True)):
            self.keep(index, leaf, part)
        return parts

    def keep(self, index: int, leaf: Tensor, part: Tensor) -> None:
        if (dim := self.dims[index]) == REPLICATED:
            part.copy_(leaf)
            return
        start = min(self.rank * part.shape[dim], leaf.shape[dim])
        length = min(part.shape[dim], leaf.shape[dim] - start)
        part.narrow(dim, 0, length).copy_(leaf.narrow(dim, start, length))

    def whole(self, parts: FlatTree, out: FlatTree | None = None) -> FlatTree:
        """All ranks' parts, joined in new memory or in `out`."""
        if out is None:
            out = self.parent.empty(parts.device)
        transfers = [self.send(parts, bucket) for bucket in self._buckets[:1]]
        for number, bucket in enumerate(self._buckets, 1):  # One travels while one is unpacked.
            transfers += [self.send(parts, later) for later in self._buckets[number : number + 1]]
            wire = transfers.pop(0).wait()
            for index in bucket.slots:
                self.unpack(wire, bucket, index, out.leaves()[index])
        return out

    def send(self, parts: FlatTree, bucket: Bucket) -> collectives.Transfer:
        """Start to gather a bucket."""
        rows = parts.buffers[bucket.buffer][bucket.rows]
        return collectives.gather(rows.detach().flatten(), self.group)

    def unpack(self, wire: Tensor, bucket: Bucket, index: int, leaf: Tensor) -> Tensor:
        if self.dims[index] == REPLICATED:
            return leaf.copy_(_parts(wire, bucket, index)[0])
        for chunks, parts in self.pairs(wire, bucket, index, leaf):
            chunks.copy_(parts)
        return leaf

    def pairs(
        self, wire: Tensor, bucket: Bucket, index: int, leaf: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of a whole parameter, each with the view of the wire that has the same elements."""
        (start, slot), dim = bucket.slots[index], self.dims[index]
        if dim == 0 and leaf.numel() == self.size * slot.size and leaf.is_contiguous():
            yield leaf.view(self.size, -1), wire.narrow(1, start, slot.size)  # the usual case
            return
        parts = _parts(wire, bucket, index)
        if dim == REPLICATED:
            yield leaf.expand_as(parts), parts
            return
        chunk = parts.shape[1 + dim]
        full, rest = divmod(leaf.shape[dim], chunk)
        chunks = leaf.narrow(dim, 0, full * chunk).unflatten(dim, (full, chunk))
        yield chunks.movedim(dim, 0), parts[:full]
        if rest:
            yield leaf.narrow(dim, full * chunk, rest), parts[full].narrow(dim, 0, rest)


def _parts(wire: Tensor, bucket: Bucket, index: int) -> Tensor:
    start, slot = bucket.slots[index]
    return wire[:, start : start + slot.size].view(len(wire), *slot.shape)


def _best_dim(shape: torch.Size, taken: tuple[int | None, ...], ranks: int) -> int:
    """The first that needs next to no padding, or else the one that needs the least."""

    def padding(dim: int) -> float:
        return max(math.ceil(shape[dim] / ranks) * ranks / shape[dim], 1.01)

    free = [dim for dim in range(len(shape)) if dim not in taken]
    return min(free, key=padding) if free and shape.numel() else REPLICATED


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
        self._arrived: list[tuple[Bucket, Tensor]] = []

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
        wire = self._wire(number)

        def add(arrived: list[Tensor]) -> None:
            self._arrived += [(self.buckets[number], row) for row in arrived]
            # While the wires hold the gradient of earlier microbatches, the sums would add to that.
            if wire.is_cpu or self._sums is not None or len(self._wires) <= 1:
                self._flush()
            if self._pool is not None:
                self._pool[self.layout, number] = wire

        self._under_way.append((collectives.scatter(self._narrowed(wire), self._group), add))
        self.wait(but=1)

    def _flush(self) -> None:
        while self._arrived:
            bucket, row = self._arrived.pop(0)
            self._buffers().buffers[bucket.buffer][bucket.rows].view(-1).add_(row)

    def _wire(self, number: int) -> Tensor:
        """Take out what has been added to the bucket."""
        if number in self._wires:
            return self._wires.pop(number)
        if self._pool and (self.layout, number) in self._pool:
            return self._pool.pop((self.layout, number)).zero_()
        buffer, rows, _ = self.buckets[number]
        shape = self._shards.size, (rows.stop - rows.start) * ROW
        return torch.zeros(shape, dtype=ops.wide(self.layout.dtypes[buffer]), device=self.device)
