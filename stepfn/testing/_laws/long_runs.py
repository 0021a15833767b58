"""The laws over several updates, for a user's layer that acts only on some of them."""

from collections.abc import Callable

from stepfn.core import Batch, TrainState
from stepfn.testing._case import Case, Law, own
from stepfn.testing._compare import Broken, differ
from stepfn.testing._laws.purity import check_form, check_resumes, form, pure_call
from stepfn.testing._laws.randomness import check_ignores_generators
from stepfn.testing._laws.skip import check_total, skips

_UPDATES = 6  # so that a layer meets a count of five both before an update and after one
_TRIES = 4 * _UPDATES  # since some are skipped, as while a loss scale settles

Advance = Callable[[TrainState], TrainState | None]


def _walk(case: Case, advance: Advance) -> TrainState:
    """From the first state until it has enough updates, or until `advance` gives `None`."""
    state = case.start.clone()
    for _ in range(_TRIES * case.calls):
        count = int(state._fetched().counters.updates)
        try:
            if count >= _UPDATES or (new := advance(state)) is None:
                break
        except Broken as broken:
            found, cause = broken.args
            raise Broken(f"in update {count + 1}, {found}", cause) from None
        state = new
    return state


def _pure(case: Case, batch: Batch) -> None:
    def advance(state: TrainState) -> TrainState | None:
        new = pure_call(case, state, batch, times=2)
        return None if differ(form(new), form(state)) else new  # which is for `stable` to tell

    _walk(case, advance)


def _stable(case: Case, batch: Batch) -> None:
    def advance(state: TrainState) -> TrainState:
        check_form(case, new := case.step(state, own(batch))[0])
        return new

    _walk(case, advance)


def _randomness(case: Case, batch: Batch) -> None:
    def advance(state: TrainState) -> TrainState:
        return check_ignores_generators(case, state, batch)

    _walk(case, advance)


def _skip(case: Case, batch: Batch) -> None:
    def advance(state: TrainState) -> TrainState | None:
        if (skipped := next(skips(case, state, batch), None)) is None:
            return None
        check_total(case, state, batch, *skipped)
        return case.update(case.step, state, batch)[0]

    _walk(case, advance)


def _resumable(case: Case, batch: Batch) -> None:
    """Saved late and resumed for long: what a layer hides is then set, and set again."""
    state = _walk(case, lambda state: case.step(state, own(batch))[0])
    check_resumes(case, state, batch, _UPDATES)


LONG_RUNS: dict[str, Law] = {
    "pure": _pure,
    "stable": _stable,
    "randomness": _randomness,
    "skip": _skip,
    "resumable": _resumable,
}
