"""Trying laws on many batches, and shrinking a failure."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from stepfn.combinators.steps.repeat import each_step
from stepfn.core import Batch, GradFn, Metrics, Step, TrainState
from stepfn.core.layer import is_users, layers, rebuilt
from stepfn.debug import explain
from stepfn.errors import ArgumentError, StepfnWarning, check_count
from stepfn.metrics.merge import values_of
from stepfn.metrics.steps import innermost, of_part, prefixes
from stepfn.tensors import prng
from stepfn.tensors.pytree import Tree
from stepfn.testing._case import Case, own, unsplit
from stepfn.testing._compare import Broken, Exempt, Inconclusive, LawError
from stepfn.testing._laws.agreement import backends_agree, faithful
from stepfn.testing._laws.purity import (
    check_resumes,
    donation,
    pure,
    pure_update,
    resumable,
    settings_kept,
    skip,
    skipped_update,
    stable,
    stable_update,
)
from stepfn.testing._laws.randomness import check_ignores_generators, randomness
from stepfn.testing._laws.split_invariance import on_ranks, split_invariant
from stepfn.testing._strategies import Needed
from stepfn.trial.compare import suspended

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Batches: TypeAlias = "SearchStrategy[Batch] | Sequence[Batch]"

hypothesis = Needed("hypothesis")

LAWS: dict[str, tuple[str, Callable[[Case, Batch], None]]] = {
    "pure": ("Pure", pure),
    "stable": ("Stable", stable),
    "randomness": ("Randomness is state", randomness),  # first, since a fixed seed spoils a split
    "split_invariant": ("Split-invariant", split_invariant),
    "skip": ("A skip is total", skip),
    "resumable": ("Resumable", resumable),
    "backends_agree": ("Backends agree", backends_agree),
    "donation": ("Donation is loud", donation),
    "faithful": ("Faithful", faithful),
}

# For a long run, each law's check of one call. It gives the next state, or `None` to end the run.
_LONG_RUNS: dict[str, Callable[[Case, TrainState, Batch], TrainState | None]] = {
    "pure": pure_update,
    "stable": stable_update,
    "randomness": check_ignores_generators,
    "skip": skipped_update,
    "resumable": lambda case, state, batch: case.step(state, own(batch))[0],
}
_UPDATES = 6  # so that a combinator meets a count of five both before an update and after one
_TRIES = 4 * _UPDATES  # since some are skipped, as while a loss scale settles


def check_step(
    step: Step | GradFn,
    model: Any,
    batches: Batches,
    *,
    carry: Tree = None,
    exempt: Collection[str] = (),
    backend: str = "eager",
    ranks: int = 1,
    max_examples: int = 10,
) -> dict[str, str]:
    """Try each law on your own step and model.

    The result names the laws that did not apply, and why. A `StepfnWarning` tells of them too.

    `backends_agree` needs a `backend`, and is left out silently without one. With `ranks`, the step
    and the model are sent to the processes with cloudpickle.

    Args:
        step: A step or a gradient function.
        model: What `step.init` takes. Keep it small, since each law takes many steps.
        batches: A list of batches, or a Hypothesis strategy such as `batches_like(example)`.
        carry: The first carry, if the loss has one.
        exempt: The names of laws to leave out, such as `"split_invariant"`.
        backend: The backend on which the step runs, whatever it was compiled for.
        ranks: Also run it on this many real processes.
        max_examples: How many batches are taken from a strategy.

    Raises:
        LawError: For the first law that is broken, with the smallest batch that breaks it.

    Examples:
        >>> step = sf.make_step(lambda w, x: (w * x).mean(), optim.adam(), microbatches=2)
        >>> list(testing.check_step(step, torch.ones(2), [torch.randn(4, 2)]))
        ['backends_agree']
    """
    exempt = [exempt] if isinstance(exempt, str) else exempt
    if unknown := set(exempt) - set(LAWS):
        raise ArgumentError(f"exempt names {min(unknown)!r}, but the laws are {list(LAWS)}.")
    check_count("ranks", ranks)
    names = [name for name in LAWS if name not in exempt]
    case, tried, left_out = _check(names, step, model, batches, carry, backend, max_examples)
    if ranks > 1:
        try:
            on_ranks(case, tried[-4:], ranks, compare="split_invariant" in names)
        except Broken as broken:
            raise failure("split_invariant", broken, None) from None
    _tell(left_out, backend)
    return left_out


class Law(Protocol):
    def __call__(
        self,
        step: Step | GradFn,
        model: Any,
        batches: Batches,
        *,
        carry: Tree = None,
        backend: str = "eager",
        max_examples: int = 10,
    ) -> dict[str, str]: ...


_ALONE = """`check_step` for the law "{title}" alone. It returns the same dict.

Args:
    step: A step or a gradient function.
    model: What `step.init` takes. Keep it small.
    batches: A list of batches, or a Hypothesis strategy such as `batches_like(example)`.
    carry: The first carry, if the loss has one.
    backend: The backend on which the step runs.
    max_examples: How many batches are taken from a strategy.

Raises:
    LawError: If the law is broken.

Examples:
    >>> step = sf.make_step(lambda w, x: (w * x).mean(), optim.adam())
    >>> left_out = testing.check_{name}(step, torch.ones(2), [torch.randn(4, 2)])
"""


def _alone(name: str) -> Law:
    def check(
        step: Step | GradFn,
        model: Any,
        batches: Batches,
        *,
        carry: Tree = None,
        backend: str = "eager",
        max_examples: int = 10,
    ) -> dict[str, str]:
        left_out = _check([name], step, model, batches, carry, backend, max_examples)[2]
        _tell(left_out, backend)
        return left_out

    check.__name__ = check.__qualname__ = f"check_{name}"
    check.__doc__ = _ALONE.format(title=LAWS[name][0], name=name)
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
) -> tuple[Case, list[Batch], dict[str, str]]:
    # By its name, since Hypothesis need not be installed.
    is_strategy = any(cls.__name__ == "SearchStrategy" for cls in type(batches).__mro__)
    if not (batches if isinstance(batches, list) else is_strategy):
        raise ArgumentError(
            "batches must be a Hypothesis strategy or a list of batches. For one example batch, "
            "pass batches_like(example)."
        )
    check_count("max_examples", examples)
    left_out = {}
    with prng.host_generators(0), _each_warning_once(), settings_kept(), suspended():
        gate = _Gate(case := Case(step, model, carry, backend))
        for name in names:
            if reason := _try(name, case, batches, gate, examples):
                left_out[name] = reason
    return case, gate.taken, left_out


def check_laws(step: Step, model: Any, batches: list[Batch], backend: str) -> Callable[[str], None]:
    """A function that tries one law by its name. All its calls share what has been compiled."""
    make_case = functools.cache(lambda: Case(step, model, None, backend))

    def check(name: str) -> None:
        with prng.host_generators(0), settings_kept(), suspended():
            _try(name, make_case(), batches, _Gate(make_case()), 1)

    return check


def _tell(left_out: dict[str, str], backend: str) -> None:
    """Warn whoever called the check, except of a backend that they did not ask for."""
    if names := [name for name in left_out if name != "backends_agree" or backend != "eager"]:
        reasons = "".join(f"  {name}: {left_out[name]}\n" for name in names)
        warnings.warn(
            "These laws could not be checked:\n"
            f"{reasons}To accept that, call check_step(..., exempt={names}).",
            StepfnWarning,
            stacklevel=3,
        )


class _Gate:
    """Lets through the batches that the step takes. One that it refuses says nothing of a law."""

    def __init__(self, case: Case) -> None:
        self.taken: list[Batch] = []
        self.last_teaches = False  # whether the last that was taken can make an update
        self._case, self._refusal, self._trains = case, Exception(), False

    def takes(self, batch: Batch) -> bool:
        case = self._case
        try:
            with settings_kept():
                steps = self._outcomes(case.plain, batch)
                if any("loss_scale" in x and x.get("dropped", 0) for x in steps):
                    # It may only be that the first loss scale is too large for fp16.
                    steps = self._outcomes(rebuilt(case.plain, unsplit), batch)
                if not self.taken:
                    case.learn_dtypes(batch)
        except Exception as error:
            self._refusal = error
            return False
        self.taken.append(batch)
        sound = [x for x in steps if (x["loss"].isfinite() if "loss_scale" in x else x["finite"])]
        self._trains |= any(x["weight"] or not x.get("dropped", 0) for x in sound)
        self.last_teaches = any(x["weight"] for x in sound)
        return True

    def _outcomes(self, step: Step, batch: Batch) -> list[Metrics]:
        """The metrics of each part, in each step of a first call."""
        case, state = self._case, self._case.first.clone()
        result = case.update(step, state, batch) if case.parts else step(state, own(batch))
        steps = map(values_of, each_step(step, *result))
        return [of_part(x, prefix) for x in steps for prefix in innermost(prefixes(x)) or [""]]

    def require_some(self) -> None:
        if not self.taken:
            raise self._refusal
        if not self._trains:
            why = explain(self._case.plain, self._case.first, self.taken[-1])
            raise ArgumentError(f"No batch gives a finite gradient to check the laws on. {why}")


@contextmanager
def _each_warning_once() -> Iterator[None]:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StepfnWarning)
            yield
    finally:
        for found in {str(found.message)[:60]: found for found in caught}.values():
            warnings.warn_explicit(found.message, found.category, found.filename, found.lineno)


def _try(name: str, case: Case, batches: Any, gate: _Gate, examples: int) -> str | None:
    """The reason, if the law applies to none of the batches, or cannot judge the step."""
    failures: list[LawError] = []
    reasons: list[str | None] = []
    doubts: list[str] = []
    runs_long = name in _LONG_RUNS and any(map(is_users, layers(case.plain)))

    def attempt(batch: Batch) -> None:
        nonlocal runs_long
        try:
            if gate.takes(batch):
                LAWS[name][1](case, batch)
                if runs_long and gate.last_teaches:
                    _long_run(name, case, batch)
                    runs_long = False  # One batch is enough.
                reasons.append(None)
        except Inconclusive as doubt:
            doubts.append(str(doubt))
        except Exempt as exempt:
            reasons.append(str(exempt))
        except Broken as broken:
            failures.append(failure(name, broken, batch))
            raise failures[-1] from None

    try:
        _for_all(batches, attempt, examples)
    except Exception:
        if not failures:  # An impure step may not fail twice, which Hypothesis would object to.
            raise
    if failures:
        raise failures[-1].with_traceback(None) from None
    gate.require_some()
    if doubts:
        return doubts[0]
    return reasons[0] if reasons and all(reasons) else None


def _long_run(name: str, case: Case, batch: Batch) -> None:
    """A law over several updates, for a user's combinator that acts only on some of them."""
    state = case.start.clone()
    for _ in range(_TRIES * case.calls):
        count = int(state._fetched().counters.updates)
        try:
            if count >= _UPDATES or (new := _LONG_RUNS[name](case, state, batch)) is None:
                break
        except Broken as broken:
            found, cause = broken.args
            raise Broken(f"in update {count + 1}, {found}", cause) from None
        state = new
    # Saved late and resumed for long: what a combinator hides is then set, and set again.
    if name == "resumable":
        check_resumes(case, state, batch, _UPDATES)


def _for_all(batches: Any, attempt: Callable[[Batch], None], examples: int) -> None:
    if isinstance(batches, list):
        for batch in batches:
            attempt(batch)
        return
    search = hypothesis.settings(
        max_examples=examples,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    search(hypothesis.given(batches)(attempt))()


def failure(name: str, broken: Broken, batch: Batch) -> LawError:
    found, cause = broken.args
    text = repr(batch)
    text = text if len(text) < 1500 else text[:1500] + "..."
    shown = "" if batch is None else f"\nThe batch: {text}"
    error = LawError(f'The law "{LAWS[name][0]}" ({name}) is broken: {found}.\n{cause}{shown}')
    error.law, error.batch = name, batch
    return error
