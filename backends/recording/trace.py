"""One trace of a step by Dynamo, whose guards say which calls do the same tensor work."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from stepfn import Step, TrainState
from stepfn._backend_api import (
    RESERVED_METRICS,
    Batch,
    CannotCompile,
    Clocks,
    Outline,
    Recording,
    Skeleton,
    Tree,
    batch_tensors,
    devices,
    is_users,
    layers,
    map_batch,
    ops,
    prng,
    restock,
    storage,
    torch_private,
)

from ..tracing import guards
from ..tracing.capture import Arguments, Capture
from .flat_step import Program, StepRun
from .signature import PackedState, StateForm

Check = Callable[[fx.GraphModule, Sequence[Any]], None]  # which raises `CannotCompile`


class Way(NamedTuple):
    """How a device wants its steps traced."""

    executor: type[Recording]
    check: Check


def _whole(
    step: Step,
    skeleton: Skeleton,
    trees: dict[str, Tree],
    batch: Batch,
    counts: tuple[int, ...],
    fixed: tuple[type[Recording], bool, bool, tuple[int, ...]],
) -> Any:
    executor, has_users_layer, donate, boxed = fixed
    if boxed:
        trees = restock(trees, [x[0] if i in boxed else x for i, x in enumerate(storage(trees))])
    own = executor(skeleton, Clocks(trees["extras"], counts), has_users_layer)
    rng = prng.Advanced(0, tuple(trees["counters"].steps.shape))
    state = TrainState(skeleton=skeleton, rng=rng, **trees)._within(donate=donate)
    ops.AMBIENT.recording = own
    try:
        new, metrics = step(state, map_batch(batch, Tensor.detach))  # so that all are inputs
        ticks = own.clocks.ticks(new._extras)
    except CannotCompile as error:
        return error.args[0]
    finally:
        ops.AMBIENT.recording = None
    if executor is Outline:
        return None, None, (own.seeded_blocks, own.clocks.phase, ticks)
    # A kernel that checks an index raises. It must do so before the state is written over.
    users = [x for name, x in metrics.items() if name not in RESERVED_METRICS and own.in_place]
    conditions = own.conditions + [(x == x) | (x != x) for x in users]
    sound = torch.stack([x.all() for x in conditions]).all() if conditions else None
    after: Any = new.rng  # In a trace it only counts.
    rest = new._recall(metrics), after.count, own.in_place, sound
    kept = [n for n, x in new._extras.items() if torch.is_tensor(x) and x is trees["extras"].get(n)]
    return (new._device_trees(), kept), rest, (own.seeded_blocks, own.clocks.phase, ticks)


class Trace:
    def __init__(
        self, way: Way, step: Step, state: TrainState, packed: PackedState, batch: Batch
    ) -> None:
        """No two of the state's tensors may be the same object."""
        self.form = packed.form
        self.programs: dict[Hashable, Program] = {}  # by the memory that each is tied to
        # Dynamo would take an fp64 scalar for a Python float, and guard on its value. So it gets
        # these with the shape (1,).
        forms = [(x.dtype, x.ndim) for x in storage(state._device_trees())]
        self._boxed = tuple(i for i, form in enumerate(forms) if form == (torch.float64, 0))
        fixed = way.executor, any(map(is_users, layers(step))), state._scope.donate, self._boxed
        self._constants = {"step": step, "counts": packed.counts, "fixed": fixed}
        self._settings = self._global_settings()
        scope = self._scope(state, batch)
        self._capture = Capture(_whole, scope, way.check)
        if isinstance(result := self._capture.dry_run(scope), str):
            raise CannotCompile(result)
        blocks, self._phase, self.ticks = result[2]
        # Each block that may draw random numbers: how many steps into the call, and its stream.
        self.blocks: list[tuple[int, prng.Stream]] = blocks
        # What the graph reads beside the state: the batch, and such as a teacher's weights.
        self.outside = self._capture.fetcher(lambda argument: argument != "trees")
        self.from_batch = self._capture.fetcher(lambda argument: argument == "batch")
        self.closed_over = self._capture.fetcher(lambda x: x not in ("trees", "batch"))
        # Such an input is a new tensor in each call, made from an array.
        self.has_numpy = not {*map(id, self.from_batch(scope))} <= {*map(id, batch_tensors(batch))}
        self._all_guards = self._capture.guards(guards.may_differ_by_model)
        self._quick_guards = self._capture.guards(guards.may_differ_by_call)

    @property
    def graph(self) -> fx.GraphModule:
        return self._capture.graph

    def scope(self, form: StateForm) -> Arguments:
        """What the guards look at, but for the batch."""
        return {**self._constants, "skeleton": form.skeleton, "trees": self.form.trees}

    def _scope(self, state: TrainState, batch: Batch) -> Arguments:
        tensors = enumerate(storage(trees := state._device_trees()))
        trees = restock(trees, [x[None] if i in self._boxed else x for i, x in tensors])
        return {**self._constants, "skeleton": state._skeleton, "trees": trees, "batch": batch}

    def in_phase(self, counts: Sequence[int]) -> bool:
        """Whether each `every` decides as it did."""
        return all(((counts[i] + ahead) % n == 0) is due for i, ahead, n, due in self._phase)

    def holds(self, scope: Arguments, counts: Sequence[int]) -> bool:
        """For a model in which `change` has once found none."""
        if (counts and not self.in_phase(counts)) or not self._quick_guards.hold(scope):
            return False
        return self._global_settings() == self._settings

    def change(self, scope: Arguments) -> str | None:
        """What Python has that is not as it was traced, if anything."""
        if (now := self._global_settings()) != self._settings:
            if now[0] != self._settings[0]:
                return "a hook for all modules was added or removed"
            return "a setting in torch.backends was changed"
        return self._all_guards.failure(scope)

    def _global_settings(self) -> tuple[object, object]:
        return torch_private.global_hook_counts(), devices.kernel_settings(self.form.device)

    def run(self, batch: Batch, state: TrainState, outside: Sequence[Tensor]) -> StepRun:
        """Run the graph, uncompiled, on tensors that may be stand-ins."""
        (trees, kept), rest, _ = self._capture.run(self._scope(state, batch), "trees", outside)
        trees["extras"].update({name: state._extras[name] for name in kept})  # and no new views
        return StepRun(state._evolve(**trees), *rest)

    def forget_graph(self) -> None:
        """Let go of the tensors that it was traced with."""
        vars(self._capture).clear()  # Dynamo's finalizers would keep it alive, through the guards.
        del self._capture
