"""Start the entrants one by one, check that they compute the same, and time them in turns."""

import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .worker import serve
from .workloads import Workload

_TURN = 0.04  # seconds; short turns let every entrant meet the same load on the machine


class Score(NamedTuple):
    times: list[float]  # seconds per step, one for each round
    peak_memory: int | None
    first_step: float
    warm_first_step: float | None
    kernels: str | None


class Remote:
    def __init__(self, workload: Workload, entrant: str, device: torch.device, cache: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=serve, args=(theirs, workload, entrant, str(device), cache)
        )
        self._process.start()
        theirs.close()

    def __call__(self, *message: Any) -> Any:
        self._pipe.send(message)
        if isinstance(reply := self._pipe.recv(), Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._pipe.close()
        self._process.join()


def race(
    workload: Workload,
    entrants: list[str],
    device: torch.device,
    rounds: int,
    cold: bool,
    kernels: bool,
) -> dict[str, Score]:
    """With `cold`, each entrant starts from an empty compile cache, and then again from its own."""
    with ExitStack() as stack:
        remotes, starts, losses = {}, {}, {}
        for name in entrants:
            cache = stack.enter_context(tempfile.TemporaryDirectory()) if cold else ""
            remote = stack.enter_context(closing(Remote(workload, name, device, cache)))
            try:
                first, losses[name] = remote("start")
            except (ImportError, NotImplementedError) as error:
                print(f"{name} does not run: {error}", file=sys.stderr)
                continue
            starts[name] = first, None
            if cold:
                remote.close()
                remote = stack.enter_context(closing(Remote(workload, name, device, cache)))
                starts[name] = first, remote("start")[0]
            remotes[name] = remote
        check_losses(losses, tolerance=2e-2 if device.type == "cuda" else 1e-4)

        steps = {name: math.ceil(_TURN / remote("time", 3)) for name, remote in remotes.items()}
        times: dict[str, list[float]] = {name: [] for name in remotes}
        for _ in range(rounds):
            for name, remote in remotes.items():
                time.sleep(0.02)  # until the last entrant's threads stop spinning
                times[name].append(remote("time", steps[name]))
        return {
            name: Score(
                times[name],
                None if name == "jax" else remote("peak_memory"),
                *starts[name],
                remote("kernels") if kernels and name != "jax" else None,
            )
            for name, remote in remotes.items()
        }


def check_losses(losses: dict[str, list[float]], tolerance: float) -> None:
    first = next(iter(losses), "")
    for name, own in losses.items():
        if not all(map(lambda a, b: math.isclose(a, b, rel_tol=tolerance), own, losses[first])):
            raise SystemExit(f"{name} and {first} do not do the same work: {own}, {losses[first]}")


def ratios(score: Score, base: Score) -> tuple[float, float, float]:
    """The quartiles of the ratio of two entrants' times, round by round."""
    pairs = [a / b for a, b in zip(score.times, base.times, strict=True)]
    low, median, high = statistics.quantiles(pairs, n=4, method="inclusive")
    return low, median, high


def matrix_seconds(workload: Workload, device: torch.device) -> float:
    """How long a step's matrix products would take at the rate of one large product."""
    x, y = workload.draw(1)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        workload.model()(x, y).backward()
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (1024, torch.float32)
    matrix, best = torch.randn(size, size, device=device, dtype=dtype), math.inf
    for _ in range(10):
        start = time.perf_counter()
        float([matrix @ matrix for _ in range(4)][-1][0, 0])
        best = min(best, (time.perf_counter() - start) / 4)
    flops: int = counter.get_total_flops() * workload.batch_size * workload.microbatches
    return flops * best / (2 * size**3)
