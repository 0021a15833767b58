"""`all_reduce`: gradients over ranks."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist

from stepfn.comm import tensor_parallel
from stepfn.comm.group import RankGroup, SharedError, ranks_of
from stepfn.compat import torch_private
from stepfn.core import timing
from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, GradFn, Layer, forbid, forbid_around, require_grad_fn
from stepfn.core.state import TrainState
from stepfn.distributed import reduce_stats
from stepfn.distributed.buckets import Bucket, buckets_of
from stepfn.distributed.reducer import Reducer
from stepfn.errors import ArgumentError, RankError, check_number
from stepfn.tensors import ops
from stepfn.tensors.flat import Layout, storage

_WIRES = {"fp32": None, "bf16": torch.bfloat16}


def all_reduce(
    grads: GradFn, group: Any = None, *, wire: str = "fp32", bucket_mb: float = 25
) -> GradFn:
    """Sum gradients, losses and weights over the ranks of a process group, once per step.

    `group` may also be a `DeviceMesh`, whose first axis is taken. `init` gives every rank the first
    rank's values. A rank without data passes `None` as its batch. In a single process this does
    nothing. Gradients travel in buckets of `bucket_mb`, and with `wire="bf16"` are rounded first.
    """
    check_reduction("all_reduce", grads, wire, bucket_mb)
    group = group.get_group(0) if hasattr(group, "get_group") else group
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"group must be a process group that has this rank, not {group!r}.")
    return AllReduce(grads, group, wire, bucket_mb)


def check_reduction(name: str, grads: GradFn, wire: str, bucket_mb: float) -> None:
    require_grad_fn(grads, name, f"Move it inside: optimize({name}(grads), optimizer).")
    for other in ("all_reduce", "shard"):
        twice = f"{name}() stands twice" if name == other else f"{name}() and {other}() both reduce"
        forbid(grads, other, f"{twice}, and would count twice.\nKeep one.")
    forbid_around(name, grads, "run it on each rank alone", inside="with_totals")
    if not isinstance(wire, str) or wire not in _WIRES:
        raise ArgumentError(f"wire must be 'fp32' or 'bf16', not {wire!r}.")
    check_number("bucket_mb", bucket_mb, above=0)


@attrs.frozen(repr=False, eq=False)
class AllReduce(GradFn):
    inner: GradFn
    group: dist.ProcessGroup | None
    wire: str
    bucket_mb: float
    _buckets: dict[Any, list[Bucket]] = attrs.field(init=False, factory=dict)

    _name = "all_reduce"

    def _run(self, state: TrainState, batch: Batch) -> Grads:
        if (ranks := ranks_of(self.group)) is None:
            return self.inner(state, batch)
        layout = state.skeleton.layout
        large = layout.bytes > min(self.bucket_mb, 1) * 2**20
        if large and state.training and not torch_private.tracing():
            reducer = Reducer(layout, self._cut(layout), self.group, self._dtype, state.device)
            return self._in_buckets(reducer, state, batch, ranks)

        if torch.compiler.is_compiling():  # where Python cannot talk to the other ranks
            grads = self.inner(state.within(rank=ranks.rank), batch)
            forms = [reduce_stats.form_of(grads)] * ranks.size
        else:
            with ranks.reporting_failure():
                grads = self._own(state, batch, ranks)
        with timing.section("reduce"):
            if not torch.compiler.is_compiling():
                forms = ranks.meet(position(state), reduce_stats.form_of(grads))

            def summed(buffer: torch.Tensor) -> torch.Tensor:
                own = ops.weigh(buffer, grads.factor)
                sent = own if self._dtype is None or own.is_complex() else own.to(self._dtype)
                return ranks.sum_over(sent, state.counters.steps).to(own.dtype)

            return reduce_stats.reduce(grads, ops.map(summed, grads.raw), forms, state, ranks)

    def _in_buckets(
        self, reducer: Reducer, state: TrainState, batch: Batch, ranks: RankGroup
    ) -> Grads:
        """Buckets may leave before the ranks meet at the end, so they meet at the start too."""
        ranks.meet(position(state), None)
        early = self._only_adds() and not (
            state.scope.backend._compiles or state.skeleton.layout.shard_spec
        )
        with ranks.reporting_failure():
            try:
                grads = self._own(state.within(sink=reducer if early else None), batch, ranks)
            except SharedError:
                raise
            except Exception:
                reducer.finish()  # The others are waiting for these buckets.
                raise
        with timing.section("reduce"):
            if grads.raw is not None:
                reducer.add_all(grads, spare=state.scope.unread)
                grads = grads.evolve(raw=None)
            raw = reducer.finish()
            forms = ranks.meet(position(state), reduce_stats.form_of(grads))
            return reduce_stats.reduce(grads, raw, forms, state, ranks)

    def _own(self, state: TrainState, batch: Batch, ranks: RankGroup) -> Grads:
        """This rank's gradients."""
        state.scope.backend._on_host(f"{self._name}() compares notes with the other ranks")
        foreign = torch_private.transforming() and not state.scope.mapped
        if foreign or state.scope.attached or ops.needs_grad(state.flat_params, state.carry, batch):
            raise RankError(
                f"{self._name}() over several ranks cannot be differentiated, or run under "
                "torch.func. If that is not meant, detach the batch and the state."
            )
        return self.inner(state.within(rank=ranks.rank), batch).to_merge()

    def _only_adds(self, *also: str) -> bool:
        """Whether no layer inside has to see a gradient before it leaves."""
        plain = {"grad", "precision", "accumulate", *also}
        return all(layer._name in plain for layer in self.inner._layers())

    def _cut(self, layout: Layout, cut: Callable[[], list[Bucket]] | None = None) -> list[Bucket]:
        if (layout, cut is None) not in self._buckets:
            ranks = (
                layout.shard_spec.mesh.size(0) if self._name == "shard" and layout.shard_spec else 1
            )
            found = cut() if cut else buckets_of(layout, self.bucket_mb * 2**20 / ranks)
            self._buckets[layout, cut is None] = found
        return self._buckets[layout, cut is None]

    @property
    def _dtype(self) -> torch.dtype | None:
        return _WIRES[self.wire]

    def _setup(self, state: TrainState) -> TrainState:
        return self.inner._setup(self._aligned(state))

    def _aligned(self, state: TrainState) -> TrainState:
        if (ranks := ranks_of(self.group)) is None:
            return state
        if (cut := state.skeleton.layout.shard_spec) is not None:
            tensor_parallel.check_apart(cut, ranks)
        ranks.meet(position(state), None)
        ranks.broadcast([x for x in storage((state.flat_params, state.buffers)) if not x.is_meta])
        return state.evolve(rng=ranks.first_ranks(state.rng))

    def _arguments(self) -> list[str]:
        group = [] if self.group is None else [f"group=<{self.group.size()} ranks>"]
        return group + self._keywords(wire="fp32", bucket_mb=25)


def ranks_in(stack: Layer[Any]) -> RankGroup | None:
    """The ranks that a stack reduces over, or `None` if it runs alone."""
    groups = [layer.group for layer in stack._layers() if isinstance(layer, AllReduce)]
    return ranks_of(groups[0]) if groups else None


def position(state: TrainState) -> tuple[int, int]:
    """Which step and which model this is, from what the host knows without waiting."""
    steps = state.counters.steps if ops.readable(state.counters.steps) else state.rng[1]
    return int(steps), state.skeleton.digest + state.training
