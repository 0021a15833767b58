"""Lending a model its sharded parameters, one block at a time.

While a block computes, the one that followed it in the last pass is on its way. Under autocast, the
weight of a linear layer or a convolution travels in half precision, which is all that the layer
would use of it. Once anything else has read such a weight, its bucket travels as it is stored.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from stepfn.comm import collectives
from stepfn.comm.group import Moment, RankGroup
from stepfn.compat import torch_private
from stepfn.distributed.buckets import Bucket
from stepfn.distributed.sharded_params import ScatterReducer, ShardedParams
from stepfn.errors import LossError, RankError
from stepfn.execution.checks import quick_marks, thorough_marks, written
from stepfn.model.skeleton import Skeleton
from stepfn.tensors import pytree
from stepfn.tensors.flat import ROW, FlatTree

_NOTHING = -1
_HELD = 2  # buckets of each dtype that stay at hand
# A *unit* is a bucket in one of these precisions: its number, plus so many times their count.
_PRECISIONS = None, torch.bfloat16, torch.float16

Receive = Callable[[int, Tensor], None]


class ParamGatherer:
    """Gives a model its whole parameters, a bucket at a time, at the moment that it reads them.

    Ranks need not read the same ones, or equally often: one may have more microbatches, take
    another branch, or have no data. So each says on the host what it needs, all serve every
    request, and a rank that has finished serves until all have.

    It serves one call of the gradient function. With a `scatter`, each gradient leaves as it is
    made.
    """

    def __init__(
        self,
        shards: ShardedParams,
        skeleton: Skeleton,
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
        self._handed = WeakValueDictionary[tuple[int, torch.dtype], Tensor]()
        self._lent = WeakKeyDictionary[UntypedStorage, tuple[int, int]]()  # a unit and a parameter
        self._castable, self._exact = set(skeleton.cast_weights().values()), skeleton.read_exactly
        self._precision: torch.dtype | None = None
        self._coming: dict[int, collectives.Transfer] = {}
        self._trail = _NOTHING, _NOTHING  # the last units that this pass has gathered
        self._to_send = _NOTHING
        self.differentiable = False

    @contextmanager
    def one_pass(self, differentiable: bool, precision: torch.dtype | None) -> Iterator[None]:
        """In place of a parameter, autograd keeps a note of where to get it again."""
        self.differentiable, self._precision = differentiable, precision
        try:
            with saved_tensors_hooks(self._pack, self._unpack):
                yield
            self._guess_after(_NOTHING)
            while self._held:
                self._release_oldest()
        finally:
            self._held, self.nodes, self.receive = {}, {}, None
            self._trail = _NOTHING, _NOTHING
            self._handed.clear()
            with suppress(RankError):  # A transfer that is dropped half way would break the group.
                self._drop_guesses()

    def fetch(
        self, index: int, prepare: Callable[[int, Tensor, bool], object] | None = None
    ) -> Tensor:
        """A whole parameter: the same object for as long as anyone holds it, and to autograd the
        same for the whole pass. `prepare` sees each new object, and whether it is the first.
        """
        if self._precision is not None and index in self._castable:
            self._exact.add(index)
        unit = self._unit_for(index)
        if (known := self._handed.get(key := (index, self._dtype(unit, index)))) is not None:
            return known
        held, first = self.hold(unit), unit not in self.nodes
        for leaf, tensor in zip(held.values, self._attached(unit), strict=True):
            if (leaf, tensor.dtype) not in self._handed:
                self._handed[leaf, tensor.dtype] = tensor
                held.handed.append(tensor)
                if prepare is not None:
                    prepare(leaf, tensor, first)
        return self._handed[key]

    def fetch_cast(self, index: int) -> Tensor | None:
        """One of `cast_weights` in the pass's precision, unless it travels as it is stored.

        It serves one use, so that the gradients of several are not added in half precision.
        """
        if (unit := self._unit_for(index)) < len(self._buckets):
            return None
        apply: Callable[..., Tensor] = _Use.apply
        return apply(self.anchor, self, unit, index)

    def _unit_for(self, index: int) -> int:
        number = self._bucket_of[index]
        slots = self._buckets[number].slots
        if (
            self._precision is None
            or self._castable.isdisjoint(slots)
            or not self._exact.isdisjoint(slots)
        ):
            return number
        return number + len(self._buckets) * _PRECISIONS.index(self._precision)

    def _bucket(self, unit: int) -> Bucket:
        return self._buckets[unit % len(self._buckets)]

    def _dtype(self, unit: int, index: int) -> torch.dtype:
        narrow = _PRECISIONS[unit // len(self._buckets)] if index in self._castable else None
        return narrow or self._like[index].dtype

    def _attached(self, unit: int) -> Sequence[Tensor]:
        hooks = saved_tensors_hooks(self._pack, self._view)
        # Even under the model's own no_grad, since the next reader may want a gradient.
        with torch.set_grad_enabled(self.differentiable), hooks:
            if unit in self.nodes:  # A node's saved outputs come back as those outputs.
                return cast(Sequence[Tensor], self.nodes[unit].saved_tensors)
            apply: Callable[..., Sequence[Tensor]] = _Gather.apply
            return apply(self.anchor, self, unit)

    def hold(self, unit: int) -> "_Held":
        if unit not in self._held:
            while len(self._held) >= _HELD * len(self._parts.buffers):
                self._release_oldest()
            values = self._unpacked(unit, self._gather(unit))
            self._held[unit] = _Held(values, self._marks(values), [])
        self._held[unit] = self._held.pop(unit)
        return self._held[unit]

    def finish(self) -> None:
        while not self._request(done=True):
            pass

    def _release_oldest(self) -> None:
        values, marks, _ = self._held.pop(next(iter(self._held)))
        for index, now, before in zip(values, self._marks(values), marks, strict=True):
            if now != before:
                raise written([self._shards.parent.names[index]])

    def _marks(self, values: dict[int, Tensor]) -> list[Any]:
        return (thorough_marks if self.careful else quick_marks)(list(values.values()))

    def _gather(self, unit: int) -> Tensor:
        """Its wire, once the unit that is likely to follow has been sent for."""
        self._drop_guesses(but=unit)
        self._request(_NOTHING if unit in self._coming else unit, self._guess_after(unit))
        wire: Tensor = self._coming.pop(unit).wait()
        return wire

    def _guess_after(self, unit: int) -> int:
        """By the last two units, which tell the backward pass from the forward pass."""
        habits = self._shards.habits
        habits[self.differentiable, self._trail] = unit
        self._trail = self._trail[1], unit
        guess = habits.get((self.differentiable, self._trail), _NOTHING)
        return _NOTHING if guess == unit else guess

    def _drop_guesses(self, but: int = _NOTHING) -> None:
        for unit in self._coming.keys() - {but}:
            self._coming.pop(unit).wait()

    def _send(self, unit: int) -> collectives.Transfer:
        """In half precision the wire has several dtypes, and so is made of bytes."""
        bucket = self._bucket(unit)
        if unit < len(self._buckets):
            return self._shards.send(self._parts, bucket)
        rows = self._parts.buffers[bucket.buffer][bucket.rows].detach()
        own = zip(bucket.slots, rows.split([x.rows for _, x in bucket.slots.values()]), strict=True)
        pieces = [x.to(self._dtype(unit, index)).flatten().view(torch.uint8) for index, x in own]
        return collectives.gather(torch.cat(pieces), self._shards.group)

    def _unpacked(self, unit: int, wire: Tensor) -> dict[int, Tensor]:
        bucket, wire, leaves = self._bucket(unit), wire.view(torch.uint8), {}
        for index, (_, slot) in bucket.slots.items():
            like, dtype = self._like[index], self._dtype(unit, index)
            size = slot.rows * ROW * dtype.itemsize
            own, wire = wire[:, :size].view(dtype), wire[:, size:]
            leaf = torch.empty_strided(like.shape, like.stride(), dtype=dtype, device=self.device)
            alone = bucket._replace(slots={index: (0, slot)})
            leaves[index] = self._shards.unpack(own, alone, index, leaf)
            self._lent[leaf.untyped_storage()] = unit, index
        return leaves

    def give_back(self, unit: int, gradients: dict[int, Tensor | None]) -> None:
        if self.receive is None:
            raise LossError("The loss function called backward(). Use torch.autograd.grad().")
        number = unit % len(self._buckets)
        if self._to_send not in (_NOTHING, number):
            self._request()
        for index, gradient in gradients.items():
            if gradient is not None:
                self.receive(index, gradient.to_dense())
        if self.scatter is not None:
            self._to_send = number  # with the next request

    def _request(self, gather: int = _NOTHING, guess: int = _NOTHING, done: bool = False) -> bool:
        """One round, after which both units are coming. Returns whether all ranks are done."""
        send, self._to_send = self._to_send, _NOTHING
        requests = self._peers.ask(self._position, gather, guess, send, done)
        gathers, guesses, sends, dones = zip(*requests, strict=True)
        units = dict.fromkeys([*sorted(gathers), *sorted(guesses)])
        transfers = {unit: self._send(unit) for unit in units if unit != _NOTHING}
        self._coming.update({x: transfers.pop(x) for x in (gather, guess) if x != _NOTHING})
        for number in sorted(set(sends) - {_NOTHING}):
            assert self.scatter is not None
            self.scatter.send(number)
        for for_others in transfers.values():
            for_others.wait()
        return all(dones)

    def _pack(self, tensor: Tensor) -> Any:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided
        place = self._lent.get(tensor.untyped_storage()) if plain else None
        if place is None or tensor.dtype != self._dtype(*place) or tensor.is_conj():
            return tensor.detach(), torch_private.version(tensor)
        return _View(*place, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _view(self, saved: Any) -> Tensor:
        if not isinstance(saved, _View):
            return cast(Tensor, saved[0])
        return self.hold(saved.unit).values[saved.leaf].as_strided(*saved[2:])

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
    unit: int
    leaf: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, gatherer: ParamGatherer, unit: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        values = gatherer.hold(unit).values
        ctx.gatherer, ctx.unit, ctx.indices = gatherer, unit, [*values]
        leaves = tuple(value.detach() for value in values.values())
        if gatherer.differentiable:
            ctx.save_for_backward(*leaves)
            gatherer.nodes[unit] = ctx
        return leaves

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.gatherer.give_back(ctx.unit, dict(zip(ctx.indices, gradients, strict=True)))
        ctx.gatherer.nodes.pop(ctx.unit, None)
        return None, None, None


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, gatherer: ParamGatherer, unit: int, index: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gatherer, ctx.unit, ctx.index = gatherer, unit, index
        return gatherer.hold(unit).values[index].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        ctx.gatherer.give_back(ctx.unit, {ctx.index: gradient})
        return None, None, None, None
