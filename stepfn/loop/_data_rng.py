"""The random numbers that data draws: shuffling, and augmentation in this process.

The data gets copies of the global generators to itself. It so draws what it would in a plain loop,
whatever hooks and validation draw in between, and its position can be saved.
"""

import copy
import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from stepfn.errors import warn
from stepfn.tensors import prng
from stepfn.tensors.prng import HostGenerators

_MOST_SECONDS = 120
_turns: dict[int, Any] = {}  # by process, so that a fork's child finds its own free


class Turn:
    """Keeps the runs of other threads out while this one loads, steps or validates.

    `prng.LOCK` cannot serve, since a loader may wait for a thread that runs a step of its own.
    """

    def __init__(self) -> None:
        self._lock = _turns.setdefault(os.getpid(), threading.RLock())

    def __enter__(self) -> None:
        if not self._lock.acquire(timeout=_MOST_SECONDS):  # The other run may be waiting for this.
            self._lock = threading.RLock()
            self._lock.acquire()
            warn(
                f"A fit() in another thread has held the global generators for {_MOST_SECONDS} s. "
                "This one stops waiting for it, so their random numbers may not repeat."
            )

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class DataRng:
    def __init__(self, parts: list[Any], steps: int) -> None:
        """For a loader's parts. A state with `steps` behind it gets other draws."""
        own = [getattr(part, "generator", None) for part in parts]
        self._own = [generator for generator in own if isinstance(generator, torch.Generator)]
        shared = HostGenerators.current()
        self._generators = shared._replace(of_numpy=copy.deepcopy(shared.of_numpy))
        if steps:
            with self.lent():
                _branch_off(steps)
        # A thread that prefetches draws from the copies and from the originals, in turn. The
        # code after a run gets the same numbers whether or not that run was resumed.
        _branch_off(2**32 - 1)

    @contextmanager
    def lent(self) -> Iterator[None]:
        with prng.LOCK:
            theirs = HostGenerators.current()
            self._generators.install()
        try:
            yield
        finally:
            with prng.LOCK:
                self._generators = HostGenerators.current()
                theirs.install()

    def saved(self) -> dict[str, Any]:
        of_torch, (version, words, spare), of_numpy = self._generators
        return {
            "torch": of_torch,
            "python": (version, np.array(words, np.uint32), spare),
            "numpy": of_numpy.state,
            "own": [generator.get_state() for generator in self._own],
        }

    def restore(self, saved: dict[str, Any], *, own: bool = True) -> None:
        version, words, spare = saved["python"]
        of_numpy = getattr(np.random, saved["numpy"]["bit_generator"])()
        of_numpy.state = saved["numpy"]
        of_python = version, tuple(words.tolist()), spare
        self._generators = HostGenerators(saved["torch"], of_python, of_numpy)
        for generator, position in zip(self._own if own else (), saved["own"], strict=False):
            generator.set_state(position)


def _branch_off(branch: int) -> None:
    """Seed each global generator from its own next number."""
    torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) + branch)
    random.seed(random.getrandbits(62) + branch)
    np.random.seed((np.random.randint(2**31), branch))
