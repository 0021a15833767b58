"""`ema`: a moving average of the parameters."""

import attrs
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState
from stepfn.core.layer import chain
from stepfn.core.slots import EMA, MASKS, RESERVED_SLOTS
from stepfn.core.stage_runner import StageKind
from stepfn.core.state import check_state
from stepfn.errors import ArgumentError, CompositionError, check_number
from stepfn.optim._from_torch import eval_params
from stepfn.optim._schedules import Schedule, rate_at
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.names import by_name, shaped_like
from stepfn.tensors.pytree import Tree


def ema(step: Step, decay: float | Schedule, name: str = EMA) -> Step:
    """Keep an exponential moving average of the parameters, as `swa_utils.AveragedModel` does.

    After each applied update, `average = decay * average + (1 - decay) * params`. It starts as the
    first parameters, and is kept in fp32 or wider. Read it with `averaged`.

    Args:
        step: The step.
        decay: A number below 1, or a schedule of the count of earlier updates, which may reach 1.
        name: The average is `state.extras[name]`.

    Examples:
        >>> step = sf.ema(sf.make_step(torch.mul, optim.sgd(1.0)), 0.75)
        >>> step(step.init(torch.zeros(())), torch.tensor(4.0))[0].extras["ema"]
        tensor(-1.)
    """
    if not callable(decay):
        check_number("decay", decay, below=1)
    if not isinstance(name, str) or not name or name in RESERVED_SLOTS:
        raise ArgumentError(f"name must be a string that no other slot has, not {name!r}.")
    if any(isinstance(layer, Ema) and layer.name == name for layer in chain(step)):
        raise CompositionError(
            f"ema() is used twice for the slot {name!r}.\nKeep one, or give each its own name."
        )
    return Ema(step, decay, name=name)


def averaged(state: TrainState, name: str = EMA) -> TrainState:
    """The state with its moving average as its parameters, for `evaluate` or `to_module`.

    It equals `AveragedModel.module`. Without `ema`, the values are the evaluation weights of a
    Schedule-Free optimizer. It is pruned if the state is, and has no `opt_state`.

    Args:
        state: A state from a step with `ema`.
        name: The average's slot. That of a part of a `sequence` is `"part/ema"`.

    Raises:
        StateError: If the state has no such average.

    Examples:
        >>> step = sf.ema(sf.make_step(torch.mul, optim.sgd(1.0)), 0.75)
        >>> state, _ = step(step.init(torch.zeros(())), torch.tensor(4.0))
        >>> state.params, sf.averaged(state).params
        (tensor(-4.), tensor(-1.))
    """
    check_state(state)
    params = ops.map(lambda p, x: x.to(p.dtype, copy=True), state._params, _average(state, name))
    for slot, masks in state._extras.items():
        if slot.split("/")[-1] == MASKS:
            params = ops.map(lambda p, mask: p.masked_fill(~mask, 0), params, masks)
    return state._evolve(params=params, opt_state=None)


def in_eval_mode(state: TrainState) -> TrainState:
    """With the parameters that a Schedule-Free optimizer's `eval()` gives, if it has one."""
    if not (weights := eval_params(state._opt_state)):
        return state
    params = by_name(state._params)
    params = {name: weights.get(name, p).to(p.dtype, copy=True) for name, p in params.items()}
    return state._sharing(params=shaped_like(state._params, params))


def _average(state: TrainState, name: str) -> Tree:
    if name == EMA and EMA not in state._extras and (judged := in_eval_mode(state)) is not state:
        return judged._params
    in_parts = [slot for slot in state._extras if slot.endswith(f"/{name}")]
    if in_parts and name not in state._extras:
        raise ArgumentError(f"name must say whose average is meant: one of {in_parts}.")
    return state._slot(name)


@attrs.frozen
class Ema(Step):
    inner: Step
    decay: float | Schedule
    name: str = attrs.field(default=EMA, kw_only=True)

    _rules = Rules("ema", Level.UPDATE)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        layout = state._skeleton.layout
        old = layout.alike(f"state.extras[{self.name!r}]", state._slot(self.name))
        rate = 1 - rate_at(self.decay, state.counters.updates, "decay", at_most=1)[None]
        state, metrics = self.inner(state, batch)
        inputs = old, layout.params(state._params), rate, metrics["applied"]
        if torch_private.tracing() or ops.needs_grad(inputs):
            average = _move(*inputs)
        else:
            average = state._scope.runner.run(_move, (self, layout), lambda move: move(*inputs))
        return state._with_slot(self.name, average), metrics

    def init_slots(self, state: TrainState) -> TrainState:
        params = state._skeleton.layout.params(state._params)
        state._skeleton.averages.add(self.name)
        return state._with_slot(self.name, ops.map(lambda p: ops.widen(p).clone(), params))


@StageKind.UPDATE
def _move(average: FlatTree, params: FlatTree, rate: Tensor, applied: Tensor) -> FlatTree:
    moved = ops.map(lambda x, p: ops.lerp(x, p, rate), average, params)
    result: FlatTree = ops.select(applied, moved, average)
    return result
