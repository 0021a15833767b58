"""Lending a model its whole parameters, a bucket at a time, at the moment that it reads them.

Ranks need not read the same ones, or equally often: one may have more microbatches, take another
branch, or have no data. So each says on the host what it needs, all serve every request, and a rank
that has finished serves until all have.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from stepfn.comm.group import Moment, RankGroup
from stepfn.compat import torch_private
from stepfn.distributed.buckets import Bucket
from stepfn.distributed.reducer import ScatterReducer
from stepfn.distributed.sharded_params import ShardedParams
from stepfn.errors import LossError
from stepfn.execution.checks import quick_marks, thorough_marks, written
from stepfn.tensors import pytree
from stepfn.tensors.flat import FlatTree

_NOTHING = -1
_HELD = 2  # buckets of each dtype that stay at hand

Receive = Callable[[int, Tensor], None]


class ParamGatherer:
    """One call of the gradient function. With a `scatter`, each gradient leaves as it is made."""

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
        self.taped = False

    @contextmanager
    def one_pass(self, taped: bool) -> Iterator[None]:
        """In place of a parameter, autograd keeps a note of where to get it again."""
        self.taped = taped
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
        # Taped even under the model's own no_grad, since the next reader may want a gradient.
        with torch.set_grad_enabled(self.taped), saved_tensors_hooks(self._pack, self._view):
            if number in self.nodes:  # A node's saved outputs come back as those outputs.
                saved: Sequence[Tensor] = self.nodes[number].saved_tensors
                return saved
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
        gathers, sends, dones = zip(
            *self._peers.ask(self._position, gather, send, done), strict=True
        )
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
            tensor: Tensor = saved[0]
            return tensor
        return self.hold(self._bucket_of[saved.leaf]).values[saved.leaf].as_strided(*saved[1:])

    def _unpack(self, saved: Any) -> Tensor:
        self.read_back |= self.receive is None
        if isinstance(saved, _View):
            return self._view(saved)
        tensor: Tensor = saved[0]
        if (
            torch_private.version(tensor) != saved[1]
        ):  # which autograd checks only without these hooks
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
        if gatherer.taped:
            ctx.save_for_backward(*leaves)
            gatherer.nodes[number] = ctx
        return leaves

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.gatherer.give_back(ctx.number, gradients)
        return None, None, None
