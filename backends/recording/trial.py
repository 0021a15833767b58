"""The trial of a recorded step against the step as it is written."""

from collections.abc import Callable

from stepfn import Step, TrainState
from stepfn._backend_api import (
    Attempt,
    Batch,
    CannotCompare,
    Metrics,
    Summary,
    Verdict,
    against_uncompiled,
    ops,
    step_summary,
    varied,
)

from .state_form import PackedState, pack

Result = tuple[TrainState, Metrics]


def try_recording(
    step: Step,
    state: TrainState,
    batch: Batch,
    replay: Callable[[TrainState, PackedState], Result | None],
) -> Verdict:
    """`replay` gets a copy of the state, which it may write over."""
    state = state._within(donate=False)  # a twin, so that the caller's stays packed
    form = pack(state).form

    def plain(given: TrainState, attempt: Attempt) -> Summary:
        old = varied(given, attempt)
        return step_summary(old, *step(old, batch))

    def recorded(given: TrainState, attempt: Attempt) -> Summary:
        old = varied(given, attempt)
        params, opt_state = ops.clone((old._params, old._opt_state))
        packed = pack(own := old._evolve(params=params, opt_state=opt_state))
        if packed.form.key != form.key or (result := replay(own, packed)) is None:
            raise CannotCompare("the recording does not serve this call")
        return step_summary(old, *result)

    return against_uncompiled(state, plain, recorded)
