"""The random numbers that data draws: shuffling, and augmentation in this process.

The data gets copies of the global generators to itself. It so draws what it would in a plain loop,
whatever hooks and validation draw in between, and its position can be saved.
"""

import copy
import pickle
import random
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.random import mtrand

from stepfn.tensors import prng


class DataRng:
    def __init__(self, own: list[torch.Generator], steps: int) -> None:
        """`own` are the loader's generators. A state with `steps` behind it gets other draws."""
        self._own = own
        self._torch, self._python = torch.get_rng_state(), random.getstate()
        self._numpy = copy.deepcopy(mtrand.get_bit_generator())
        if steps:
            with self.lent():
                torch.default_generator.manual_seed(
                    int(torch.randint(2**62, (), device="cpu")) + steps
                )
                random.seed(random.getrandbits(62) + steps)
                np.random.seed((np.random.randint(2**31), steps))

    def lent(self, needed: bool = True) -> AbstractContextManager[None]:
        return self._lent() if needed else nullcontext()

    @contextmanager
    def _lent(self) -> Iterator[None]:
        with prng.LOCK:
            theirs = self._swap(self._torch, self._python, self._numpy)
        try:
            yield
        finally:
            with prng.LOCK:
                self._torch, self._python, self._numpy = self._swap(*theirs)

    def are_used_by_a_thread(self, seconds: float) -> bool:
        """Whether the generators move while this thread sleeps."""
        with self.lent():
            before = _positions()
            time.sleep(seconds)
            return _positions() != before

    def saved(self) -> dict[str, Any]:
        version, words, spare = self._python
        return {
            "torch": self._torch,
            "python": (version, np.array(words, np.uint32), spare),
            "numpy": self._numpy.state,
            "own": [generator.get_state() for generator in self._own],
        }

    def restore(self, saved: dict[str, Any], *, own: bool = True) -> None:
        version, words, spare = saved["python"]
        self._torch, self._python = saved["torch"], (version, tuple(words.tolist()), spare)
        self._numpy = getattr(np.random, saved["numpy"]["bit_generator"])()
        self._numpy.state = saved["numpy"]
        for generator, position in zip(self._own if own else (), saved["own"], strict=False):
            generator.set_state(position)

    @staticmethod
    def _swap(of_torch: Any, of_python: Any, of_numpy: Any) -> tuple[Any, Any, Any]:
        before = torch.default_generator.get_state(), random.getstate(), mtrand.get_bit_generator()
        torch.default_generator.set_state(of_torch)
        random.setstate(of_python)
        mtrand.set_bit_generator(of_numpy)
        return before


def _positions() -> object:
    numpy = pickle.dumps(mtrand.get_bit_generator().state)
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), numpy
