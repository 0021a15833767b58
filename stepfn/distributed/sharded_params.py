"""Parameters cut over the data axis, and the way between a rank's parts and the whole.

On the wire, a bucket is every rank's rows of it, one after another.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from stepfn.comm import collectives
from stepfn.comm.group import Moment, RankGroup
from stepfn.compat import torch_private
from stepfn.core import Grads
from stepfn.distributed.buckets import Bucket, Reducer, buckets_of
from stepfn.errors import LossError
from stepfn.execution.checks import quick_marks, thorough_marks, written
from stepfn.model.skeleton import Skeleton, Unsharded
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, Layout, layout_of
from stepfn.tensors.sharding import REPLICATED, shard_spec_of

_GATHER_BYTES = 2**21  # of each rank
_NOTHING = -1
_HELD = 2  # buckets of each dtype that stay at hand

Receive = Callable[[int, Tensor], None]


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

    def own(self, tree: FlatTree) -> FlatTree:
        return tree if tree.layout is self.layout else self.part(tree)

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


class ParamGatherer:
    """Lends a model its whole parameters, a bucket at a time, at the moment that it reads them.

    Ranks need not read the same ones, or equally often: one may have more microbatches, take
    another branch, or have no data. So each says on the host what it needs, all serve every
    request, and a rank that has finished serves until all have.

    It serves one call of the gradient function. With a `scatter`, each gradient leaves as it is
    made.
    """

    def __init__(
        self,
        shards: ShardedParams,
        parts: FlatTree,
        buckets: Sequence[Bucket],
        scatter: ScatterReducer | None,
        ranks: RankGroup,
        position: Moment,
    ) -> None:
        self.scatter, self.device = scatter, parts.device
        self.anchor = torch.zeros((), device=parts.device, requires_grad=True)
        self.receive: Receive | None = None  # where gradients go, during a backward pass
        self.careful = False  # whether to look for writes through `.data` too
        self.read_back = False  # whether a backward pass has run inside the loss
        self._shards, self._parts, self._buckets = shards, parts, buckets
        self._peers, self._position = ranks, position
        self._like = pytree.leaves(shards.parent.like)
        self._bucket_of = {leaf: i for i, bucket in enumerate(buckets) for leaf in bucket.slots}
        self._held: dict[int, _Held] = {}
        self.nodes: dict[int, Any] = {}
        self._handed: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._lent: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._to_send = _NOTHING
        self.differentiable = False

    @contextmanager
    def one_pass(self, differentiable: bool) -> Iterator[None]:
        """In place of a parameter, autograd keeps a note of where to get it again."""
        self.differentiable = differentiable
        try:
            with saved_tensors_hooks(self._pack, self._unpack):
                yield
            while self._held:
                self._release_oldest()
        finally:
            self._held, self.nodes, self.receive = {}, {}, None
            self._handed.clear()

    def fetch(
        self, index: int, prepare: Callable[[int, Tensor, bool], object] | None = None
    ) -> Tensor:
        """A whole parameter: the same object for as long as anyone holds it, and to autograd the
        same for the whole pass. `prepare` sees each new object, and whether it is the first.
        """
        if (known := self._handed.get(index)) is not None:
            return known
        number = self._bucket_of[index]
        held, first = self.hold(number), number not in self.nodes
        for leaf, tensor in zip(held.values, self._attached(number), strict=True):
            if leaf not in self._handed:
                self._handed[leaf] = tensor
                held.handed.append(tensor)
                if prepare is not None:
                    prepare(leaf, tensor, first)
        return self._handed[index]

    def _attached(self, number: int) -> Sequence[Tensor]:
        hooks = saved_tensors_hooks(self._pack, self._view)
        # Even under the model's own no_grad, since the next reader may want a gradient.
        with torch.set_grad_enabled(self.differentiable), hooks:
            if number in self.nodes:  # A node's saved outputs come back as those outputs.
                return cast(Sequence[Tensor], self.nodes[number].saved_tensors)
            apply: Callable[..., Sequence[Tensor]] = _Gather.apply
            return apply(self.anchor, self, number)

    def hold(self, number: int) -> "_Held":
        if number not in self._held:
            while len(self._held) >= _HELD * len(self._parts.buffers):
                self._release_oldest()
            values = dict(zip(self._buckets[number].slots, self._gather(number), strict=True))
            self._held[number] = _Held(values, self._marks(values), [])
        self._held[number] = self._held.pop(number)
        return self._held[number]

    def finish(self) -> None:
        while not self._request(done=True)[1]:
            pass

    def _release_oldest(self) -> None:
        values, marks, _ = self._held.pop(next(iter(self._held)))
        for index, now, before in zip(values, self._marks(values), marks, strict=True):
            if now != before:
                raise written([self._shards.parent.names[index]])

    def _marks(self, values: dict[int, Tensor]) -> list[Any]:
        return (thorough_marks if self.careful else quick_marks)(list(values.values()))

    def _gather(self, number: int) -> list[Tensor]:
        wire, bucket, leaves = self._request(gather=number)[0], self._buckets[number], []
        assert wire is not None
        for index in bucket.slots:
            like = self._like[index]
            leaf = torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=self.device
            )
            leaves.append(self._shards.unpack(wire, bucket, index, leaf))
            self._lent[leaf.untyped_storage()] = index
        return leaves

    def give_back(self, number: int, gradients: Sequence[Tensor | None]) -> None:
        if self.receive is None:
            raise LossError("The loss function called backward(). Use torch.autograd.grad().")
        self.nodes.pop(number, None)
        if self._to_send not in (_NOTHING, number):
            self._request()
        for index, gradient in zip(self._buckets[number].slots, gradients, strict=True):
            if gradient is not None:
                self.receive(index, gradient.to_dense())
        if self.scatter is not None:
            self._to_send = number  # with the next request

    def _request(self, gather: int = _NOTHING, done: bool = False) -> tuple[Tensor | None, bool]:
        """One round. Returns the wire that was asked for, and whether all ranks are done."""
        send, self._to_send = self._to_send, _NOTHING
        requests = self._peers.ask(self._position, gather, send, done)
        gathers, sends, dones = zip(*requests, strict=True)
        wires = {
            number: self._shards.send(self._parts, self._buckets[number])
            for number in sorted(set(gathers) - {_NOTHING})
        }
        for number in sorted(set(sends) - {_NOTHING}):
            assert self.scatter is not None
            self.scatter.send(number)
        return {number: wire.wait() for number, wire in wires.items()}.get(gather), all(dones)

    def _pack(self, tensor: Tensor) -> Any:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided
        index = self._lent.get(tensor.untyped_storage()) if plain else None
        if index is None or tensor.dtype != self._like[index].dtype or tensor.is_conj():
            return tensor.detach(), torch_private.version(tensor)
        return _View(index, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _view(self, saved: Any) -> Tensor:
        if not isinstance(saved, _View):
            return cast(Tensor, saved[0])
        return self.hold(self._bucket_of[saved.leaf]).values[saved.leaf].as_strided(*saved[1:])

    def _unpack(self, saved: Any) -> Tensor:
        self.read_back |= self.receive is None
        tensor = self._view(saved)
        # Autograd checks this only without these hooks.
        if not isinstance(saved, _View) and torch_private.version(tensor) != saved[1]:
            raise LossError(
                f"The model changed {pytree.summary(tensor)} in place, but the backward pass "
                "needs it as it was. Use the operation's out-of-place form."
            )
        return tensor


class _Held(NamedTuple):
    values: dict[int, Tensor]
    marks: list[Any]
    handed: list[Tensor]


class _View(NamedTuple):
    leaf: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, gatherer: ParamGatherer, number: int
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gatherer, ctx.number = gatherer, number
        leaves = tuple(value.detach() for value in gatherer.hold(number).values.values())
        if gatherer.differentiable:
            ctx.save_for_backward(*leaves)
            gatherer.nodes[number] = ctx
        return leaves

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.gatherer.give_back(ctx.number, gradients)
        return None, None, None
