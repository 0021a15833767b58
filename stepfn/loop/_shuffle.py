"""The order of an epoch's examples."""

import functools
import hashlib
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

Order = Callable[[int, int], list[int]]  # the indices from one position up to another

_MOST_STORED = 2**25  # A longer permutation is computed block by block, and takes no memory.
_BLOCK = 4096
_ROUNDS = 6


def seed_of(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest(), "little")


def order_of(examples: int, seed: int | None, always_randperm: bool = False) -> Order:
    """Without a seed, the examples come as they are."""
    if seed is None:
        return lambda start, stop: list(range(start, stop))
    if examples > _MOST_STORED and not always_randperm:
        return _computed(examples, seed)
    generator = torch.Generator().manual_seed(seed)
    dtype = torch.int32 if examples < 2**31 else torch.int64
    stored = torch.randperm(examples, generator=generator, dtype=dtype, device="cpu")
    return lambda start, stop: stored[start:stop].tolist()


def _computed(examples: int, seed: int) -> Order:
    """Permute the numbers of enough bits, and again those that come out too large."""
    half = ((examples - 1).bit_length() + 1) // 2
    keys = [seed_of(f"{seed} {index}") for index in range(_ROUNDS)]

    @functools.lru_cache(maxsize=1)
    def block(start: int) -> NDArray[np.uint64]:
        indices = np.arange(start, min(start + _BLOCK, examples), dtype=np.uint64)
        again = np.ones(len(indices), dtype=bool)
        while again.any():
            indices[again] = _feistel(indices[again], half, keys)
            again = indices >= examples
        return indices

    def order(start: int, stop: int) -> list[int]:
        indices: list[int] = []
        for first in range(start - start % _BLOCK, stop, _BLOCK):
            indices += block(first)[max(start - first, 0) : stop - first].tolist()
        return indices

    return order


def _feistel(numbers: NDArray[np.uint64], half: int, keys: list[int]) -> NDArray[np.uint64]:
    """A permutation of the numbers of `2 * half` bits. Each round hashes as SplitMix64 does."""
    left, right = numbers >> half, numbers & (2**half - 1)
    for key in keys:
        mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
        left, right = right, left ^ (mixed >> (64 - half))
    permuted: NDArray[np.uint64] = left << half | right
    return permuted
