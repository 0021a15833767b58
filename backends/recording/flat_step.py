"""A step as a function from tensors to tensors, how to read its outputs, and what runs it."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from stepfn import Step, TrainState
from stepfn._backend_api import (
    LATER,
    Attempt,
    CannotCompare,
    CannotCompile,
    MetricValue,
    Result,
    Schedule,
    Summary,
    Verdict,
    against_uncompiled,
    own_copy,
    packed_state,
    step_summary,
    varied,
)

from ..tracing.capture import Arguments
from .signature import Frozen, PackedState, StateForm, form_of, pack


class StepRun(NamedTuple):
    """What one run of the step's Python has given."""

    state: TrainState
    metrics: Mapping[str, MetricValue | Tensor]
    draws: int  # by how much `rng` has advanced
    in_place: bool  # whether the trained buffers may be written over
    sound: Tensor | None = None  # if it is false, nothing is written and the result is void


class Plan(NamedTuple):
    """Where each part of the result is, among the inputs followed by the outputs."""

    form: StateForm | None  # `None` if it is the same as before
    tensors: list[int]
    frozen: list[int] | None  # `None` if they are the same as before
    metrics: dict[str, int]
    rules: dict[str, tuple[str, int, Any]]  # the other fields of each `MetricValue`
    sound: int | None
    draws: int
    ticks: tuple[int, ...]  # by how much each count of `every` advances
    scales: bool  # whether the step itself sets `lr_scale`
    written: int  # how many of the first inputs are written over
    keeps_trained: bool  # the trained buffers are those that came in, and are not donated


class FlatStep:
    """Its inputs are those of a packed state, and then any others that the step reads.

    Calling it, as a trace or a capture does, also sets `plan` and the count of `outputs`.
    """

    plan: Plan
    outputs: int

    def __init__(self, state: TrainState, packed: PackedState) -> None:
        self._state, self._form = state, packed.form
        self._end_of_state = len(packed.inputs())

    def unpacked(self, inputs: Sequence[Tensor]) -> tuple[TrainState, list[Tensor]]:
        """The state, and its tensors as `storage` lists them."""
        form = self._form
        leaves = form.leaves(inputs[: form.size], inputs[form.size : self._end_of_state])
        return self._state._evolve(**form.fill(leaves)), leaves

    def __call__(
        self,
        run: Callable[[TrainState, Sequence[Tensor]], StepRun],
        ticks: tuple[int, ...],
        apart: Callable[[Tensor], Tensor],
        inputs: Sequence[Tensor],
    ) -> list[Tensor]:
        """`apart(x)` gives an output that shares no memory with a trained buffer."""
        state, before = self.unpacked(inputs)
        result = run(state, inputs[self._end_of_state :])
        try:
            form, after = form_of(result.state, before[self._form.scale])
        except CannotCompile as error:
            raise CannotCompile(f"after it, {error}") from None
        outputs = _Outputs(inputs, apart)
        same_form, own = form is self._form, list(range(self._form.size))
        tensors = form.repack(after, before, inputs) if same_form else form.pack(after)
        keeps = same_form and all(tensors[i] is inputs[i] for i in own[: form.trained])
        written = own[: form.trained] if same_form and result.in_place else []

        def locate(index: int, tensor: Tensor) -> int:
            shared = same_form and tensor is inputs[index] and (keeps or index >= form.trained)
            return index if shared or index in written else outputs.add(tensor, anew=True)

        frozen = [outputs.add_unless_at(form.size + i, x) for i, x in enumerate(form.frozen(after))]
        values = result.metrics.items()
        if not all(isinstance(x, Tensor | MetricValue) for _, x in values):
            raise CannotCompile("a metric is not a tensor")
        self.plan = Plan(
            None if same_form else form,
            [locate(index, tensor) for index, tensor in enumerate(tensors)],
            None if frozen == list(range(self._form.size, self._end_of_state)) else frozen,
            {name: outputs.add(x if isinstance(x, Tensor) else x.value) for name, x in values},
            {n: (x[0], outputs.add(x[2]), x[3]) for n, x in values if isinstance(x, MetricValue)},
            None if result.sound is None else outputs.add(result.sound),
            result.draws,
            ticks,
            after[form.scale] is not before[self._form.scale],
            len(written),
            keeps and not state._scope.donate,
        )
        new = {i: apart(tensors[i]) for i in written if tensors[i] is not inputs[i]}
        for index, value in new.items():  # last, when all that may view them is safe
            old = inputs[index]
            old.copy_(value if result.sound is None else torch.where(result.sound, value, old))
        self.outputs = len(outputs.tensors)
        return outputs.tensors


class _Outputs:
    def __init__(self, inputs: Sequence[Tensor], apart: Callable[[Tensor], Tensor]) -> None:
        self.tensors: list[Tensor] = []
        self._inputs, self._apart = inputs, apart
        self._known: dict[int, tuple[int, Tensor]] = {}

    def add(self, tensor: Tensor, anew: bool = False) -> int:
        """The index of the tensor, which is an output only once unless it is added `anew`."""
        if not anew and id(tensor) in self._known:
            return self._known[id(tensor)][0]
        index = len(self._inputs) + len(self.tensors)
        self.tensors.append(self._apart(tensor))
        if not anew:
            self._known[id(tensor)] = index, tensor
        return index

    def add_unless_at(self, index: int, tensor: Tensor) -> int:
        is_there = index < len(self._inputs) and self._inputs[index] is tensor
        return index if is_there else self.add(tensor, anew=True)


def next_packed(plan: Plan, old: PackedState, found: Sequence[Tensor]) -> PackedState:
    """`found` are the inputs and then the outputs of one run of the `FlatStep`."""
    frozen = old.frozen if plan.frozen is None else Frozen([found[i] for i in plan.frozen])
    tensors = [found[index] for index in plan.tensors]
    form, counts = old.form, old.counts and tuple(map(operator.add, old.counts, plan.ticks))
    if plan.form is not None:
        form = plan.form.like(form.skeleton, plan.form.scaled and (form.scaled or plan.scales))
    return PackedState(form, tensors, frozen, old.first_rng, old.draws + plan.draws, counts)


def result_of(plan: Plan, state: TrainState, old: PackedState, found: Sequence[Tensor]) -> Result:
    if plan.written:
        increment_version(found[: plan.written])
    return returned(plan, state, next_packed(plan, old, found), found)


def returned(
    plan: Plan, state: TrainState, new: PackedState, found: Sequence[Tensor] | Mapping[int, Tensor]
) -> Result:
    metrics = {name: found[index] for name, index in plan.metrics.items()}
    reported: dict[str, Any] = dict(metrics)
    for name, (rule, share, detail) in plan.rules.items():
        reported[name] = MetricValue(rule, metrics[name], found[share], detail)
    return packed_state(state, new, plan.keeps_trained, reported), metrics


class Program:
    """What a device runs in place of the step, for the calls that one trace serves."""

    serves_first_steps = True  # which are often degenerate, so that their trial is soon repeated

    def __init__(self, plan: Plan) -> None:
        self.plan, self.last_used = plan, 0
        self.schedule = Schedule([LATER])  # of its trials

    def __call__(self, state: TrainState, packed: PackedState, scope: Arguments) -> Result | None:
        """`None` if one of the step's own checks has failed."""
        raise NotImplementedError

    def on_a_copy(
        self, real: PackedState, scope: Arguments, state: TrainState, packed: PackedState
    ) -> Result | None:
        """The same for a trial, with a copy of the `real` state."""
        return self(state, packed, scope)

    def is_due(self, packed: PackedState) -> bool:
        return self.schedule.is_due(packed.rng_offset())

    def try_if_due(
        self, step: Step, state: TrainState, packed: PackedState, scope: Arguments
    ) -> Verdict:
        if state._scope.executor.shortcuts is None:
            self.schedule.wait = math.inf
        if not self.is_due(packed):
            return Verdict()

        def plain(given: TrainState, attempt: Attempt) -> Summary:
            old = varied(given, attempt)
            return step_summary(old, *step(old, scope["batch"]))

        def recorded(given: TrainState, attempt: Attempt) -> Summary:
            old = varied(given, attempt)
            copy = pack(own := own_copy(old))
            result = copy.form.key == packed.form.key and self.on_a_copy(packed, scope, own, copy)
            if not result:
                raise CannotCompare("the recording does not serve this call")
            return step_summary(old, *result)

        # On a twin, so that the caller's state stays packed.
        verdict = against_uncompiled(state._within(donate=False), plain, recorded)
        if not verdict.differing:
            self.schedule.note(
                state._rng_offset(), verdict if self.serves_first_steps else Verdict()
            )
        return verdict
