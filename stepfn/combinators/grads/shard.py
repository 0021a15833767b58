"""`shard`: gradients over ranks, with each rank keeping a part of the state."""

import contextlib
import functools
from typing import Any

import attrs
import torch
import torch.distributed as dist

from stepfn.combinators.grads.all_reduce import AllReduce, check_reduction, position
from stepfn.comm.group import RankGroup, ranks_of
from stepfn.compat import torch_private
from stepfn.core import timing
from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, GradFn
from stepfn.core.state import TrainState
from stepfn.distributed import meta_init, reduce_stats, sharded_backprop
from stepfn.distributed.blocks import block_names
from stepfn.distributed.buckets import buckets_of
from stepfn.distributed.materialize import Initialize
from stepfn.distributed.param_gatherer import ParamGatherer
from stepfn.distributed.reducer import ScatterReducer
from stepfn.distributed.sharded_params import ShardedParams
from stepfn.errors import ArgumentError, CompositionError, RankError, StateError, check_function
from stepfn.tensors import pytree
from stepfn.tensors.flat import FlatTree

_BLOCK_BYTES = 2**20  # Smaller blocks are gathered with their neighbours.


def shard(
    grads: GradFn,
    what: str,
    mesh: Any = None,
    *,
    wire: str = "fp32",
    bucket_mb: float = 25,
    initialize: Initialize | None = None,
) -> GradFn:
    """`all_reduce`, with each rank keeping only its part of the `"optimizer"` state, or of that and
    the `"params"`. These are then DTensors.

    `mesh` is the data axis, or data by model; by default it is all ranks. `init` also takes a
    module on the meta device, whose submodules get `reset_parameters()` and then `initialize`.
    """
    check_reduction("shard", grads, wire, bucket_mb)
    if what not in ("optimizer", "params"):
        raise ArgumentError(f"what must be 'optimizer' or 'params', not {what!r}.")
    if mesh is not None and not (hasattr(mesh, "get_group") and mesh.ndim <= 2):
        raise ArgumentError(f"mesh must be a DeviceMesh of one or two axes, not {mesh!r}.")
    if initialize is not None:
        check_function("shard", "initialize", initialize)
    group = None if mesh is None else mesh.get_group(0)
    return Shard(grads, group, wire, bucket_mb, what, mesh, initialize)


@attrs.frozen(repr=False, eq=False)
class Shard(AllReduce):
    what: str
    mesh: Any
    initialize: Initialize | None
    _wires: dict[Any, torch.Tensor] = attrs.field(init=False, factory=dict)

    _name = "shard"

    def _run(self, state: TrainState, batch: Batch) -> Grads:
        if (ranks := ranks_of(self.group)) is None:
            return self.inner(state, batch)
        shards = self._shards(state)
        if self.what == "optimizer" and not (state.training and state.scope.unread):
            return AllReduce._run(self, state, batch)  # Someone reads the whole gradient.
        if self.what == "params":
            state = state.evolve(
                skeleton=state.skeleton.unsharded, params=shards.layout.params(state.flat_params)
            )
            if (
                self._only_adds("drop_nonfinite", "split_on_oom")
                and shards.parent.shard_spec is None
            ):
                return _with_own_flags(self._block_by_block(shards, state, batch, ranks), shards)
            ranks.meet(position(state), None)
            state = state.evolve(params=shards.whole(state.flat_params))
        if not state.training:
            return AllReduce._run(self, state, batch)
        pool = self._wires if self.what == "optimizer" and state.device.type == "cpu" else None
        scatter = ScatterReducer(shards, self._cut(shards.layout), self._dtype, state.device, pool)
        return _with_own_flags(self._in_buckets(scatter, state, batch, ranks), shards)

    def _block_by_block(
        self, shards: ShardedParams, state: TrainState, batch: Batch, ranks: RankGroup
    ) -> Grads:
        least = min(_BLOCK_BYTES, self.bucket_mb * 2**20) / ranks.size
        blocks = self._cut(
            shards.layout, lambda: buckets_of(shards.layout, least, block_names(state.skeleton))
        )
        scatter = ScatterReducer(shards, blocks, self._dtype, state.device)
        sink = scatter if self._only_adds() else None
        gatherer = ParamGatherer(shards, state.flat_params, blocks, sink, ranks, position(state))
        with ranks.reporting_failure():
            given = state.within(
                run_pass=functools.partial(sharded_backprop.run, gatherer), sink=sink
            )
            try:
                grads = self._own(given, batch, ranks)
            except Exception:
                with contextlib.suppress(RankError):
                    scatter.received()  # A transfer that is dropped half way would break the group.
                raise
        with timing.section("reduce"):
            try:
                gatherer.finish()
            finally:
                scatter.received()
            raw: FlatTree | None = None
            if grads.raw is not None:
                scatter.add_all(grads, spare=False)
                raw = scatter.finish()
            elif state.training:
                raw = scatter.received()
            forms = ranks.meet(position(state), reduce_stats.form_of(grads))
            return reduce_stats.reduce(grads, raw, forms, state, ranks)

    def _shards(self, state: TrainState) -> ShardedParams:
        shards: ShardedParams | None = state.skeleton.shards
        if shards is None or shards.what != self.what:
            raise StateError(
                f"The state is not from a step with shard(..., {self.what!r}). Make one with this "
                "step's init(); to keep the values, save() it and load() it like that one."
            )
        if torch_private.tracing():
            raise CompositionError(
                "shard() cannot run under vmap(), torch.func or your own torch.compile.\nUse "
                "all_reduce()."
            )
        return shards

    def _first_state(self, model: Any, seed: int, carry: pytree.Tree) -> TrainState:
        device = torch.device("cpu") if self.mesh is None else torch.device(self.mesh.device_type)
        if self.mesh is None and dist.is_initialized() and "nccl" in dist.get_backend_config():
            device = torch.device("cuda")
        state = self._aligned(meta_init.hollow(model, seed, carry, device))
        mesh = None if ranks_of(self.group) is None else meta_init.mesh_for(state, self.mesh)
        return meta_init.filled(state, mesh, self.what, self.initialize)

    def _setup(self, state: TrainState) -> TrainState:
        return self.inner._setup(state)

    def _arguments(self) -> list[str]:
        mesh = (
            [] if self.mesh is None else [f"mesh=<{' by '.join(map(str, self.mesh.shape))} ranks>"]
        )
        return [repr(self.what), *mesh, *self._keywords(wire="fp32", bucket_mb=25, initialize=None)]


def _with_own_flags(grads: Grads, shards: ShardedParams) -> Grads:
    return grads if grads.flat_used is None else grads.evolve(used=shards.flags(grads.flat_used))
