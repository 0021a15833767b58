"""On the CPU, a whole step as one compiled graph.

It is recorded in the first call, with no rehearsal, so that a run that resumes takes the same
kernels for the same steps and gets the same bits.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from stepfn import Step, TrainState
from stepfn._backend_api import (
    LARGE_BYTES,
    LATER,
    PASS,
    RESERVED_METRICS,
    Batch,
    CannotCompile,
    Recording,
    Schedule,
    Skeleton,
    Tree,
    map_batch,
    ops,
    prng,
    restock,
    storage,
    torch_private,
)

from ..recording.flat_step import FlatStep, Plan, StepRun
from ..recording.signature import PackedState, StateForm
from . import capture, dynamo, guards
from .lowering import Compiler
from .stage import check_plain

_SEEDS = torch.iinfo(torch.int64)  # the range from which inductor draws its own


# Tracing and compiling take time for each parameter in each pass.
_MOST_PASSES, _MOST_TENSORS = 8, 128


def _whole(
    step: Step,
    skeleton: Skeleton,
    trees: dict[str, Tree],
    batch: Batch,
    donate: bool,
    passes: int,
    boxed: tuple[int, ...],
) -> Any:
    if boxed:
        trees = restock(trees, [x[0] if i in boxed else x for i, x in enumerate(storage(trees))])
    own = Recording(passes)
    state = TrainState(skeleton=skeleton, rng=prng.Advanced(0), **trees)._within(donate=donate)
    ops.AMBIENT.recording = own
    try:
        new, metrics = step(state, map_batch(batch, Tensor.detach))  # so that all are inputs
    except CannotCompile as error:
        return error.args[0]
    finally:
        ops.AMBIENT.recording = None
    # A kernel that checks an index raises. It must do so before the state is written over.
    users = [x for name, x in metrics.items() if name not in RESERVED_METRICS and own.in_place]
    conditions = own.conditions + [(x == x) | (x != x) for x in users]
    sound = torch.stack([x.all() for x in conditions]).all() if conditions else None
    values = new._recall(metrics)
    rng: Any = new.rng  # In a trace it only counts.
    return new._device_trees(), own.passes, (values, rng.count, own.in_place, sound)


class PassSeed(NamedTuple):
    """The seed of a pass through the model is that of this stream, so many draws into the call."""

    draws: int
    stream: prng.Stream


class WholeStep:
    def __init__(self, step: Step, state: TrainState, batch: Batch) -> None:
        """No two of the state's tensors may be the same object."""
        skeleton = state._skeleton
        if not skeleton.is_traceable():
            raise CannotCompile(
                "its model changes attributes, or has hooked, aliased or sharded weights"
            )
        if skeleton.layout.bytes > LARGE_BYTES:  # and its trial would need a second state
            raise CannotCompile("its model is so large that one graph would gain little")
        passes = max(1, min(_MOST_PASSES, _MOST_TENSORS // len(skeleton.layout.names)))
        # Dynamo would take an fp64 scalar for a Python float, and guard on its value. So it gets
        # these with the shape (1,).
        forms = [(x.dtype, x.ndim) for x in storage(state._device_trees())]
        self._boxed = tuple(i for i, form in enumerate(forms) if form == (torch.float64, 0))
        self._constants = {"step": step, "donate": state._scope.donate, "passes": passes}
        self._constants["boxed"] = self._boxed
        self._hooks = torch_private.global_hook_counts()
        scope = self._scope(state, batch)
        self._capture = capture.Capture(_whole, scope, self._check)
        if isinstance(result := self._capture.dry_run(scope), str):
            raise CannotCompile(result)
        self.passes = [PassSeed(rng.count, stream) for rng, stream in result[1]]
        # What the graph reads beside the state: the batch, and such as a teacher's weights.
        self.outside = self._capture.outside("trees")
        self._all_guards = self._capture.guards(guards.may_differ_by_model)
        self._quick_guards = self._capture.guards(guards.may_differ_by_call)

    def scope(self, form: StateForm) -> capture.Arguments:
        """What the guards look at, but for the batch."""
        return {**self._constants, "skeleton": form.skeleton, "trees": form.hollow}

    def _scope(self, state: TrainState, batch: Batch) -> dict[str, Any]:
        tensors = enumerate(storage(trees := state._device_trees()))
        trees = restock(trees, [x[None] if i in self._boxed else x for i, x in tensors])
        return {**self._constants, "skeleton": state._skeleton, "trees": trees, "batch": batch}

    def holds(self, scope: capture.Arguments) -> bool:
        """For a model in which `change` has once found none."""
        return torch_private.global_hook_counts() == self._hooks and self._quick_guards.hold(scope)

    def change(self, scope: capture.Arguments) -> str | None:
        """What is not as it was traced, if anything."""
        if torch_private.global_hook_counts() != self._hooks:
            return "a hook for all modules was added or removed"
        return self._all_guards.failure(scope)

    def run(self, batch: Batch, state: TrainState, outside: Sequence[Tensor]) -> StepRun:
        """Run the graph, uncompiled, on tensors that may be stand-ins."""
        trees, _, rest = self._capture.run(self._scope(state, batch), outside)
        return StepRun(state._evolve(**trees), *rest)

    def forget_trace(self) -> None:
        """Let go of the tensors that it was traced with."""
        vars(self._capture).clear()  # Dynamo's finalizers would keep it alive, through the guards.
        del self._capture

    @staticmethod
    def _check(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        check_plain(graph, inputs)
        for node in graph.graph.nodes:  # An earlier update's result is no input of the graph.
            enters_a_pass = any(pass_of(user) not in (None, pass_of(node)) for user in node.users)
            if enters_a_pass and dynamo.traced_is_written(node):
                raise CannotCompile("it writes to a parameter or to a tensor outside the state")
        if not all(isinstance(x, Tensor) for x in inputs):
            raise CannotCompile("it takes a Python number that changes")


def pass_of(node: fx.Node) -> int | None:
    number: int | None = node.meta.get("custom", {}).get(PASS)
    return number


class Seeds:
    """Those that the passes would draw in stages, so that both ways have the same dropout."""

    def __init__(self, graph: fx.GraphModule, passes: Sequence[PassSeed]) -> None:
        numbers = [pass_of(node) for node in capture.seed_lookups(graph)]
        if None in numbers or capture.draws_by_generator(graph):
            raise CannotCompile("it takes random numbers from torch's own generator")
        self.draws = [(passes[n or 0], len(list(run))) for n, run in itertools.groupby(numbers)]
        self._generator = torch.Generator()
        if self.draws:
            capture.take_seeds_as_input(graph)

    def __call__(self, state: PackedState) -> Tensor:
        parts = []
        with prng.LOCK:
            for (later, stream), size in self.draws:
                self._generator.manual_seed(prng.derive(state.rng_values(later), stream))
                parts.append(
                    torch.randint(_SEEDS.min, _SEEDS.max, (size,), generator=self._generator)
                )
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class Recorded:
    plan: Plan

    def __init__(
        self, compiler: Compiler, step: Step, state: TrainState, packed: PackedState, batch: Batch
    ) -> None:
        self.schedule = Schedule([LATER])  # of its trials
        # Each its own object, or the graph would serve only states whose tensors are the same too.
        inputs = [tensor.detach() for tensor in packed.inputs()]
        flat = FlatStep(state, packed, apart=Tensor.clone)
        self.whole = whole = WholeStep(step, flat.unpacked(inputs)[0], batch)
        inputs += map(Tensor.detach, whole.outside({**whole.scope(packed.form), "batch": batch}))
        run = partial(whole.run, batch)
        graph = capture.functional_graph(partial(flat, run), inputs, compiler.name == "inductor")
        whole.forget_trace()
        self.plan, self._seeds = flat.plan, Seeds(graph, whole.passes)
        if len(graph.graph.output_node().args[0]) != flat.outputs:  # type: ignore[arg-type]
            raise CannotCompile("it writes to its inputs")
        self._kernels: capture.Kernels = (
            capture.kernels_for(graph, compiler.options)
            if compiler.name == "inductor"
            else lambda tensors: graph(*[x.data for x in tensors])  # which raises no version
        )

    def run(self, packed: PackedState, outside: Sequence[Tensor]) -> list[Tensor] | None:
        """Its inputs and outputs, or `None` if one of the step's own checks has failed."""
        found = [*packed.tensors, *packed.frozen.tensors, *outside]
        found += self._kernels([*found, self._seeds(packed)] if self._seeds.draws else found[:])
        return found if self.plan.sound is None or found[self.plan.sound] else None
