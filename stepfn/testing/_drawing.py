"""The law that randomness is state."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _random, _torch
from .._stack import Batch
from .._state import TrainState
from ._case import Case, is_random, own
from ._compare import Broken, differ, leaves, outcome

# Operators whose result is all chance, and does not follow from a tensor of probabilities.
_CHANCE = re.compile(
    r"aten\.(rand|normal_|uniform_|exponential_|bernoulli_\.float|native_dropout\.)"
)

_OTHERS: dict[str, Callable[[TrainState, int], TrainState]] = {
    "seed": lambda state, n: state.replace(rng=state.rng + torch.tensor([n, 0])),
    "step": lambda state, n: state.replace(rng=state.rng + torch.tensor([0, n])),
    "microbatch": lambda state, n: state._under(microbatch=(n,)),
}


def randomness(case: Case, batch: Batch) -> None:
    state, runs = case.first, []
    for seed in (1, 2):
        with _random.host_generators(seed):
            runs.append(outcome(*case.step(state.clone(), own(batch))))
    if changed := differ(runs[0], runs[1], case.exactness):
        raise Broken(
            f"with other global generators, {changed}",
            "A wrap or a schedule draws outside `with seeded(state, tag):`, or a generator object "
            "of its own moves on.",
        )

    first = _draws(case, state, batch)
    telling = [i for i, x in enumerate(first) if x.numel() >= 12 and len(x.unique()) > 1]
    for name, other in _OTHERS.items() if telling else ():
        alike = set(telling)
        for n in (1, 2, 3):
            drawn = _draws(case, other(state, n), batch)
            alike = {i for i in alike if i < len(drawn) and torch.equal(drawn[i], first[i])}
        if alike:
            raise Broken(
                f"a draw of shape {tuple(first[min(alike)].shape)} is the same for every {name}",
                "The loss or a wrap seeds a generator itself. Leave out manual_seed(): a step "
                "seeds the global generators.",
            )

    if case.backend != "eager" and is_random(
        case.plain.grads, state, case.seen_by("optimize", batch)
    ):
        for name in ("seed", "step"):
            results = (case.step(_OTHERS[name](state, n), own(batch)) for n in range(1, 9))
            if not any(
                differ(_trained(*result), _trained(*case.step(state, own(batch))))
                for result in results
            ):
                raise Broken(
                    f"on {case.backend!r}, draws are the same for every {name}",
                    "It has baked them in.",
                )


def _draws(case: Case, state: TrainState, batch: Batch) -> list[Tensor]:
    drawn = []

    def note(operator: Any, result: Any) -> None:
        if _CHANCE.match(str(operator)):
            drawn.append((result[-1] if isinstance(result, tuple) else result).detach().clone())

    given = own(batch)
    with _torch.watching_operators(note):
        case.plain(state, given)
    return drawn


def _trained(state: TrainState, metrics: Any) -> Any:
    return leaves("", (state.params, state.extras, metrics))
