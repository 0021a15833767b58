"""`sequence`: several steps in turn, over one state."""

from typing import Any

import attrs
import torch
import torch.distributed as dist

from stepfn.combinators.grads.ranks import AllReduce
from stepfn.combinators.steps.composite import run_inner
from stepfn.comm.group import RankGroup
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.layer import check_layer, find, first_state, set_up, stack_traits
from stepfn.core.loss_scale import DynamicScale, Scaler
from stepfn.core.slots import COUNTERS, SCALER
from stepfn.core.state import Counters, Start, missing_slot
from stepfn.errors import ArgumentError, CompositionError
from stepfn.metrics.merge import Reported
from stepfn.metrics.rules import MetricValues
from stepfn.metrics.steps import joined_flags, of_part, prefixed
from stepfn.tensors import ops
from stepfn.tensors.pytree import Tree


def sequence(**steps: Step) -> Step:
    """Run several steps in order on each batch, as a loop with several optimizers does.

    Each part sees the weights that the last one left. It has its own optimizer state, loss scale,
    counters and slots, and skips alone. `counters.updates` counts the calls in which any part
    applied an update.

    Args:
        **steps: The parts by name, each usually with its own `wrt`. Their metrics are
            `name/metric`.

    Raises:
        CompositionError: If training and evaluation steps are mixed.

    Examples:
        >>> def loss_fn(model, x):
        ...     return (model["a"] * model["b"] * x).mean()
        >>> step = sf.sequence(
        ...     first=sf.make_step(loss_fn, optim.sgd(1.0), wrt="a"),
        ...     second=sf.make_step(loss_fn, optim.sgd(1.0), wrt="b"),
        ... )
        >>> state = step.init({"a": torch.ones(()), "b": torch.ones(())})
        >>> state, metrics = step(state, torch.tensor([3.0]))
        >>> state.params, metrics["second/loss"]
        ({'a': tensor(-2.), 'b': tensor(7.)}, tensor(-6.))
    """
    if not steps or any("/" in name or not name for name in steps):
        raise ArgumentError(
            "sequence() takes steps by name, without a '/': sequence(critic=..., generator=...)."
        )
    return Sequence(steps)


@attrs.frozen
class Sequence(Step):
    parts: dict[str, Step] = attrs.field(repr=False)
    inside: dict[str, Traits] = attrs.field(init=False)

    _rules = Rules("sequence", holds=Level.EVALUATION)
    _traits = Traits(composite=True, has_parts=True)

    @inside.default
    def _traits_of_parts(self) -> dict[str, Traits]:
        return {name: stack_traits(step) for name, step in self.parts.items()}

    def __attrs_post_init__(self) -> None:
        check_layer(self)
        if len({traits.evaluates for traits in self.inside.values()}) > 1:
            raise CompositionError(
                "sequence() got both training and evaluation steps.\nMake a sequence of each kind."
            )

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        reports: dict[str, MetricValues] = {}
        values: MetricValues = {}
        for name, step in self.parts.items():
            traits = self.inside[name]
            new, reports[name] = run_inner(step, traits, self._enter(name, state), batch)
            values.update(prefixed(f"{name}/", reports[name]))
            state = self._leave(name, new, state)
        weight = torch.stack([own["weight"].value for own in reports.values()]).amax(0)
        metrics: Reported = {**values, "weight": weight}
        if self._evaluates:
            return state._report(metrics)
        flags = joined_flags(list(reports.values()))
        steps, updates, skipped = state.counters
        counters = Counters(steps + 1, updates + flags["applied"], skipped + flags["skipped"])
        return state._evolve(counters=counters)._report({**metrics, **flags})

    @property
    def _evaluates(self) -> bool:
        return next(iter(self.inside.values())).evaluates

    def _enter(self, name: str, state: TrainState) -> TrainState:
        """The state as a part sees it: with its own slots, and those that belong to no part."""
        own = of_part(state._extras, f"{name}/")
        if COUNTERS not in own:
            if self._evaluates:  # which can do without
                return state
            raise missing_slot(f"{name}/{COUNTERS}")
        counters, scale = own.pop(COUNTERS), own.pop(SCALER, None)
        opt_states = state._opt_state if isinstance(state._opt_state, dict) else {}
        return state._evolve(
            opt_state=opt_states.get(name),
            counters=counters,
            scaler=scale and Scaler(self.inside[name].loss_scale or DynamicScale(), **scale),
            extras={**self._common(state), **own},
        )

    def _leave(self, name: str, new: TrainState, old: TrainState) -> TrainState:
        if self._evaluates:
            return old._evolve(carry=new.carry, rng=new.rng)
        common, slots = self._common(old), dict(old._extras)
        own = {**new._extras, COUNTERS: new.counters}
        if new.scaler is not None:
            own[SCALER] = new.scaler.tensors()
        for key, value in own.items():
            shared = key in common and f"{name}/{key}" not in slots
            slots[key if shared else f"{name}/{key}"] = value
        return new._evolve(
            opt_state={**(old._opt_state or {}), name: new._opt_state},
            counters=old.counters,
            scaler=None,
            extras=slots,
        )

    def _common(self, state: TrainState) -> dict[str, Tree]:
        parts = tuple(f"{name}/" for name in self.parts)
        return {key: tree for key, tree in state._extras.items() if not key.startswith(parts)}

    def _children(self) -> dict[str, Any]:
        return self.parts

    def _with_children(self, children: dict[str, Any]) -> "Sequence":
        return Sequence(children)

    def _first_state(self, start: Start) -> TrainState:
        if RankGroup().size > 1:
            _require_one_reduction(self.parts)
        step = max(self.parts.values(), key=lambda step: stack_traits(step).shards)
        return first_state(step, start)

    def _set_up(self, state: TrainState) -> TrainState:
        for name, step in self.parts.items():
            own = state._evolve(
                opt_state=None, counters=ops.clone(state.counters), extras=self._common(state)
            )
            new = set_up(step, own._within(in_part=True))._in(state._scope)
            if taken := new._extras.keys() & {COUNTERS, SCALER}:
                raise CompositionError(
                    f"The part {name!r} has a slot named {min(taken)!r}, which sequence() needs."
                    "\nRename it."
                )
            state = self._leave(name, new, state)
        return state


def _require_one_reduction(parts: dict[str, Step]) -> None:
    reductions = {name: _reduction(step) for name, step in parts.items()}
    if len(set(reductions.values())) > 1:
        raise CompositionError(
            f"The parts of sequence() differ in how they reduce over the ranks: {reductions}.\n"
            "Give each the same all_reduce() or shard()."
        )


def _reduction(step: Step) -> str | None:
    if (layer := find(step, AllReduce)) is None:
        return None
    ranks = dist.get_process_group_ranks(layer.group or dist.group.WORLD)
    return f"{getattr(layer, 'what', 'all_reduce')} over {ranks}"
