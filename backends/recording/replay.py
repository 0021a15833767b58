"""The host's work around one run of a recorded step, which does not grow with the model."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from stepfn import TrainState
from stepfn._backend_api import Metrics, MetricValue, packed_state

from .flat_step import Plan
from .state_form import Frozen, PackedState


def next_packed(plan: Plan, old: PackedState, found: Sequence[Tensor]) -> PackedState:
    """`found` are the inputs and then the outputs of one run of the `FlatStep`."""
    frozen = old.frozen if plan.frozen is None else Frozen([found[i] for i in plan.frozen])
    tensors = [found[index] for index in plan.tensors]
    return PackedState(plan.form, tensors, frozen, old.first_rng, old.draws + plan.draws)


def result_of(
    plan: Plan, state: TrainState, old: PackedState, found: Sequence[Tensor]
) -> tuple[TrainState, Metrics]:
    if plan.written:
        increment_version(found[: plan.written])
    return returned(plan, state, next_packed(plan, old, found), found)


def returned(
    plan: Plan, state: TrainState, new: PackedState, found: Sequence[Tensor] | Mapping[int, Tensor]
) -> tuple[TrainState, Metrics]:
    metrics = {name: found[index] for name, index in plan.metrics.items()}
    reported: dict[str, Any] = dict(metrics)
    for name, (rule, share, detail) in plan.rules.items():
        reported[name] = MetricValue(rule, metrics[name], found[share], detail)
    return packed_state(state, new, plan.keeps_trained, reported), metrics
