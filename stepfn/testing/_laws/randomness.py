"""The law that randomness is state."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepfn.combinators.steps.optimize import Optimize
from stepfn.compat import torch_private
from stepfn.core import Batch, TrainState
from stepfn.execution.executor import Executor
from stepfn.tensors import prng
from stepfn.testing._case import Case, for_each_part, is_random, own
from stepfn.testing._compare import Broken, Leaves, differ, leaves, outcome
from stepfn.testing._laws.purity import generators

# Operators whose result is all chance, and does not follow from a tensor of probabilities.
_CHANCE = re.compile(
    r"aten\.(rand|normal_|uniform_|exponential_|bernoulli_\.float|native_dropout\.)"
)

_OTHERS: dict[str, Callable[[TrainState, int], TrainState]] = {
    "seed": lambda state, n: state.replace(rng=state.rng + torch.tensor([n, 0])),
    "step": lambda state, n: state.replace(rng=state.rng + torch.tensor([0, n])),
    "microbatch": lambda state, n: state._at(microbatch=(n,)),
}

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
    state = case.first
    if is_random(case.plain.grads, state, case.seen_by(Optimize, batch)):
        for name in ("seed", "step"):
            results = (case.step(_OTHERS[name](case.start, n), own(batch)) for n in range(1, 9))
            if not any(
                differ(_trained(*result), _trained(*case.step(case.start, own(batch))))
                for result in results
            ):
                raise Broken(
                    f"on {case.backend!r}, the random numbers are the same for every {name}",
                    "It has baked them in.",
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
            "A wrap or a schedule draws outside `with seeded(state, tag):`, or a generator object "
            "of its own moves on.",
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


def _trained(state: TrainState, metrics: Any) -> Any:
    state = state._fetched()
    return leaves("", (state.params, state.extras, metrics))
