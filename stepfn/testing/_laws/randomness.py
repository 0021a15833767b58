"""The law that randomness is state, and how the other laws keep chance out of a comparison."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from stepfn.combinators.steps.optimize import Optimize
from stepfn.compat import torch_private
from stepfn.core import Batch, GradFn, TrainState
from stepfn.execution.executor import Executor
from stepfn.tensors import prng
from stepfn.testing._case import Case, Law, for_each_part, own
from stepfn.testing._compare import Broken, Exempt, Inconclusive, Leaves, differ, leaves, outcome
from stepfn.testing._laws.purity import generators
from stepfn.trial.sandbox import sampler_name

# Operators whose result is all chance, and does not follow from a tensor of probabilities.
_CHANCE = re.compile(
    r"aten\.(rand|normal_|uniform_|exponential_|bernoulli_\.float|native_dropout\.)"
)

_OTHERS: dict[str, Callable[[TrainState, int], TrainState]] = {
    "seed": lambda state, n: state.replace(rng=state.rng + torch.tensor([n, 0])),
    "step": lambda state, n: state.replace(rng=state.rng + torch.tensor([0, n])),
    "microbatch": lambda state, n: state._at(microbatch=(n,)),
}

DRAWS = "the step draws random numbers in eval mode too"
_RESEEDED = (
    "The loss or a wrap seeds a generator itself. Leave out manual_seed() and seed(): a step seeds "
    "the global generators."
)


def randomness(case: Case, batch: Batch) -> None:
    check_ignores_generators(case, case.start, batch)
    state = case.first
    first = _draws(case, state, batch)
    telling = [i for i, x in enumerate(first) if x.numel() >= 12 and len(x.unique()) > 1]
    for name, other in _OTHERS.items() if telling else ():
        alike = set(telling)
        for n in (1, 2, 3):
            drawn = _draws(case, other(state, n), batch)
            alike = {i for i in alike if i < len(drawn) and torch.equal(drawn[i], first[i])}
        if alike:
            shape = tuple(first[min(alike)].shape)
            raise Broken(
                f"a random tensor of shape {shape} is the same for every {name}", _RESEEDED
            )
    ends = [_ends(case, _OTHERS["seed"](state, n), batch) for n in (0, 1)]
    for one, other_end in zip(*ends, strict=False):
        for name in one:
            if not differ({name: one[name]}, {name: other_end[name]}):
                raise Broken(f"{name} has the same random numbers for every seed", _RESEEDED)

    if case.backend != "eager":
        _not_baked_in(case, batch)


@for_each_part
def _not_baked_in(case: Case, batch: Batch) -> None:
    def trained(state: TrainState) -> Leaves:
        state, metrics = case.step(state, own(batch))
        state = state._fetched()
        return leaves("", (state.params, state.extras, metrics))

    if is_random(case.plain.grads, case.first, case.seen_by(Optimize, batch)):
        for name in ("seed", "step"):
            others = (_OTHERS[name](case.start, n) for n in range(1, 9))
            if not any(differ(trained(other), trained(case.start)) for other in others):
                raise Broken(
                    f"on {case.backend!r}, the random numbers are the same for every {name}",
                    "The backend has compiled them in as constants.",
                )


def check_ignores_generators(case: Case, state: TrainState, batch: Batch) -> TrainState:
    """The next state, if it is the same wherever the global generators stand."""
    runs = []
    for seed in (1, 2):
        with prng.host_generators(seed):
            new, metrics = case.step(state.clone(), own(batch))
        runs.append(outcome(new, metrics))
    if changed := differ(runs[0], runs[1], case.exactness):
        raise Broken(
            f"with other global generators, {changed}",
            "A wrap or a schedule draws outside `with seeded(state, tag):`, or uses a generator "
            "object of its own.",
        )
    return new


def _draws(case: Case, state: TrainState, batch: Batch) -> list[Tensor]:
    drawn = []

    def note(operator: Any, arguments: Any, result: Any) -> None:
        if _CHANCE.match(str(operator)):
            drawn.append((result[-1] if isinstance(result, tuple) else result).detach().clone())

    given = own(batch)
    with torch_private.watching_operators(note):
        case.plain(state, given)
    return drawn


def _ends(case: Case, state: TrainState, batch: Batch) -> list[Leaves]:
    """Where the generators stand at the end of each block that borrows them."""
    ends = []

    class Noting(Executor):
        @contextmanager
        def seed_device(self, *arguments: Any) -> Iterator[None]:
            with super().seed_device(*arguments):
                yield
                ends.append(generators(state))

    case.plain(state._within(executor=Noting()), own(batch))
    return ends


class _Draw(NamedTuple):
    name: str
    settings: list[object]  # What it was asked for, apart from a shape.
    sample: Tensor


class Noise:
    """What torch's samplers gave in one pass. It is false if none was called.

    It gives each example the same random numbers in another pass, such as one over its microbatch.
    """

    def __init__(self) -> None:
        self._draws: list[_Draw] = []
        self._axes: dict[int, int] = {}  # where a draw has its examples, as a smaller pass shows

    def __bool__(self) -> bool:
        return bool(self._draws)

    @property
    def is_per_example(self) -> bool:
        """Whether replays have shown each draw to have rows for each example."""
        return len(self._axes) == len(self._draws)

    def recording(self) -> AbstractContextManager[None]:
        def note(operator: Any, arguments: Any, result: Any) -> None:
            if draw := _as_draw(operator, arguments, result):
                self._draws.append(draw._replace(sample=result.detach().clone()))

        return cast(AbstractContextManager[None], torch_private.watching_operators(note))

    @contextmanager
    def replaying(self, rows: Sequence[int] = (0,), size: int = 1) -> Iterator[None]:
        """For a pass over those `rows` of the `size` examples; by default, over all as they were.

        A draw whose shape does not follow the batch is repeated whole.
        """
        pending, misfits = enumerate(self._draws), []

        def note(operator: Any, arguments: Any, result: Any) -> None:
            if draw := _as_draw(operator, arguments, result):
                index, recorded = next(pending, (0, None))
                fits = recorded is not None and recorded[:2] == draw[:2]
                if fits and (sample := self._rows(index, result.shape, rows, size)) is not None:
                    result.copy_(sample)
                else:
                    misfits.append(draw.name)

        with torch_private.watching_operators(note) if self else nullcontext():
            yield
        if names := misfits or [draw.name for _, draw in pending]:
            raise Inconclusive(f"the random numbers of {names[0]} cannot be fixed for each example")

    def _rows(self, index: int, shape: torch.Size, rows: Sequence[int], size: int) -> Tensor | None:
        """An example may have several adjacent rows, as where its tokens are flattened."""
        sample = self._draws[index].sample
        if len(shape) != sample.ndim:
            return None
        changed = (axis for axis, length in enumerate(shape) if length != sample.shape[axis])
        axis = next(changed, self._axes.get(index))
        if axis is None:
            return sample
        if sample.shape[axis] % size:
            return None
        self._axes[index] = axis
        by_example = sample.unflatten(axis, (size, sample.shape[axis] // size))
        chosen = torch.tensor(rows, dtype=torch.int64, device=sample.device)
        sample = by_example.index_select(axis, chosen).flatten(axis, axis + 1)
        return sample if sample.shape == shape else None


def _as_draw(operator: Any, arguments: Any, result: Any) -> _Draw | None:
    if (name := sampler_name(operator)) is None:
        return None
    args, kwargs = arguments
    numbers = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, int | float)]
    if name == "multinomial":  # which may choose among the examples
        numbers.append(args[0].shape[-1])
    return _Draw(f"{name}()", [result.dtype, *numbers], result)


def is_random(grads: GradFn, state: TrainState, batch: Batch, fixed: Noise | None = None) -> bool:
    """Whether the result follows the seed, even with the `fixed` noise in place of its own."""

    def drawn(seed: int) -> Any:
        with (fixed or Noise()).replaying():
            result = grads(state.replace(rng=state.rng + seed), own(batch))
        return leaves("", (result.total, result.sums, result.metrics))

    first = drawn(0)
    return any(differ(drawn(seed), first, 1e-7) for seed in range(1, 6))


def beyond_chance(law: Law) -> Law:
    """Count a difference only if other seeds give it too: `is_random` misses a rare branch."""

    def finding(case: Case, batch: Batch, seed: int) -> str | None:
        try:
            case.seed = 100 * seed
            with prng.host_generators(case.seed):
                law(case, batch)
        except (Broken, Exempt) as raised:
            return str(raised.args[0]).partition(" differs by")[0]
        finally:
            case.seed = 0
        return None

    def checked(case: Case, batch: Batch) -> None:
        try:
            law(case, batch)
        except Broken as broken:
            first = broken.args[0].partition(" differs by")[0]
            if all(finding(case, batch, seed) == first for seed in range(1, 5)):
                raise
            raise Exempt(DRAWS) from None

    return checked
