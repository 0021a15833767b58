"""`accumulate_calls`: one microbatch a call, and an update every n calls."""

from typing import Any, cast

import attrs
import torch

from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.combinators.grads.privacy import AddNoise
from stepfn.combinators.grads.with_totals import WithTotals
from stepfn.combinators.steps.composite import IN_EACH_PART, IN_EACH_UPDATE
from stepfn.combinators.steps.optimize import LineSearch, Optimize
from stepfn.combinators.steps.repeat import Every, Repeat
from stepfn.combinators.steps.sequence import Sequence
from stepfn.core import Batch, Grads, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.layer import rebuilt, wrt_of
from stepfn.core.slots import PENDING
from stepfn.errors import CompositionError, check_count
from stepfn.metrics.rules import MetricValue, count_metric
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree

_INSTEAD = "\nUse accumulate(), and pass Microbatches([...])."


def accumulate_calls(step: Step, calls: int) -> Step:
    """Take one microbatch a call, and update on every `calls`-th, as `accumulate` would.

    It equals calling `optimizer.step()` after every `calls` batches. The calls in between are
    neither applied nor skipped, and their `loss` and `weight` are those of the window so far. To
    close a short window, call with `None` until it is over.

    Args:
        step: The step. Its skips judge the whole window.
        calls: How many calls make one update.

    Raises:
        CompositionError: Around `with_totals` or `add_noise`, which need the whole window at once.

    Examples:
        >>> step = sf.accumulate_calls(sf.make_step(torch.mul, optim.sgd(1.0)), 2)
        >>> state, _ = step(step.init(torch.zeros(())), torch.tensor(2.0))
        >>> state.params, step(state, torch.tensor(4.0))[0].params
        (tensor(0.), tensor(-3.))
    """
    check_count("calls", calls)
    window = AccumulateCalls(cast(Optimize, step), int(calls))  # which checks the order
    windowed: Step = rebuilt(
        step, lambda x: attrs.evolve(window, inner=x) if isinstance(x, Optimize) else x
    )
    return windowed


@attrs.frozen
class AccumulateCalls(Step):
    inner: Optimize
    calls: int

    _rules = Rules(
        "accumulate_calls",
        Level.UPDATE,
        once="a state has one window.\nKeep one.",
        conflicts={
            Sequence: IN_EACH_PART,
            CachedGrad: "Under {outer}(), the loss of {inner}() would see each call's examples "
            "separately.\n"
            "Pass it Microbatches([...]).",
            Repeat: IN_EACH_UPDATE,
            Every: IN_EACH_UPDATE,
            LineSearch: "Under {outer}(), lbfgs() could not go back to earlier batches." + _INSTEAD,
            WithTotals: "Under {outer}(), {inner}() would count each call separately." + _INSTEAD,
            AddNoise: "Under {outer}(), {inner}() would add noise in every call." + _INSTEAD,
        },
    )

    @property
    def _traits(self) -> Traits:
        return Traits(calls_per_update=self.calls, merges=self.calls > 1)

    @property
    def _wrt(self) -> tuple[str, ...] | None:
        return wrt_of(self.inner)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        ready, pending = self.inner.prepare(state), state._slot(PENDING)
        moved = {name: state.buffers[name] for name in pending["buffers"]}
        moved = ops.select(pending["calls"] > 0, pending["buffers"], moved)
        grads = self.inner.inner(ready.state._evolve(buffers={**state.buffers, **moved}), batch)
        if grads.extras:
            raise CompositionError(
                f"A combinator changes the slots {list(grads.extras)}, which cannot wait for the "
                f"update of accumulate_calls().{_INSTEAD}"
            )
        pending = _add(pending, grads._to_merge() if self.calls > 1 else grads)

        # Until it is due, the update is given no weight, and so changes nothing.
        due = pending["calls"] >= self.calls
        new, metrics = self.inner.apply(ready, _window(pending, grads, due))
        counters = new.counters._replace(skipped=new.counters.skipped - (~due).long())
        emptied = ops.select(due, ops.map(torch.zeros_like, pending), pending)

        loss, weight = ops.divide(pending["total"], pending["weight"]), pending["weight"]
        so_far = {
            "loss": MetricValue("Mean", loss.to(grads.total.dtype), weight * due),
            "weight": MetricValue("Sum", weight.clone(), due.long()),
        }
        skipped = metrics["skipped"] & due
        reported = {**new._recall(metrics), **so_far, "skipped": skipped}
        at_once = {name: x for name, x in grads.buffers.items() if name not in pending["buffers"]}
        sound = grads.total.isfinite() & ~skipped
        at_once = ops.select(sound, at_once, {name: state.buffers[name] for name in at_once})
        new = new._evolve(counters=counters, buffers={**new.buffers, **at_once})
        return new._with_slot(PENDING, emptied)._report(reported)

    def init_slots(self, state: TrainState) -> TrainState:
        """Buffers wait for the update too, unless other parts of a sequence may move them."""
        zero = torch.zeros((), dtype=ops.precise(state.device), device=state.device)
        frozen, shared = state._skeleton.frozen, state._scope.in_part
        moving = {n: x for n, x in state.buffers.items() if n not in frozen and not shared}
        pending = {
            "calls": zero.long(),
            "sums": ops.zeros(state._params),
            "used": ops.map(torch.Tensor.bool, ops.counts(state._params)),
            "total": zero,
            "weight": zero.clone(),
            "overflows": zero.long(),
            "buffers": ops.map(torch.zeros_like, moving),
        }
        return state._with_slot(PENDING, pending)


def has_open_window(state: TrainState) -> bool:
    windows = [tree for name, tree in state._extras.items() if name.split("/")[-1] == PENDING]
    return any(window["calls"].any() for window in windows)


def _add(pending: dict[str, Any], grads: Grads) -> dict[str, Any]:
    assert grads._raw is not None
    layout, used = grads._raw.layout, pending["used"]
    sums = layout.alike(f"state.extras[{PENDING!r}]['sums']", pending["sums"])
    used = used if isinstance(used, FlatTree) else layout.pack_scalars(layout.flatten(used))
    return {
        "calls": pending["calls"] + 1,
        "sums": ops.map(torch.add, sums, grads._times(grads._factor)),
        "used": ops.map(torch.logical_or, used, grads._used),
        "total": pending["total"] + grads.total,
        "weight": pending["weight"] + grads.weight,
        "overflows": pending["overflows"] + grads.metrics.get("overflows", 0),
        "buffers": {name: grads.buffers[name] for name in pending["buffers"]},
    }


def _window(pending: dict[str, Any], last: Grads, due: torch.Tensor) -> Grads:
    parts = dict(last._metrics)
    if "overflows" in parts:
        parts["overflows"] = count_metric(pending["overflows"] * due)
    return last._evolve(
        raw=pending["sums"],
        owned=False,
        factor=torch.ones_like(last._factor),
        used=pending["used"],
        total=torch.where(due, pending["total"], 0).to(last.total.dtype),
        weight=pending["weight"] * due,
        metrics=parts,
    )
