"""Trying laws on many batches, and shrinking a failure."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st

from .. import _random
from .._errors import ArgumentError, check_count
from .._pytree import Tree
from .._stack import Batch, GradFn, Step
from ._agreement import backends_agree, faithful
from ._case import Case, own
from ._compare import Broken, LawError
from ._drawing import randomness
from ._purity import donation, pure, resumable, settings_kept, stable
from ._real_ranks import on_ranks
from ._skipping import skip
from ._splitting import split_invariant

Batches = st.SearchStrategy[Batch] | Sequence[Batch]

LAWS: dict[str, tuple[str, Callable[[Case, Batch], None]]] = {
    "pure": ("Pure", pure),
    "stable": ("Stable", stable),
    "split_invariant": ("Split-invariant", split_invariant),
    "skip": ("A skip is total", skip),
    "randomness": ("Randomness is state", randomness),
    "resumable": ("Resumable", resumable),
    "backends_agree": ("Backends agree", backends_agree),
    "donation": ("Donation is loud", donation),
    "faithful": ("Faithful", faithful),
}


def check_step(
    step: Step | GradFn,
    model: Any,
    batches: Batches,
    *,
    carry: Tree = None,
    exempt: Collection[str] = (),
    backend: str = "eager",
    ranks: int = 1,
    max_examples: int = 12,
) -> None:
    """Try each law that applies, and raise `LawError` for the first that is broken.

    `batches` is a strategy, such as `batches_like(example)`, or a list of batches. `exempt` names
    laws to leave out. The step runs on `backend`, whatever it was compiled for. With `ranks`, it
    also runs on so many real processes.
    """
    exempt = [exempt] if isinstance(exempt, str) else exempt
    if unknown := set(exempt) - set(LAWS):
        raise ArgumentError(f"exempt names {min(unknown)!r}, but the laws are {list(LAWS)}.")
    check_count("ranks", ranks)
    names = [name for name in LAWS if name not in exempt]
    case, tried = _check(names, step, model, batches, carry, backend, max_examples)
    if ranks > 1:
        try:
            on_ranks(case, tried[-4:], ranks, compare="split_invariant" in names)
        except Broken as broken:
            raise failure("split_invariant", broken, None) from None


class Law(Protocol):
    def __call__(
        self,
        step: Step | GradFn,
        model: Any,
        batches: Batches,
        *,
        carry: Tree = None,
        backend: str = "eager",
        max_examples: int = 12,
    ) -> None: ...


def _alone(name: str) -> Law:
    def check(
        step: Step | GradFn,
        model: Any,
        batches: Batches,
        *,
        carry: Tree = None,
        backend: str = "eager",
        max_examples: int = 12,
    ) -> None:
        _check([name], step, model, batches, carry, backend, max_examples)

    check.__name__ = check.__qualname__ = f"check_{name}"
    check.__doc__ = f'`check_step` for the law "{LAWS[name][0]}" alone.'
    return check


check_pure = _alone("pure")
check_stable = _alone("stable")
check_split_invariant = _alone("split_invariant")
check_skip = _alone("skip")
check_randomness = _alone("randomness")
check_resumable = _alone("resumable")
check_backends_agree = _alone("backends_agree")
check_donation = _alone("donation")
check_faithful = _alone("faithful")


def _check(
    names: list[str], step: Any, model: Any, batches: Any, carry: Tree, backend: str, examples: int
) -> tuple[Case, list[Batch]]:
    """Returns the batches that the step takes. One that it refuses says nothing of the laws."""
    if not (isinstance(batches, st.SearchStrategy) or (isinstance(batches, list) and batches)):
        raise ArgumentError(
            "batches must be a Hypothesis strategy or a list of batches. For one example batch, "
            "pass batches_like(example)."
        )
    check_count("max_examples", examples)
    with _random.host_generators(0):
        case, tried, refusals = Case(step, model, carry, backend), [], []

        def takes(batch: Batch) -> bool:
            try:
                case.plain(case.first.clone(), own(batch))
            except Exception as error:
                refusals.append(error)
                return False
            tried.append(batch)
            return True

        with settings_kept():
            for name in names:
                _try(name, case, batches, takes, examples)
                if not tried:
                    raise refusals[-1]
    return case, tried


def _try(
    name: str, case: Case, batches: Any, takes: Callable[[Batch], bool], examples: int
) -> None:
    failures = []

    def attempt(batch: Batch) -> None:
        try:
            with settings_kept():
                fit = takes(batch)
            if fit:
                LAWS[name][1](case, batch)
        except Broken as broken:
            failures.append(failure(name, broken, batch))
            raise failures[-1] from None

    if isinstance(batches, list):
        for batch in batches:
            attempt(batch)
        return
    search = settings(
        max_examples=examples,
        phases=[Phase.generate, Phase.shrink],
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    try:
        for_all: Any = given(batches)
        search(for_all(attempt))()
    except Exception:
        if not failures:  # An impure step may not fail twice, which Hypothesis would object to.
            raise
    if failures:
        raise failures[-1].with_traceback(None) from None


def failure(name: str, broken: Broken, batch: Batch) -> LawError:
    found, cause = broken.args
    text = repr(batch)
    shown = (
        "" if batch is None else f"\nThe batch: {text if len(text) < 1500 else text[:1500] + '...'}"
    )
    error = LawError(f'The law "{LAWS[name][0]}" ({name}) is broken: {found}.\n{cause}{shown}')
    error.law, error.batch = name, batch
    return error
