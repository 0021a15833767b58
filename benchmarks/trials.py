"""What the trials cost: `python -m benchmarks.trials [CASE ...]`.

Each case runs with its trials and without, each time in a process of its own. Their time is taken
with a clock around them, since it is less than the difference between two equal runs.
"""

import argparse
import functools
import itertools
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

import stepfn as sf
from stepfn import optim
from stepfn.execution import bare_loss, rehearsal, staged
from stepfn.padding import Trimming
from stepfn.tensors.flat import storage
from stepfn.trial import compare

from .scaling import DEVICE
from .worker import peak_during
from .workloads import GPT, MLP, WORKLOADS, Tokens, Vectors, Workload


class Case(NamedTuple):
    workload: Workload
    compiled: bool = True
    microbatches: int = 1
    trimmed: bool = False


_SMALL_GPT = Workload(GPT, (2, 128, 4, 128, 512), Tokens(128, 512), 16)
CASES = {
    "small mlp": Case(Workload(MLP, (2, 64), Vectors(64), 32)),
    "mlp": Case(WORKLOADS["mlp"]),
    "tiny gpt": Case(WORKLOADS["tiny-gpt"], microbatches=2),
    "largest graph": Case(Workload(MLP, (15, 512), Vectors(512), 256)),
    "wide mlp": Case(Workload(MLP, (12, 1024), Vectors(1024), 64)),
    "uncompiled": Case(WORKLOADS["tiny-gpt"], compiled=False, microbatches=2),
    "trimmed": Case(_SMALL_GPT, compiled=False, trimmed=True),
}


class Score(NamedTuple):
    first_step: float
    run: float
    in_trials: float
    resident: int  # the process's peak, in KiB


def padded_loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    x = model.tokens(batch["x"]) + model.positions[: batch["x"].shape[1]]
    return F.cross_entropy(F.linear(model.blocks(x), model.tokens.weight).mT, batch["y"])


def training(case: Case, tried: bool, stack: ExitStack) -> tuple[Callable[[], float], int]:
    """A function that makes one step, and the bytes of the state."""
    if not tried:
        stack.enter_context(compare.suspended())
        stack.enter_context(mock.patch.object(Trimming, "allows", lambda *_: True))
    batches: list[Any] = [window[0] for window in case.workload.windows(DEVICE)]
    options: dict[str, Any] = {"microbatches": case.microbatches, "clip": 1.0}
    if case.trimmed:
        options["trim"] = {"mask": ["x", "y"]}
        for index, (x, y) in enumerate(batches):
            mask = (torch.arange(x.shape[1]) < 8 + 120 * torch.rand(len(x), 1) ** 2).to(DEVICE)
            batches[index] = {"x": x * mask, "y": y.masked_fill(~mask, -100), "mask": mask}
    loss_fn = padded_loss if case.trimmed else lambda model, batch: model(*batch)
    step = sf.make_step(loss_fn, optim.adamw(3e-4), **options)
    step = sf.compile(step, "auto" if case.compiled else "eager", donate=True, verify=tried)
    state, data = step.init(case.workload.model().to(DEVICE), seed=0), itertools.cycle(batches)

    def train() -> float:
        nonlocal state
        state, metrics = step(state, next(data))
        return metrics["loss"].item()

    return train, sum(x.nbytes for x in storage(state._trees()))


def timed(name: str, tried: bool, steps: int) -> Score:
    spent, depth = 0.0, 0

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal spent, depth
            start, depth = time.perf_counter(), depth + 1
            try:
                return function(*args, **kwargs)
            finally:
                depth -= 1
                spent += (time.perf_counter() - start) * (depth == 0)

        return run

    with ExitStack() as stack:
        for owner, key in (staged, "compare"), (bare_loss, "compare"), (rehearsal.Rehearsal, "run"):
            stack.enter_context(mock.patch.object(owner, key, clocked(getattr(owner, key))))
        train, _ = training(CASES[name], tried, stack)
        start = time.perf_counter()
        train()
        first_step = time.perf_counter() - start
        for _ in range(steps - 1):
            train()
        run = time.perf_counter() - start
    return Score(first_step, run, spent, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def tensor_peak(name: str, tried: bool) -> int:
    """The state, and the most that is held beside it while graphs get their second trial."""
    with ExitStack() as stack:
        train, held = training(CASES[name], tried, stack)
        train()
        return held + peak_during(lambda: [train() for _ in range(20)], DEVICE)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.trials", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {list(CASES)}; default: all")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {min(unknown)}")
    print(
        "| case | run, s | in trials | first step, s | with trials | process peak | tensor peak |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in options.cases or CASES:
        peaks = [apart(tensor_peak, name, tried) for tried in (True, False)]  # and a warm cache
        tried, plain = (apart(timed, name, x, options.steps) for x in (True, False))
        print(
            f"| {name} | {tried.run:.1f} | {tried.in_trials / tried.run:.2%} "
            f"| {plain.first_step:.2f} | {tried.first_step:.2f} "
            f"| {tried.resident / plain.resident - 1:+.1%} | {peaks[0] / peaks[1] - 1:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
