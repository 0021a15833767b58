"""Where a step's time goes."""

import time
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from stepfn.compat import devices
from stepfn.core import timing
from stepfn.errors import ArgumentError, check_count

Summary = dict[str, dict[str, float]]
Mark = Any  # a reading of the host's clock, or an event on the device

_ON_HOST = {"load"}
_IN_THE_GRAPH = {"forward", "backward", "reduce", "optimizer"}  # which a lazy device runs as one


def section(name: str) -> AbstractContextManager[object]:
    """Time a `with` block, if a `Timer` is at work. In compiled code it does nothing.

    Args:
        name: Its name in the timings, and in `torch.profiler`.

    Examples:
        >>> timer = loop.Timer(warmup=0)
        >>> with timer, loop.section("augment"):
        ...     pass
        >>> timer.summary()["augment"]["count"]
        1
    """
    if not isinstance(name, str):
        raise ArgumentError(f"A section's name must be a string, not {name!r}.")
    return timing.section(name)


def recorded_event(device: torch.device) -> torch.Event:
    """One that the device reaches after the work that it has been given so far."""
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


class Timer:
    """Times the sections of a step that runs in `with timer:`.

    A step has the sections `forward`, `backward`, `reduce` and `optimizer`, and the whole block is
    `step`. The times of one name within a block are added.

    Args:
        device: The state's device. On a GPU, times are taken with events.
        warmup: How many first blocks are counted apart.

    Examples:
        >>> timer, step = loop.Timer(warmup=0), sf.make_step(torch.mul, optim.sgd())
        >>> with timer:
        ...     _ = step(step.init(torch.ones(())), torch.tensor(2.0))
        >>> sorted(timer.summary())
        ['backward', 'forward', 'optimizer', 'step']
    """

    def __init__(self, device: torch.device | str = "cpu", warmup: int = 3) -> None:
        check_count("warmup", warmup, least=0)
        self._device, self._warmup = torch.device(device), warmup
        self._lazy = devices.workplace(self._device) != self._device
        self._blocks = 0
        self._waiting: deque[list[tuple[str, Mark, Mark]]] = deque()
        self._seconds: dict[str, array[float]] = {}
        self._warm: dict[str, float] = {}

    def __enter__(self) -> "Timer":
        self._spans: list[tuple[str, Mark, Mark]] = []
        self._discarded = False
        self._token = timing.TIMER.set(self._section)
        self._whole = self._section("step")
        self._whole.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._whole.__exit__(*error)
        timing.TIMER.reset(self._token)
        if not self._discarded:
            self._waiting.append(self._spans)
        self._read(wait=False)

    def summary(self) -> Summary:
        """For each name, `median`, `p90`, `p99` and `count`, and the total `warmup`, in seconds."""
        self._read(wait=True)
        found = self.summary_since({})
        return {
            name: {"count": 0, **found.get(name, {}), "warmup": self._warm.get(name, 0.0)}
            for name in {**self._warm, **self._seconds}
        }

    def summary_since(self, counts: dict[str, int]) -> Summary:
        """Over what has been read since `counts` was last passed here."""
        summary = {}
        for name, seconds in self._seconds.items():
            if recent := seconds[counts.get(name, 0) :]:
                figures = np.percentile(recent, [50, 90, 99]).tolist()
                summary[name] = dict(zip(("median", "p90", "p99"), figures, strict=True))
                summary[name]["count"], counts[name] = len(recent), len(seconds)
        return summary

    def discard_block(self) -> None:
        """Leave out the block that is running, which has turned out to hold no step."""
        self._discarded = True

    @contextmanager
    def _section(self, name: str) -> Iterator[None]:
        with torch.profiler.record_function(name):
            if self._lazy and name in _IN_THE_GRAPH:
                yield
                return
            start = self._mark(name)
            try:
                yield
            finally:
                self._spans.append((name, start, self._mark(name)))

    def _mark(self, name: str) -> Mark:
        if self._lazy and name not in _ON_HOST:
            devices.device_ops(self._device).wait()
        if self._device.type == "cpu" or self._lazy or name in _ON_HOST:
            return time.perf_counter()
        return recorded_event(self._device)

    def _read(self, wait: bool) -> None:
        while self._waiting:
            if not isinstance(end := self._waiting[0][-1][2], float):  # that of the whole block
                if not (wait or end.query()):
                    return
                end.synchronize()
            self._add(self._waiting.popleft())

    def _add(self, spans: list[tuple[str, Mark, Mark]]) -> None:
        self._blocks += 1
        totals = self._warm if self._blocks <= self._warmup else {}
        for name, start, end in spans:
            seconds = end - start if isinstance(end, float) else start.elapsed_time(end) / 1e3
            totals[name] = totals.get(name, 0.0) + seconds
        for name in totals if totals is not self._warm else ():
            self._seconds.setdefault(name, array("f")).append(totals[name])
