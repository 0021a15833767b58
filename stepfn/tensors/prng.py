"""Deriving seeds from `state.rng`, and lending the global generators to a block."""

import hashlib
import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import mtrand
from torch import Tensor

from stepfn.compat.devices import device_ops
from stepfn.errors import ArgumentError

# Held while a block owns the generators. It also keeps two threads from binding one skeleton.
LOCK = threading.RLock()

Tag = str | int | tuple[str] | None  # A tuple is one of stepfn's own, which no user's can equal.

_NEXT = torch.tensor([0, 1], device="cpu")


class Stream(NamedTuple):
    """What tells apart the blocks that draw within one step."""

    rank: int
    microbatch: tuple[int, ...]
    tag: Tag
    folded: tuple[str | int, ...] = ()  # the tags of `fold_in`


def initial(seed: int) -> Tensor:
    """A new `state.rng`: the seed, and the count of steps that have drawn from it."""
    return torch.tensor([(seed + 2**63) % 2**64 - 2**63, 0], device="cpu")


def advance(rng: Any) -> Any:
    return Advanced(rng.count + 1) if isinstance(rng, Advanced) else rng + _NEXT


class Advanced:
    """Stands for `state.rng` in a trace, and counts how often it has been advanced."""

    def __init__(self, count: int) -> None:
        self.count = count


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


_spare_numpy: list[np.random.BitGenerator] = []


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


@contextmanager
def host_generators(seed: int) -> Iterator[None]:
    lent = _spare_numpy.pop() if _spare_numpy else np.random.MT19937()
    before = HostGenerators.current()
    try:
        mtrand.set_bit_generator(lent)
        np.random.seed(seed >> 31)  # other bits than torch's, which runs the same algorithm
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        before.install()
        _spare_numpy.append(lent)


def host_positions() -> object:
    """A value that changes when a generator on the host is used."""
    of_torch, of_python, of_numpy = HostGenerators.current()
    return of_torch.numpy().tobytes(), of_python, pickle.dumps(of_numpy.state)


def device_generator(device: torch.device, seed: int) -> AbstractContextManager[None]:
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
