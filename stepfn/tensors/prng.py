"""Randomness as state: global generators, borrowed for a block and seeded from `state.rng`."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.random import mtrand
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.errors import ArgumentError

if TYPE_CHECKING:
    from stepfn.core.state import TrainState

# Held while a block owns the generators. It also keeps two threads from binding one skeleton.
LOCK = threading.RLock()

Tag = str | int | tuple[str] | None  # A tuple is one of stepfn's own, which no user's can equal.

_NEXT = torch.tensor([0, 1], device="cpu")


class Stream(NamedTuple):
    """What tells apart the blocks that draw within one step."""

    rank: int
    microbatch: tuple[int, ...]
    tag: Tag


def initial(seed: int) -> Tensor:
    """A new `state.rng`: the seed, and the count of steps that have drawn from it."""
    return torch.tensor([(seed + 2**63) % 2**64 - 2**63, 0], device="cpu")


def advance(rng: Tensor) -> Tensor:
    return rng + _NEXT


def joined(rngs: Tensor) -> Tensor:
    """One `rng` for a stack of states."""
    return torch.tensor([derive(rngs, Stream(0, (), None)), rngs[0, 1]], device="cpu")


def derive(rng: Tensor, stream: Stream) -> int:
    microbatch = stream.microbatch
    while microbatch[-1:] == (0,):  # so that accumulate(grads, 1) draws what grads draws
        microbatch = microbatch[:-1]
    key = repr((rng.tolist(), stream.rank, microbatch, stream.tag)).encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1


def seeded(state: "TrainState", tag: str | int) -> AbstractContextManager[None]:
    """Make the draws in a `with` block a function of the state and the tag.

    The block gets the global generators of torch, `random` and NumPy, and they are put back
    afterwards. Draws differ by step; inside `accumulate` by microbatch too, and inside
    `all_reduce` by rank. Outside `all_reduce` all ranks draw alike, so that replicas stay equal.
    """
    from stepfn.core.state import check_state

    check_state(state)
    if not isinstance(tag, (str, int)):
        raise ArgumentError(f"seeded() takes a string or an int as its tag, not {tag!r}.")
    return borrow(state, tag)


def borrow(state: "TrainState", tag: Tag = None) -> AbstractContextManager[None]:
    if torch.compiler.is_compiling() or (torch_private.transforming() and not state.scope.mapped):
        return nullcontext()
    return _borrow(state, tag)


@contextmanager
def _borrow(state: "TrainState", tag: Tag) -> Iterator[None]:
    plan = state.scope
    stream = Stream(plan.rank, plan.microbatch, tag)
    with (
        LOCK,
        host_generators(derive(state.rng, stream)),
        plan.backend._seed_device(state.device, state.rng, stream),
    ):
        yield


_spare_numpy: list[np.random.BitGenerator] = []


@contextmanager
def host_generators(seed: int) -> Iterator[None]:
    # Swapping NumPy's bit generator takes 2 microseconds; copying its state out and back, 100.
    lent = _spare_numpy.pop() if _spare_numpy else np.random.MT19937()
    numpy_before = mtrand.get_bit_generator()
    python_before, torch_before = random.getstate(), torch.default_generator.get_state()
    try:
        mtrand.set_bit_generator(lent)
        np.random.seed(seed >> 31)  # other bits than torch's, which runs the same algorithm
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        torch.default_generator.set_state(torch_before)
        random.setstate(python_before)
        mtrand.set_bit_generator(numpy_before)
        _spare_numpy.append(lent)


def host_positions() -> object:
    """A value that changes when a generator on the host is drawn from."""
    numpy = mtrand.get_bit_generator().state["state"]
    torch_state = torch.default_generator.get_state().numpy().tobytes()
    return random.getstate(), numpy["pos"], numpy["key"].tobytes(), torch_state


def device_generator(device: torch.device, seed: int) -> AbstractContextManager[None]:
    return nullcontext() if device.type == "cpu" else _device_generator(device, seed)


@contextmanager
def _device_generator(device: torch.device, seed: int) -> Iterator[None]:
    module = devices.device_module(device)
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
        devices.device_module(device).manual_seed(seed)
