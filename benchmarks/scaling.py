"""How a step's costs grow: `python -m benchmarks.scaling`.

Each line compares a case with one that is ten or a hundred times larger, in turns, in one process.
"""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import stepfn as sf
from stepfn.compat.devices import HOST, DeviceOps
from stepfn_backends.cuda_graphs import CudaGraphs

from .worker import Runner
from .workloads import MLP, Vectors, Workload

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def in_turns(*timers: Callable[[], float], rounds: int = 15) -> list[float]:
    times = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def seconds(work: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def growth(label: str, small: Workload, large: Workload) -> None:
    first = Runner(small, "stepfn", DEVICE)
    first.start()
    memory = [first.peak_memory()]
    idle = first.held_memory()
    second = Runner(large, "stepfn", DEVICE)
    second.start()
    memory.append(second.peak_memory() - idle)
    times = in_turns(lambda: first.time(10), lambda: second.time(2))
    print(f"{label}: {times[1] / times[0]:.1f}x the time, {memory[1] / memory[0]:.1f}x the memory")


def cost_of_keeping_the_state(workload: Workload) -> None:
    donated, kept = (Runner(workload, name, DEVICE) for name in ("stepfn", "stepfn-kept"))
    donated.start()
    kept.start()
    state = sf.make_step(lambda m, b: m(*b), sf.optim.adamw()).init(workload.model().to(DEVICE))
    a, b, copy = in_turns(
        lambda: donated.time(3), lambda: kept.time(3), lambda: seconds(state.clone, 3)
    )
    print(f"donate=False: {(b - a) / copy:.1f} copies of the state ({1e3 * copy:.1f} ms each)")


def host_cost(tensors: int) -> Callable[[], float]:
    """A whole call of a donated, captured step, with tensors on the CPU and no launch."""

    def loss_fn(model: nn.ParameterList, x: Tensor) -> Tensor:
        return torch.stack(list(model)).sum() * x.mean()

    class Recorder:
        def __init__(self, device: torch.device) -> None:
            pass

        def rehearsal(self) -> Any:
            return contextlib.nullcontext([])

        def record(self, work: Callable[[], object]) -> Any:
            return lambda: None, work()

        def leaves_room(self) -> bool:
            return True

    step = sf.compile(sf.make_step(loss_fn, sf.optim.adamw(), clip=1.0), donate=True)
    backend = CudaGraphs(HOST, strict=True)
    backend.recorder_type = Recorder
    backend.run = lambda stage, key, work, *_: work(stage)  # Nothing need be compiled.
    step.chosen[HOST] = backend, backend  # type: ignore[attr-defined]
    state, x = step.init(nn.ParameterList(torch.zeros(4) for _ in range(tensors))), torch.ones(8)

    def call() -> None:
        nonlocal state
        state, _ = step(state, x)

    with mock.patch.object(DeviceOps, "generators", lambda *_: mock.Mock(get_rng_state=_no_draws)):
        seconds(call, 3)
    return lambda: seconds(call, 200)


def _no_draws(device: torch.device) -> Tensor:
    return torch.zeros(1)


def main() -> None:
    def mlp(depth: int, width: int, microbatches: int = 1) -> Workload:
        return Workload(MLP, (depth, width), Vectors(width), 64, microbatches)

    growth("10x the parameters", mlp(4, 512), mlp(4, 1619))
    growth("10x the microbatches", mlp(4, 512, 2), mlp(4, 512, 20))
    cost_of_keeping_the_state(mlp(4, 1619))
    few, many = in_turns(host_cost(10), host_cost(1000))
    print(f"Python around a replay: {1e6 * few:.0f} µs for 10 tensors, {1e6 * many:.0f} for 1,000")


if __name__ == "__main__":
    main()
