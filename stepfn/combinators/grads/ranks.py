"""`all_reduce` and `shard`: gradients over ranks."""

import contextlib
import itertools
from typing import Any

import attrs
import torch
import torch.distributed as dist

from stepfn.comm import tensor_parallel
from stepfn.comm.group import RankGroup, ranks_of
from stepfn.comm.protocol import SharedError
from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits, timing
from stepfn.core.layer import AT_INIT, TRAITS_INSIDE, layers, rebuilt, traits_of
from stepfn.core.state import Start
from stepfn.distributed import meta_init, reduce_stats
from stepfn.distributed.buckets import Bucket, Reducer, block_names, buckets_of
from stepfn.distributed.gatherer import ParamGatherer
from stepfn.distributed.meta_init import Initialize
from stepfn.distributed.sharded_backprop import ShardedBackprop
from stepfn.distributed.sharded_params import ScatterReducer, ShardedParams
from stepfn.errors import (
    ArgumentError,
    LossError,
    RankError,
    StateError,
    check_function,
    check_number,
)
from stepfn.execution.accumulation import Overlapped, pass_executor
from stepfn.execution.executor import executor_of
from stepfn.model import frozen
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, Layout, storage

REDUCTION = Rules(
    "all_reduce",
    Level.WORLD,
    harm="run it on each rank alone",
    once="would count each gradient twice.\nKeep one.",
)
_BLOCK_BYTES = 2**20  # Smaller blocks are gathered with their neighbours.
_WIRES = {"fp32": None, "bf16": torch.bfloat16}


def all_reduce(
    grads: GradFn, group: Any = None, *, wire: str = "fp32", bucket_mb: float = 25
) -> GradFn:
    """Sum gradients, losses and weights over the ranks of a process group, once per step.

    It takes the place of `DistributedDataParallel`, and counts each rank by its data. `init` gives
    every rank the first rank's values. A rank without data passes `None` as its batch. In a single
    process this does nothing.

    Under a launcher, it raises if there is no process group. Besides the gradients, a step sends
    the buffers, a bucket of scalars of about 1/128 of the parameters' size, and a few short
    messages on the host. Beside an NCCL group, those messages go through a gloo group.

    Args:
        grads: The gradient function for one rank.
        group: A process group, or a `DeviceMesh`, whose first axis is taken. By default, all ranks.
        wire: With `"bf16"`, gradients are rounded to half the bytes before they are sent.
        bucket_mb: Gradients are sent in buckets of about this many MiB, during the backward pass.

    Raises:
        RankError: From a call, if the ranks disagree or another rank fails.

    Examples:
        >>> sf.all_reduce(sf.accumulate(sf.grad(torch.mul), 4), wire="bf16")
        all_reduce(accumulate(grad(mul), 4), wire='bf16')
    """
    check_wire(wire, bucket_mb)
    group = group.get_group(0) if hasattr(group, "get_group") else group
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"group must be a process group that has this rank, not {group!r}.")
    return AllReduce(grads, group=group, wire=wire, bucket_mb=bucket_mb)


def check_wire(wire: str, bucket_mb: float) -> None:
    if not isinstance(wire, str) or wire not in _WIRES:
        raise ArgumentError(f"wire must be 'fp32' or 'bf16', not {wire!r}.")
    check_number("bucket_mb", bucket_mb, above=0)


@attrs.frozen
class AllReduce(GradFn):
    inner: GradFn
    group: Any = attrs.field(default=None, kw_only=True, repr=lambda g: f"<{g.size()} ranks>")
    wire: str = attrs.field(default="fp32", kw_only=True)
    bucket_mb: float = attrs.field(default=25, kw_only=True)
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)
    _buckets: dict[Any, list[Bucket]] = attrs.field(init=False, factory=dict)

    _rules = REDUCTION

    @property
    def _traits(self) -> Traits:
        return Traits(reduces=True, group=self.group)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        if (ranks := ranks_of(self.group)) is None:
            return self.inner(state, batch)
        return self._reduced(state, batch, ranks)

    def _reduced(self, state: TrainState, batch: Batch, ranks: RankGroup) -> Grads:
        layout = state._skeleton.layout
        large = layout.bytes > min(self.bucket_mb, 1) * 2**20
        if large and state.training and executor_of(state).concrete:
            buckets = self._buckets_of(layout)
            reducer = Reducer(layout, buckets, self.group, self._dtype, state.device)
            return self._in_buckets(reducer, state, batch, ranks)
        with ranks.reporting_failure():
            grads = self._own(state, batch, ranks)
        with timing.section("reduce"):
            forms = ranks.meet(reduce_stats.moment(state), reduce_stats.form_of(grads, ranks))

            def summed(buffer: torch.Tensor) -> torch.Tensor:
                own = ops.weigh(buffer, grads._factor)
                sent = own if self._dtype is None or own.is_complex() else own.to(self._dtype)
                return ranks.sum_over(sent, state.counters.steps).to(own.dtype)

            return reduce_stats.reduce(grads, ops.map(summed, grads._raw), forms, state, ranks)

    def _in_buckets(
        self, reducer: Reducer, state: TrainState, batch: Batch, ranks: RankGroup
    ) -> Grads:
        """Buckets may leave before the ranks meet at the end, so they meet at the start too."""
        ranks.meet(reduce_stats.moment(state), None)
        is_free = not (self.inside.reads_grads or state._skeleton.layout.shard_spec)
        overlaps = is_free and executor_of(state).overlaps(len(reducer.buckets))
        backprop = Overlapped(reducer, int(self.bucket_mb * 2**20))
        given = state._within(backprop=backprop) if overlaps else state
        with ranks.reporting_failure():
            try:
                grads = self._own(given, batch, ranks)
            except SharedError:
                raise
            except Exception:
                reducer.finish()  # The others are waiting for these buckets.
                raise
        with timing.section("reduce"):
            if grads._raw is not None:
                reducer.add_all(grads)
                grads = grads._evolve(raw=None)
            return reduce_stats.finish(grads, reducer.finish(), state, ranks)

    def _own(self, state: TrainState, batch: Batch, ranks: RankGroup) -> Grads:
        """This rank's gradients."""
        name, executor = self._rules.name, pass_executor(state, batch)
        executor.on_host(f"{name}() exchanges messages with the other ranks")
        executor.refuse_gradients(
            state,
            RankError,
            f"{name}() over several ranks cannot be differentiated, or run under torch.func. If "
            "that is not meant, detach the batch and the state.",
        )
        grads = self.inner(state._at(rank=ranks.rank, ranks=ranks), batch)
        grads._refuse_extras(name, "which would then differ between the ranks")
        try:
            return grads._to_merge()
        except LossError as error:  # for all to raise, unless no other rank has data
            ranks.shortcuts.append(reduce_stats.Objection(str(error)))
            return grads._evolve(guess=None)

    def _buckets_of(self, layout: Layout, ranks: int = 1) -> list[Bucket]:
        """`layout` may be that of one of so many ranks' parts."""
        if layout not in self._buckets:
            self._buckets[layout] = buckets_of(layout, self.bucket_mb * 2**20 / ranks)
        return self._buckets[layout]

    @property
    def _dtype(self) -> torch.dtype | None:
        return _WIRES[self.wire]

    def _first_state(self, start: Start) -> TrainState:
        return self._aligned(super()._first_state(start), start)

    def _aligned(self, state: TrainState, start: Start) -> TrainState:
        """The state with the first rank's values."""
        if (ranks := ranks_of(self.group)) is None:
            return state
        if (spec := state._skeleton.layout.shard_spec) is not None:
            tensor_parallel.check_apart(spec, ranks)
        ranks.meet(reduce_stats.moment(state), None)
        constants = state._skeleton.constants(state.buffers)
        shared = frozen.shared(constants, start.share_frozen)
        if shared:  # They are the user's, and so cannot be written.
            _require_equal(ranks.gather({name: frozen.checksum(x) for name, x in shared.items()}))
        own = [x for name, x in state.buffers.items() if name not in shared]
        ranks.broadcast([x for x in storage((state._params, own)) if not x.is_meta])
        return state._evolve(rng=ranks.first_ranks(state.rng))


def _require_equal(checksums: list[dict[str, str]]) -> None:
    for rank, own in enumerate(checksums):
        if names := [name for name in own if own[name] != checksums[0].get(name)]:
            raise RankError(
                f"The frozen parameter {names[0]!r} differs between ranks 0 and {rank}, and is "
                "shared with the model, not copied. Load the same weights on every rank."
            )


def shard(
    grads: GradFn,
    what: str,
    mesh: Any = None,
    *,
    wire: str = "fp32",
    bucket_mb: float = 25,
    initialize: Initialize | None = None,
) -> GradFn:
    """Like `all_reduce`, with each rank keeping only a shard of the state, as DTensors.

    It takes the place of `ZeroRedundancyOptimizer` and `fully_shard`. `init` also takes a module on
    the meta device, and then makes its values one block at a time.

    Each tensor is sharded along the dimension that divides best. Under `"params"`:

    - A block is a submodule that is not a container and holds at most a third of the model. Small
      ones are joined. Each block costs two gathers, a reduce-scatter and a message on the host.
    - Under `precision`, the weights of `nn.Linear` and convolutions are gathered in half precision,
      which halves the bytes. That stops for a block once other code reads such a weight, as a
      penalty does. If that begins late in a run, a compiled block continues uncompiled, with a
      warning.
    - Tied weights are gathered in their own dtype, and so is all of a model that has a parameter
      hook. Autocast's copies of such weights live until the backward pass, unless the blocks are
      checkpointed.

    Args:
        grads: The gradient function for one rank.
        what: `"optimizer"` shards the optimizer's state, and `"params"` the parameters too.
        mesh: A `DeviceMesh` of the data axis, or of data by model. By default, all ranks.
        wire: With `"bf16"`, gradients are rounded to half the bytes before they are sent.
        bucket_mb: Gradients are sent in buckets of about this many MiB.
        initialize: For a module on the meta device, `initialize(submodule)` is called after each
            submodule's `reset_parameters()`.

    Raises:
        CompositionError: From `init`, with an optimizer that may need whole parameters.
        RankError: From a call, if the ranks disagree or another rank fails.

    Examples:
        >>> sf.optimize(sf.shard(sf.grad(torch.mul), "params"), optim.adamw(0.1))
        optimize(shard(grad(mul), 'params'), adamw(0.1))
    """
    check_wire(wire, bucket_mb)
    if what not in ("optimizer", "params"):
        raise ArgumentError(f"what must be 'optimizer' or 'params', not {what!r}.")
    if mesh is not None and not (hasattr(mesh, "get_group") and mesh.ndim <= 2):
        raise ArgumentError(f"mesh must be a DeviceMesh of one or two axes, not {mesh!r}.")
    if initialize is not None:
        check_function("shard", "initialize", initialize)
    group = None if mesh is None else mesh.get_group(0)
    options: Any = {"group": group, "wire": wire, "bucket_mb": bucket_mb}
    return Shard(grads, what, mesh=mesh, initialize=initialize, **options)


def for_update(grads: GradFn) -> GradFn:
    """The same stack for `optimize`, which needs only this rank's part of the gradient."""
    outside = itertools.takewhile(lambda layer: not isinstance(layer, Shard), layers(grads))
    if traits_of(*outside).reads_grads:
        return grads
    scattering: GradFn = rebuilt(
        grads, lambda x: attrs.evolve(x, scatters=True) if isinstance(x, Shard) else x
    )
    return scattering


def _show_mesh(mesh: Any) -> str:
    return f"<{' by '.join(map(str, mesh.shape))} ranks>"


@attrs.frozen
class Shard(AllReduce):
    what: str
    mesh: Any = attrs.field(default=None, kw_only=True, repr=_show_mesh)
    group: Any = attrs.field(default=None, kw_only=True, repr=False)
    wire: str = attrs.field(default="fp32", kw_only=True)
    bucket_mb: float = attrs.field(default=25, kw_only=True)
    initialize: Initialize | None = attrs.field(default=None, kw_only=True, metadata=AT_INIT)
    scatters: bool = attrs.field(default=False, kw_only=True, repr=False)  # for "optimizer" too
    _blocks: dict[Layout, list[Bucket]] = attrs.field(init=False, factory=dict)
    _wires: dict[Any, torch.Tensor] = attrs.field(init=False, factory=dict)

    _rules = REDUCTION._replace(name="shard")

    @property
    def _traits(self) -> Traits:
        return Traits(reduces=True, shards=True, group=self.group)

    def _reduced(self, state: TrainState, batch: Batch, ranks: RankGroup) -> Grads:
        shards = self._shards(state)
        if self.what == "params":
            state = state._evolve(
                skeleton=state._skeleton.unsharded, params=shards.layout.params(state._params)
            )
            if not self.inside.reads_params and shards.parent.shard_spec is None:
                return _with_own_flags(self._block_by_block(shards, state, batch, ranks), shards)
            ranks.meet(reduce_stats.moment(state), None)
            state = state._evolve(params=shards.whole(state._params))
        if not (state.training and (self.scatters or self.what == "params")):
            return super()._reduced(state, batch, ranks)
        pool = self._wires if self.what == "optimizer" and state.device.type == "cpu" else None
        buckets = self._buckets_of(shards.layout, shards.size)
        scatter = ScatterReducer(shards, buckets, self._dtype, state.device, pool)
        return _with_own_flags(self._in_buckets(scatter, state, batch, ranks), shards)

    def _block_by_block(
        self, shards: ShardedParams, state: TrainState, batch: Batch, ranks: RankGroup
    ) -> Grads:
        if (layout := shards.layout) not in self._blocks:
            least = min(_BLOCK_BYTES, self.bucket_mb * 2**20) / ranks.size
            self._blocks[layout] = buckets_of(layout, least, block_names(state._skeleton))
        blocks, moment = self._blocks[layout], reduce_stats.moment(state)
        scatter = ScatterReducer(shards, blocks, self._dtype, state.device)
        sink = None if self.inside.reads_grads else scatter
        gatherer = ParamGatherer(
            shards, state._skeleton, state._params, blocks, sink, ranks, moment
        )
        given = state._within(backprop=ShardedBackprop(gatherer))
        with ranks.reporting_failure():
            try:
                grads = self._own(given, batch, ranks)
            except Exception:
                with contextlib.suppress(RankError):
                    scatter.wait()  # A transfer that is dropped half way would break the group.
                raise
        with timing.section("reduce"):
            try:
                gatherer.finish()
            finally:
                scatter.wait()
            raw: FlatTree | None = None
            if grads._raw is not None:
                scatter.add_all(grads)
                raw = scatter.finish()
            elif state.training:
                raw = scatter.sums
            return reduce_stats.finish(grads, raw, state, ranks)

    def _shards(self, state: TrainState) -> ShardedParams:
        shards = state._skeleton.shards
        if not isinstance(shards, ShardedParams) or shards.what != self.what:
            raise StateError(
                f"The state is not from a step with shard(..., {self.what!r}). Make one with this "
                "step's init(); to keep the values, save() this state and load() it with the new "
                "one as `like`."
            )
        executor_of(state).refuse_transforms(
            "shard() cannot run under vmap(), torch.func or your own torch.compile.\nUse "
            "all_reduce()."
        )
        return shards

    def _first_state(self, start: Start) -> TrainState:
        device = torch.device("cpu") if self.mesh is None else torch.device(self.mesh.device_type)
        if self.mesh is None and dist.is_initialized() and "nccl" in dist.get_backend_config():
            device = torch.device("cuda")
        state = self._aligned(meta_init.hollow(start, device), start)
        mesh = None if ranks_of(self.group) is None else meta_init.mesh_for(state, self.mesh)
        return meta_init.filled(state, mesh, self.what, self.initialize)


def _with_own_flags(grads: Grads, shards: ShardedParams) -> Grads:
    return grads if grads._used is None else grads._evolve(used=shards.own_flags(grads._used))
