"""One entrant in a process of its own: none shares memory, caches or threads with another."""

import gc
import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from .entrants import ENTRANTS
from .workloads import Workload

CHECKED_STEPS = 8


class Runner:
    def __init__(self, workload: Workload, entrant: str, device: torch.device) -> None:
        self.device = device
        windows, model = workload.windows(device), workload.model().to(device)
        self.indices = itertools.cycle(range(len(windows)))
        start = time.perf_counter()
        self.train = ENTRANTS[entrant](model, windows)
        self.losses = [float(self.train(next(self.indices)))]
        self.first_step = time.perf_counter() - start

    def start(self) -> tuple[float, list[float]]:
        """The seconds until the first step was done, and the first losses."""
        self.losses += [float(self.train(next(self.indices))) for _ in range(CHECKED_STEPS - 1)]
        return self.first_step, self.losses

    def time(self, steps: int) -> float:
        """Seconds per step, after one that wakes the threads and fills the caches."""
        float(self.train(next(self.indices)))
        start = time.perf_counter()
        for _ in range(steps):
            loss = self.train(next(self.indices))
        float(loss)
        return (time.perf_counter() - start) / steps

    def held_memory(self) -> int:
        """The bytes that torch holds in tensors between steps."""
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.memory_reserved()  # which counts a CUDA graph's pool
        tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
        storages = [x.untyped_storage() for x in tensors if x.is_cpu and x.layout == torch.strided]
        sizes = {}
        for memory in storages:
            with suppress(RuntimeError):  # A stand-in that a trace has left holds no memory.
                sizes[memory.data_ptr()] = memory.nbytes()
        return sum(sizes.values())

    def peak_memory(self) -> int:
        """The most that it holds during a step."""
        held = self.held_memory()
        if self.device.type == "cuda":
            self.time(1)
            return torch.cuda.memory_reserved()
        return held + peak_during(lambda: self.train(next(self.indices)), self.device)

    def kernels(self) -> str:
        with profile() as trace:
            self.time(19)
        column = "self_device_time_total" if self.device.type == "cuda" else "self_cpu_time_total"
        events = sorted(trace.key_averages(), key=lambda event: -getattr(event, column))
        lines = [
            f"{getattr(e, column) / 20:9.0f} µs x{e.count / 20:<5g} {e.key[:70]}" for e in events
        ]
        return "\n".join(lines[:15])


def peak_during(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that tensors made by `work` hold at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    results: Any = trace.profiler
    events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(max(itertools.accumulate(changes, initial=0)))


def serve(pipe: Connection, workload: Workload, entrant: str, device: str, cache: str) -> None:
    """Answer `(method, *arguments)` messages until the pipe closes."""
    if cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    try:
        runner = Runner(workload, entrant, torch.device(device))
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(runner, method)(*arguments))
    except (ImportError, NotImplementedError) as error:
        pipe.recv()
        pipe.send(error)
    except EOFError:
        pass
