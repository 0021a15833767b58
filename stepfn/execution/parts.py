"""For a trial of a split: the gradient of some batches together, with each example's own noise."""

from collections.abc import Callable, Iterable

import attrs
import torch

from stepfn.core import Batch, Grads, TrainState
from stepfn.execution.accumulation import Overlapped
from stepfn.execution.executor import STREAMED_BYTES
from stepfn.execution.staged import sandbox_for, varied
from stepfn.trial.compare import Attempt, Verdict, Way, compare
from stepfn.trial.sandbox import Sandbox
from stepfn.trial.summary import GRADIENT, Summary

Run = Callable[[TrainState, Batch], Grads]

# Random numbers are fixed at the first of these that leaves something to learn, as under masking.
_QUANTILES = 0.6, 0.03, 0.97
_MOST_SCALE = 1024.0  # A first loss scale overflows on purpose.


def compare_splits(
    run: Run,
    state: TrainState,
    whole: Iterable[Batch],
    parts: Iterable[Batch],
    *,
    reads_grads: bool = False,
    strict: bool = False,
) -> tuple[Verdict, Sandbox]:
    """If `strict`, chance excuses no difference."""
    if (totals := state._scope.totals) is not None:
        state = state._within(totals=totals._replace(verdicts={}))
    if (scaler := state.scaler) is not None:
        state = state._evolve(
            scaler=attrs.evolve(scaler, scale=scaler.scale.clamp(max=_MOST_SCALE))
        )
    state = state._within(executor=None, differentiated=False)._at(examples=None, last=False)

    def way(batches: Iterable[Batch], sandbox: Sandbox) -> Way:
        def summarise(attempt: Attempt) -> Summary:
            summary, total, weight, means = Summary(state._skeleton.layout), 0.0, 0.0, []
            given = _into(summary, varied(state, attempt), reads_grads)
            for batch in batches:
                with torch.no_grad(), sandbox.watching():
                    grads = run(given, batch)
                summary.add_gradient(grads._raw, grads._used, grads._factor)
                total, weight = total + grads.total.item(), weight + grads.weight.item()
                means.append(grads.total.item() / (grads.weight.item() or 1))
                del grads
            summary.divide(weight)
            summary.add_number("the loss", total / (weight or 1), rounding=max(map(abs, means)))
            summary.add_number("the weight", weight)
            summary.void = not weight
            # Where all examples have one loss, as at DPO's start, no weighting can be wrong.
            summary.degenerate = len(means) > 1 and len(set(means)) == 1
            summary.of_all_ranks(state._skeleton.layout, state.device)
            return summary.judge(GRADIENT).judge("the loss")

        return summarise

    for quantile in _QUANTILES:
        sandbox = sandbox_for(state, quantile)
        verdict = compare(
            way(whole, sandbox), way(parts, sandbox), sandbox, state.device, not strict
        )
        if not (verdict.obstacle and sandbox.has_drawn):
            break
    return verdict, sandbox


def _into(summary: Summary, state: TrainState, reads_grads: bool) -> TrainState:
    """A large gradient goes there as it is made, and none goes where the call's own do."""
    layout, backprop = state._skeleton.layout, state._scope.backprop
    if backprop is not None and not isinstance(backprop, Overlapped):
        return state._within(backprop=backprop.into(summary))
    streams = layout.bytes >= STREAMED_BYTES and not (reads_grads or layout.shard_spec)
    return state._within(backprop=Overlapped(summary) if streams else None)
