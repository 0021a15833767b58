"""Deriving seeds from `state.rng`, and lending the global generators to a block."""

import hashlib
import os
import pickle
import random
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import mtrand
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.compat.devices import device_ops
from stepfn.errors import ArgumentError

# Held while a block owns the generators. It also keeps two threads from binding one skeleton.
LOCK = threading.RLock()
_held_for_fork = threading.local()


def _before_fork() -> None:
    """Let another thread end its pass, so that the child finds nothing lent or bound."""
    _held_for_fork.value = LOCK.acquire(timeout=10)  # The pass may be waiting for this fork.


def _after_fork_in_parent() -> None:
    if _held_for_fork.value:
        LOCK.release()


def _after_fork_in_child() -> None:
    global LOCK
    LOCK = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )

Tag = str | int | tuple[str] | None  # A tuple is one of stepfn's own, which no user's can equal.

_NEXT = torch.tensor([0, 1], device="cpu")


class Stream(NamedTuple):
    """What tells apart the blocks that draw within one step."""

    rank: int
    microbatch: tuple[int, ...]
    tag: Tag
    folded: tuple[Tag, ...] = ()  # the tags of `fold_in`


def initial(seed: int | None) -> Tensor:
    """A new `state.rng`: the seed, and the count of steps that have drawn from it."""
    if seed is None:
        with torch_private.outside_transforms():  # `vmap` refuses random operators.
            return torch.randint(2**63 - 1, (2,), device="cpu") * (1 - _NEXT)
    return torch.tensor([(seed + 2**63) % 2**64 - 2**63, 0], device="cpu")


def advance(rng: Any) -> Any:
    return rng + (Advanced(1, ()) if isinstance(rng, Advanced) else _NEXT)


class Advanced:
    """Stands for `state.rng` in a trace, and counts how often it has been advanced."""

    def __init__(self, count: int, members: tuple[int, ...]) -> None:
        self.count, self.shape = count, (*members, 2)

    def __add__(self, other: "Advanced") -> "Advanced":
        return Advanced(self.count + other.count, self.shape[:-1])

    def __sub__(self, other: "Advanced") -> "Advanced":
        return Advanced(self.count - other.count, self.shape[:-1])


def joined(rngs: Tensor) -> Tensor:
    """One `rng` for a stack of states."""
    return torch.tensor([derive(rngs.tolist(), Stream(0, (), None)), rngs[0, 1]], device="cpu")


def derive(rng: list[Any], stream: Stream) -> int:
    microbatch = stream.microbatch
    while microbatch[-1:] == (0,):  # so that accumulate(grads, 1) draws what grads draws
        microbatch = microbatch[:-1]
    key = repr((rng, stream.rank, microbatch, stream.tag, *stream.folded)).encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1


def check_tag(caller: str, tag: object) -> None:
    if not isinstance(tag, (str, int)):
        raise ArgumentError(f"{caller}() takes a string or an int as its tag, not {tag!r}.")


class HostGenerators(NamedTuple):
    """Where torch's and Python's global generators stand, and NumPy's itself.

    Swapping NumPy's bit generator takes 2 microseconds; copying its state out and back, 100.
    """

    of_torch: Tensor
    of_python: tuple[Any, ...]
    of_numpy: np.random.BitGenerator

    @classmethod
    def current(cls) -> "HostGenerators":
        return cls(
            torch.default_generator.get_state(), random.getstate(), mtrand.get_bit_generator()
        )

    def install(self) -> None:
        torch.default_generator.set_state(self.of_torch)
        random.setstate(self.of_python)
        mtrand.set_bit_generator(self.of_numpy)


class _Replays:
    """Keeps a seed that is used again from giving other threads their numbers again.

    All threads share the global generators, and nothing tells whose draw has moved one. So when a
    seed comes back under which one moved, this thread sleeps, to see whether they go on moving.
    """

    _MOST_SEEDS = 2**14
    _WATCH_MILLISECONDS, _TRUST_SECONDS = 30, 3.0

    def __init__(self) -> None:
        self._seeds: dict[int, None] = {}
        self._quiet: list[threading.Thread] = []
        self._quiet_until = 0.0

    def note_moved(self, seed: int) -> None:
        self._seeds[seed] = None
        if len(self._seeds) > self._MOST_SEEDS:
            self._seeds.pop(next(iter(self._seeds)), None)

    def would_repeat(self, seed: int) -> bool:
        if seed not in self._seeds:
            return False
        threads = threading.enumerate()
        if threads == self._quiet and time.monotonic() < self._quiet_until:
            return False
        with LOCK:
            before = host_positions()
            for _ in range(self._WATCH_MILLISECONDS):
                time.sleep(0.001)
                if host_positions() != before:
                    return True
        self._quiet, self._quiet_until = threads, time.monotonic() + self._TRUST_SECONDS
        return False


_replays = _Replays()
_spare_numpy: list[tuple[np.random.MT19937, np.random.RandomState]] = []


@contextmanager
def host_generators(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, and put them back afterwards."""
    in_company = threading.active_count() > 1
    if in_company and _replays.would_repeat(seed):
        yield  # With that thread's draws among its own, the block could not be repeated anyway.
        return
    if not _spare_numpy:
        _spare_numpy.append((bits := np.random.MT19937(), np.random.RandomState(bits)))
    bits, legacy = _spare_numpy.pop()
    legacy.seed(_for_numpy(seed))
    # Each is seeded as soon as it is saved: another thread's draw in between would come again.
    of_torch, _ = torch.default_generator.get_state(), torch.default_generator.manual_seed(seed)
    of_python, _ = random.getstate(), random.seed(seed)
    before = HostGenerators(of_torch, of_python, mtrand.get_bit_generator())
    mtrand.set_bit_generator(bits)
    try:
        yield
    finally:
        after = HostGenerators.current() if in_company else None
        before.install()
        if after is not None and _has_moved(after, legacy, seed):
            _replays.note_moved(seed)
        _spare_numpy.append((bits, legacy))


def _for_numpy(seed: int) -> int:
    """Other bits than torch takes, since both run the same algorithm. Small seeds differ too."""
    return seed >> 31 or seed + 2**31


def _has_moved(after: HostGenerators, legacy: np.random.RandomState, seed: int) -> bool:
    following = legacy.random()
    legacy.seed(_for_numpy(seed))
    with torch_private.outside_transforms():
        unmoved = torch.equal(after.of_torch, torch.Generator().manual_seed(seed).get_state())
    return not (
        unmoved
        and following == legacy.random()
        and after.of_python == random.Random(seed).getstate()
    )


def host_positions() -> object:
    """A value that changes when a generator on the host is used."""
    of_torch, of_python, of_numpy = HostGenerators.current()
    with torch_private.outside_transforms():
        return of_torch.numpy().tobytes(), of_python, pickle.dumps(of_numpy.state)


def device_generator(
    device: torch.device, seed: int, stream: Stream | None = None
) -> AbstractContextManager[None]:
    return nullcontext() if device.type == "cpu" else _device_generator(device, seed)


@contextmanager
def _device_generator(device: torch.device, seed: int) -> Iterator[None]:
    module = device_ops(device).generators(device)
    before = module.get_rng_state(device)
    try:
        seed_device(device, seed)
        yield
    finally:
        module.set_rng_state(before, device)


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type != "cpu":
        device_ops(device).generators(device).manual_seed(seed)
