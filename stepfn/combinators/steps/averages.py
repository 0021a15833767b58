"""Moving averages of the weights: `ema` in a slot, and `track` in a frozen submodule."""

from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState
from stepfn.core.layer import chain
from stepfn.core.slots import EMA, MASKS, MASTER, OF_BUFFERS, RESERVED_SLOTS
from stepfn.core.state import check_state
from stepfn.errors import ArgumentError, CompositionError, check_count, check_flag, check_number
from stepfn.execution.executor import executor_of
from stepfn.execution.stage import StageKind
from stepfn.model.module import ModuleSkeleton
from stepfn.model.skeleton import Buffers, Skeleton
from stepfn.optim._from_torch import eval_params
from stepfn.optim._schedules import Schedule, rate_at
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.names import by_name, shaped_like
from stepfn.tensors.pytree import Tree


def ema(step: Step, decay: float | Schedule, name: str = EMA, *, buffers: bool = False) -> Step:
    """Keep an exponential moving average of the parameters, as `swa_utils.AveragedModel` does.

    After each applied update, `average = decay * average + (1 - decay) * params`. It starts as the
    first parameters, and is kept in fp32 or wider. Read it with `averaged`.

    Args:
        step: The step.
        decay: A number below 1, or a schedule of the count of earlier updates, which may reach 1.
        name: The average is `state.extras[name]`.
        buffers: Average the floating-point buffers too, such as BatchNorm's statistics, in the
            slot `"<name>.buffers"`. Otherwise `averaged` has the state's own buffers.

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
    check_flag("buffers", buffers)
    return Ema(step, decay, name=name, buffers=buffers)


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
    averages = state._extras.get(name + OF_BUFFERS, {})
    buffers = {key: x.to(state.buffers[key].dtype, copy=True) for key, x in averages.items()}
    return state._evolve(params=params, buffers={**state.buffers, **buffers}, opt_state=None)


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
    buffers: bool = attrs.field(default=False, kw_only=True)

    _rules = Rules("ema", Level.UPDATE)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        layout = state._skeleton.layout
        old = layout.alike(f"state.extras[{self.name!r}]", state._slot(self.name))
        rate = 1 - rate_at(self.decay, state.counters.updates, "decay", at_most=1)[None]
        old_buffers = state._slot(self.name + OF_BUFFERS) if self.buffers else {}
        state, metrics = self.inner(state, batch)
        inputs = old, layout.params(state._params), rate, metrics["applied"]
        average = executor_of(state, inputs).stage(_move, (self, layout), *inputs)
        if old_buffers:
            given = old_buffers, {key: state.buffers[key] for key in old_buffers}, *inputs[2:]
            buffers = executor_of(state, given).stage(_move, (self, state._skeleton), *given)
            state = state._with_slot(self.name + OF_BUFFERS, buffers)
        return state._with_slot(self.name, average), metrics

    def init_slots(self, state: TrainState) -> TrainState:
        skeleton = state._skeleton
        skeleton.averages.add(self.name)
        params = skeleton.layout.params(state._params)
        state = state._with_slot(self.name, ops.map(lambda p: ops.widen(p).clone(), params))
        if not self.buffers:
            return state
        fixed = skeleton.frozen | skeleton.non_persistent.keys()
        buffers = {
            key: ops.widen(x).clone()
            for key, x in state.buffers.items()
            if key not in fixed and x.is_floating_point() and x.layout == torch.strided
        }
        return state._with_slot(self.name + OF_BUFFERS, buffers)


@StageKind.UPDATE
def _move(average: Tree, new: Tree, rate: Tensor, applied: Tensor) -> Tree:
    return ops.select(applied, ops.map(lambda x, p: ops.lerp(x, p, rate[0]), average, new), average)


def track(
    step: Step,
    source: str,
    target: str,
    decay: float | Schedule,
    every: int = 1,
    *,
    master_weights: bool = True,
) -> Step:
    """Let a frozen submodule follow a trained one, as a target network or a teacher does.

    After an applied update, `target = decay * target + (1 - decay) * source`. Buffers follow too,
    and those of integers are copied.

    Args:
        step: The step.
        source: The name of the trained submodule.
        target: The name of the frozen one, such as a `copy.deepcopy` of the source.
        decay: From 0, which is a hard copy, to 1; or a schedule of the count of earlier updates.
        every: The target moves after every this many updates.
        master_weights: Average a bf16 or fp16 target in an fp32 copy, so that small changes add up.
            The copy is `state.extras["master/<target>"]`.

    Raises:
        ArgumentError: From `init`, if the target is trained or has other shapes.

    Examples:
        >>> nets = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1).requires_grad_(False)})
        >>> step = sf.make_step(lambda nets, x: nets["a"](x).sum(), optim.sgd(1.0))
        >>> step = sf.track(step, "a", "b", decay=0)
        >>> state, _ = step(step.init(nets), torch.ones(1))
        >>> torch.equal(state.buffers["b.bias"], state.params["a.bias"])
        True
    """
    if not (isinstance(source, str) and isinstance(target, str) and source and target):
        raise ArgumentError(
            f"source and target must be names of submodules, not {source!r} and {target!r}."
        )
    if not callable(decay):
        check_number("decay", decay)
        if decay > 1:
            raise ArgumentError(f"decay must be at most 1, not {decay!r}.")
    check_count("every", every)
    check_flag("master_weights", master_weights)
    return Track(step, source, target, decay, int(every), master_weights=master_weights)


@attrs.frozen
class Track(Step):
    inner: Step
    source: str
    target: str
    decay: float | Schedule
    every: int = 1
    master_weights: bool = attrs.field(default=True, kw_only=True)
    _pairs: dict[int, dict[str, str]] = attrs.field(init=False, factory=dict)

    _rules = Rules("track", Level.UPDATE)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        pairs, skeleton = self._pairs_in(state._skeleton), state._skeleton
        rate = 1 - rate_at(self.decay, state.counters.updates, "decay", at_most=1)[None]
        masters = state._slot(MASTER + self.target) if self._halves(state) else {}
        before = state.counters.updates // self.every
        state, metrics = self.inner(state, batch)
        due = state.counters.updates // self.every > before
        old = {name: state.buffers[name] for name in pairs}, masters

        def follow() -> Any:
            params = skeleton.shards.gathered(skeleton.layout.params(state._params))
            inputs = pairs, params, state.buffers, masters, rate, due
            return executor_of(state, inputs).stage(_follow, (self, params.layout), *inputs)

        moved, masters = ops.cond(due, follow, old)
        if masters:
            state = state._with_slot(MASTER + self.target, masters)
        return state._evolve(buffers={**state.buffers, **moved}), metrics

    def init_slots(self, state: TrainState) -> TrainState:
        names = self._pairs_in(state._skeleton)
        copies = {name: state.buffers[name].clone() for name in names}  # even under share_frozen
        skeleton = state._skeleton.tracking(names)
        if masters := {name: copies[name].float() for name in self._halves(state)}:
            state = state._with_slot(MASTER + self.target, masters)
        return state._evolve(skeleton=skeleton, buffers={**state.buffers, **copies})

    def _halves(self, state: TrainState) -> list[str]:
        """The target's tensors that need a master."""
        names = self._pairs_in(state._skeleton) if self.master_weights else {}
        return [name for name in names if ops.is_half(state.buffers[name].dtype)]

    def _pairs_in(self, skeleton: Skeleton) -> dict[str, str]:
        """For each tensor of the target, the name of the one that it follows."""
        if skeleton.digest not in self._pairs:
            self._pairs[skeleton.digest] = _pair(skeleton, self.source, self.target)
        return self._pairs[skeleton.digest]


def _pair(skeleton: Skeleton, source: str, target: str) -> dict[str, str]:
    if not isinstance(skeleton, ModuleSkeleton):
        raise ArgumentError("track() needs an nn.Module, whose target can be frozen.")
    sources, targets = skeleton.tensors_in(source), skeleton.tensors_in(target)
    forms = [{key: hole for key, (_, hole) in found.items()} for found in (targets, sources)]
    if fault := pytree.mismatch(target, *forms, dtypes=False):
        raise ArgumentError(f"{fault}: the target must have the shapes of {source!r}.")
    pairs = {name: sources[key][0] for key, (name, _) in targets.items()}
    pairs = {name: other for name, other in pairs.items() if name != other}  # which they share
    if not pairs:
        raise ArgumentError(f"{target!r} has no tensor of its own. Make it with copy.deepcopy().")
    for name in pairs:
        if name not in skeleton.buffers_like:
            raise ArgumentError(
                f"The target's parameter {name!r} is trained. Freeze it, with "
                f"model.{target}.requires_grad_(False)."
            )
    return pairs


@StageKind.UPDATE
def _follow(
    pairs: dict[str, str],
    params: FlatTree,
    buffers: Buffers,
    masters: Buffers,
    rate: Tensor,
    due: Tensor,
) -> tuple[Buffers, Buffers]:
    layout = params.layout
    tensors = {**dict(zip(layout.names, layout.dressed(params.leaves()), strict=True)), **buffers}

    def moved(name: str, source: Tensor) -> Tensor:
        old = ops.master_of(masters[name], buffers[name]) if name in masters else buffers[name]
        if old.is_floating_point() or old.is_complex():
            source = ops.lerp(ops.widen(old), source, rate[0])
        else:
            source = torch.where(rate[0] > 0, source, old)
        return torch.where(due, source.to(old.dtype), old)

    new = {name: moved(name, tensors[source]) for name, source in pairs.items()}
    rounded = {name: tensor.to(buffers[name].dtype) for name, tensor in new.items()}
    return rounded, {name: torch.where(due, new[name], old) for name, old in masters.items()}
