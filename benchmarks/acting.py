"""One action of a small policy: `python -m benchmarks.acting`.

Each call gets another state from a compiled step, as in a loop that acts and learns in turn.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

import stepfn as sf

Policy = Callable[[nn.Module, Tensor], Tensor]

POLICIES: dict[str, Policy] = {
    "greedy": lambda model, x: model(x),
    "Gaussian": lambda model, x: Normal(model(x), 0.1, validate_args=False).sample().tanh(),
    "categorical": lambda model, x: Categorical(logits=model(x), validate_args=False).sample(),
}


def microseconds(act: Callable[[Any], Tensor], given: list[Any]) -> float:
    start = time.perf_counter()
    for each in given:
        act(each)
    return (time.perf_counter() - start) / len(given) * 1e6


def race(policy: Policy, calls: int, rounds: int) -> dict[str, float]:
    model = nn.Sequential(
        nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)
    )
    step = sf.compile(sf.make_step(lambda model, x: model(x).square().mean(), sf.optim.adam()))
    x, states = torch.randn(1, 8), [step.init(model)]
    for _ in range(calls):
        states.append(step(states[-1], x)[0])
    plain, compiled = sf.forward(policy), sf.compile(sf.forward(policy))
    module, by_torch = copy.deepcopy(model).eval(), torch.compile(policy)
    entrants: dict[str, Callable[[Any], Tensor]] = {
        "The module": lambda _: policy(module, x),
        "`torch.compile`": lambda _: by_torch(module, x),
        "`forward`": lambda state: plain(state, x),
        "`forward`, compiled": lambda state: compiled(state, x),
    }
    times: dict[str, list[float]] = {name: [] for name in entrants}
    with torch.no_grad():
        for _ in range(rounds + 1):
            for name, act in entrants.items():
                times[name].append(microseconds(act, states[1:]))
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", help=f"of {[*POLICIES]}; by default all")
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Policy | Entrant | µs | Times the module's |\n|---|---|---|---|")
    for name in options.policies or POLICIES:
        found = race(POLICIES[name], options.calls, options.rounds)
        for entrant, took in found.items():
            print(f"| {name} | {entrant} | {took:.1f} | {took / found['The module']:.2f} |")


if __name__ == "__main__":
    main()
