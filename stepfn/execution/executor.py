"""The executor: all that differs between the ways in which a step may run.

A combinator is written once. For a pass, an update or a choice it turns to `executor_of(state)`:

| Executor | Is in force |
|---|---|
| `Executor` | Uncompiled. It is the reference for the others |
| `Staged` | Under a backend that compiles the loss and the update, each by itself |
| `Recording`, `Outline` | While a backend traces the whole step into one graph |
| `Differentiated` | Where the caller will differentiate the step |
| `Transformed`, `Compiling` | Under `torch.func`, and under Dynamo |

A lazy device brings its own.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.compat.devices import device_ops
from stepfn.core import Batch, Grads, Metrics, Step, TrainState
from stepfn.core.interrupts import allow_interrupt, hold_interrupts
from stepfn.core.layer import Layer, rules_of
from stepfn.core.seeding import borrow_generators, seed_of
from stepfn.core.split import Parts, sized_parts
from stepfn.errors import CompositionError
from stepfn.execution.checks import PassChecks
from stepfn.execution.clocks import COUNTS, count_of
from stepfn.execution.denominator import WatchAgain
from stepfn.execution.forward import LossInputs
from stepfn.execution.functional import Mapped, forward_only, naming_the_way_out, with_gradients
from stepfn.execution.passes import Pass, PassResult, by_autograd, check_lost_state, model_of
from stepfn.execution.stage import Key, Stage, StageKind
from stepfn.execution.update import Trained, Update, update
from stepfn.logits.head import has_fused_head, warn_in_users_graph
from stepfn.logits.labels import WantsPlainLabels, following_labels
from stepfn.optim._in_place import works_in_place
from stepfn.optim._transform import Settings, Transform
from stepfn.tensors import ops, prng
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.pytree import Tree

T = TypeVar("T")
Result = tuple[TrainState, Metrics]
Work = Callable[[TrainState, Stage], T]

STREAMED_BYTES = 2**20  # From this size, a gradient is worth passing on as it is made.


def executor_of(state: TrainState, *inputs: Tree) -> "Executor":
    """For work on the state and on these trees, any of which the caller may differentiate."""
    if torch_private.is_compiling():
        recording: Executor | None = ops.AMBIENT.recording
        return recording or _COMPILING
    if torch_private.transforming():
        return _TRANSFORMED
    scope = state._scope
    if scope.differentiated or (inputs and ops.needs_grad(inputs)):
        return _DIFFERENTIATED
    executor: Executor = scope.executor or uncompiled_on(state.device)
    return executor


@functools.cache
def uncompiled_on(device: torch.device) -> "Executor":
    return (device_ops(device).executor or Executor)()


class Executor:
    """Runs each operation as it comes."""

    concrete = True  # Python may look at any value, and shapes may follow values.
    records_kernels = False  # This call is captured or a rehearsal, and must read no value.

    # The work

    def loss_and_grad(self, owner: object, inputs: LossInputs, state: TrainState) -> PassResult:
        """One microbatch. Watching for cross-entropies is slow, and only a bare loss needs it."""
        allow_interrupt()
        if state._scope.position.by_examples:
            return self._by_backprop(owner, inputs._replace(watch="never"), state)
        checks = PassChecks.of(owner, state)
        try:
            result = self._by_backprop(owner, self._watching(inputs, checks.gives_weight), state)
        except WatchAgain as again:
            result = self._by_backprop(owner, inputs._replace(watch=again.args[0]), state)
        checks.gives_weight = result.outputs.counted_by is None
        return result

    def _watching(self, inputs: LossInputs, was_explicit: bool) -> LossInputs:
        return inputs._replace(watch="explicit" if was_explicit else "bare")

    def _by_backprop(self, owner: object, inputs: LossInputs, state: TrainState) -> PassResult:
        if (backprop := state._scope.backprop) is None:
            return self.run_pass(Pass(owner, inputs, state))
        result: PassResult = backprop.run(owner, inputs, state)
        return result

    def run_pass(self, one: Pass) -> PassResult:
        checks = PassChecks.of(one.owner, one.state) if has_fused_head() else None
        if checks is None or not checks.follows_labels:
            return by_autograd(one)
        loss_fn = functools.partial(following_labels, one.inputs.loss_fn)
        with suppress(WantsPlainLabels):
            return by_autograd(one._replace(inputs=one.inputs._replace(loss_fn=loss_fn)))
        result = by_autograd(one)  # which raises, if the fault was the loss's own
        checks.follows_labels = False
        return result

    def split(self, batch: Batch, count: int) -> Parts:
        return sized_parts(batch, count)

    def streams(self, state: TrainState) -> bool:
        """Whether to add each gradient to a sum as it is made, and never hold one whole."""
        scope, layout = state._scope, state._skeleton.layout
        is_free = scope.backprop is None and layout.shard_spec is None
        return self.concrete and scope.training and is_free and layout.bytes >= STREAMED_BYTES

    def overlaps(self, buckets: int) -> bool:
        """Whether gradients should leave for other ranks during the backward pass."""
        return True

    def add(self, sums: FlatTree | None, grads: Grads, state: TrainState) -> FlatTree:
        """`sums` plus these gradients, in buffers that a later call may write over."""
        if sums is None:
            return grads._summed()
        add_all(sums, cast(FlatTree, grads._raw), grads._factor)
        return sums

    def update(self, owner: object, job: Update, state: TrainState) -> Result:
        """The state with its next parameters, optimizer state, counters and loss scale."""
        hold_interrupts()
        with torch.no_grad():
            new, metrics = self._update(owner, job, state)
        state = _with_trained(state, new, job.donate)
        state._trained.maker = owner
        return state, metrics

    def _update(self, owner: object, job: Update, state: TrainState) -> tuple[Trained, Metrics]:
        return update(job, self.concrete and works_in_place(job.optimizer, job.old.params))

    def unscaled(self, optimizer: Transform, settings: Settings, device: torch.device) -> Settings:
        """The settings for a state that has no `lr_scale` yet."""
        return settings

    def stage(self, stage: Stage, key: Key, *args: Any, shapes: object = ()) -> Any:
        """`stage(*args)`. `key` tells apart uses that should not share compiled code."""
        return stage(*args)

    def mapped(
        self, owner: Layer[Any], function: Mapped, state: TrainState, batch: Batch, instead: str
    ) -> Tree:
        """`function(state, batch)`, which calls `vmap_tree`. `instead` is the way out."""
        with naming_the_way_out(rules_of(owner).name, instead):
            return self._mapped(owner, function, state._within(own_vmap=True), batch)

    def _mapped(self, owner: Layer[Any], function: Mapped, state: TrainState, batch: Batch) -> Tree:
        with torch.no_grad(), borrow_generators(state):
            return function(state, batch)

    def forward(
        self, owner: object, stage: Stage, work: Work[T], state: TrainState, batch: Batch
    ) -> T:
        """For `stepfn.forward`: `work(state, stage)`, or with a compiled form of the stage."""
        return work(state, stage)

    def blocks(self, run: Callable[[TrainState, bool], T], key: Key, state: TrainState) -> T:
        """For a pass that no compiler can trace: `run(state, whether its blocks are stages)`."""
        return run(state, False)

    def fusing(self, defer: Callable[..., Any], refuse: Callable[[str], None]) -> Any:
        """For `fuse_head`: the context `defer()`, or none after `refuse(reason)`."""
        return defer()

    def every(
        self, before: Tensor, n: int, branch: Callable[[bool], T], select: Callable[[Tensor], T]
    ) -> tuple[Tensor, T]:
        """Count a call. Then `branch(is_due)`, or `select(is_due)` where Python cannot know."""
        calls = before + 1
        count = COUNTS[calls] = count_of(before) + 1
        return calls, branch(count % n == 0)

    def argsort_if(self, is_needed: Tensor, values: Tensor) -> Tensor:
        """A stable one. If it is not needed, any order will do."""
        return values.argsort(stable=True)

    def start_count(self, zero: Tensor) -> None:
        self.in_python(lambda: COUNTS.setdefault(zero, 0))

    # Random numbers

    def seed_device(
        self, device: torch.device, seed: int, stream: prng.Stream
    ) -> AbstractContextManager[None]:
        """Seed the device's generator for a block, and put it back afterwards."""
        return prng.device_generator(device, seed)

    def generator(self, state: TrainState, tag: prng.Tag) -> AbstractContextManager[Any]:
        """A context that gives a seeded generator, or `None` with the global one seeded."""
        if state.device.type != "cpu":
            return borrow_generators(state, tag)
        # Another thread's draw from the global one would give this rank other numbers.
        return nullcontext(torch.Generator().manual_seed(seed_of(state, tag)))

    def joined_rng(self, stacked: Tensor) -> Tensor:
        """The members of a stack draw side by side, from one stream that depends on all seeds."""
        return prng.joined(stacked)

    # What a combinator needs, or has to tell

    def in_python(self, check: Callable[[], object]) -> None:
        """Make a check that a compiler could not trace, and that a graph can do without."""
        check()

    def trial(self, run: Callable[[], object]) -> None:
        """Make one that runs the model and looks at values, if that is possible now."""
        if self.concrete and not self.records_kernels:
            run()

    def refuse_transforms(self, message: str) -> None:
        """Raise under `torch.func` and Dynamo."""

    def refuse_gradients(self, state: TrainState, error: type[Exception], message: str) -> None:
        """Raise if the caller differentiates the step, or has a transform around it."""

    def on_host(self, reason: str) -> None:
        """Hear that the step does something which a replay of its kernels would leave out."""

    def on_changing_shapes(self, reason: str) -> None:
        """Hear that a batch's values decide the shapes inside the step, as the user has asked."""

    def report(self, fallback: str) -> None:
        """Hear that a combinator has taken a slower way. `compile` puts its log here."""

    # Whole steps

    def call(self, step: Step, state: TrainState, batch: Batch) -> Result:
        """One step of a loop. `compile` puts its backend's method here."""
        return step(state, batch)

    def replay(self, state: TrainState, batch: Batch, donate: bool) -> Result | None:
        """The step's result, if a recording is ready that fits. It is asked before all else."""
        return None

    def replay_forward(self, owner: Any, state: TrainState, batch: Batch) -> tuple[Any] | None:
        """The result of a compiled `stepfn.forward`, if that can be one graph."""
        return None

    def loop(
        self,
        step: Step,
        state: TrainState,
        first: Batch,
        batches: Batch,
        otherwise: Callable[[], Result],
    ) -> Result:
        """Run the step on each row of `batches` from the `first` on, as `otherwise()` does."""
        return otherwise()


def _with_trained(state: TrainState, new: Trained, in_place: bool) -> TrainState:
    params = state._skeleton.shards.rejoined(new.params, state._params, in_place)
    return state._evolve(**{**new._asdict(), "params": params})


@StageKind.UPDATE
def add_all(sums: FlatTree, raw: FlatTree, factor: Tensor) -> None:
    for target, source in zip(sums.buffers, raw.buffers, strict=True):
        ops.add_weighted_(target, source, factor)


class Differentiated(Executor):
    """All stays on the tape, and nothing is written in place.

    It takes over from any backend, as compiled graphs cannot be differentiated twice.
    """

    def run_pass(self, one: Pass) -> PassResult:
        return by_autograd(one._replace(inputs=one.inputs._replace(attached=True)))

    def streams(self, state: TrainState) -> bool:
        return False

    def add(self, sums: FlatTree | None, grads: Grads, state: TrainState) -> FlatTree:
        own = grads._times(grads._factor)
        return own if sums is None else ops.map(torch.add, sums, own)

    def update(self, owner: object, job: Update, state: TrainState) -> Result:
        trained, metrics = update(job._replace(donate=False))
        new = _with_trained(state, trained, False)
        if torch_private.is_surely_false(metrics["applied"]):  # or 0 * NaN would come back
            params, opt_state = ops.clone((state._params, state._opt_state))
            new = new._evolve(params=params, opt_state=opt_state)
        return new, metrics

    def _mapped(self, owner: Layer[Any], function: Mapped, state: TrainState, batch: Batch) -> Tree:
        with borrow_generators(state):
            return function(state, batch)

    def refuse_gradients(self, state: TrainState, error: type[Exception], message: str) -> None:
        raise error(message)


class Transformed(Differentiated):
    """Tensors may be stand-ins, with no value to look at."""

    concrete = False

    def run_pass(self, one: Pass) -> PassResult:
        owner, inputs, state = one[:3]
        run = functools.partial(with_gradients if state.training else forward_only, inputs)
        with borrow_generators(state):
            result = run(model := model_of(state))
            self.in_python(lambda: check_lost_state(owner, state, model, result, run))
        return result

    def mapped(
        self, owner: Layer[Any], function: Mapped, state: TrainState, batch: Batch, instead: str
    ) -> Tree:
        return function(state, batch)

    def fusing(self, defer: Callable[..., Any], refuse: Callable[[str], None]) -> Any:
        refuse("the step runs under a transform, such as vmap")
        return nullcontext()

    def every(
        self, before: Tensor, n: int, branch: Callable[[bool], T], select: Callable[[Tensor], T]
    ) -> tuple[Tensor, T]:
        calls = before + 1
        return calls, select(calls % n == 0)

    def generator(self, state: TrainState, tag: prng.Tag) -> AbstractContextManager[Any]:
        return borrow_generators(state, tag)

    def joined_rng(self, stacked: Tensor) -> Tensor:
        return stacked[0]  # which seeds nothing here

    def refuse_transforms(self, message: str) -> None:
        raise CompositionError(message)

    def refuse_gradients(self, state: TrainState, error: type[Exception], message: str) -> None:
        if not state._scope.own_vmap:
            raise error(message)


class Compiling(Transformed):
    """Under a user's `torch.compile`, or inside a stage."""

    def loss_and_grad(self, owner: object, inputs: LossInputs, state: TrainState) -> PassResult:
        return self._by_backprop(owner, inputs, state)  # Watching is compiled away.

    def fusing(self, defer: Callable[..., Any], refuse: Callable[[str], None]) -> Any:
        torch_private.from_graph(warn_in_users_graph)
        return nullcontext()

    def in_python(self, check: Callable[[], object]) -> None:
        pass

    def refuse_gradients(self, state: TrainState, error: type[Exception], message: str) -> None:
        pass


_DIFFERENTIATED, _TRANSFORMED, _COMPILING = Differentiated(), Transformed(), Compiling()
