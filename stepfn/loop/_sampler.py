"""Which examples go into a step: `Sampler` with its orders, and `windows`."""

import functools
import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stepfn.comm.group import RankGroup, dividing
from stepfn.core.batch import Batch, Microbatches
from stepfn.errors import ArgumentError, check_count, check_flag

Order = Callable[[int, int], list[int]]  # the indices from one position up to another

_MOST_STORED = 2**25  # A longer permutation is computed block by block, and takes no memory.
_BLOCK = 4096
_ROUNDS = 6

ON_PASS: ContextVar[Callable[["Sampler"], None] | None] = ContextVar("on_pass", default=None)


class Sampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` for a `DataLoader`, which gives each rank its share of each batch.

    It takes the place of `DistributedSampler`, but repeats no example. Each pass is the next
    epoch. Its order depends only on `seed` and that epoch, so a run can resume on another count of
    ranks. A loader's workers are seeded for each batch.

    The workers' seed depends on `seed`, the epoch, the rank and the batch's position. Above 2²⁵
    examples, the order is computed in blocks and takes no memory.

    Args:
        dataset: The dataset, or its length.
        batch_size: The examples over all ranks, which share them as evenly as they can.
        per_device: In place of `batch_size`, the examples on each rank.
        shuffle: Whether each epoch has a random order.
        drop_last: Leave out a short last batch.
        seed: For the order and the workers.
        rank: This rank. By default, that in the process group.
        ranks: The count of ranks. By default, that of the process group.

    Examples:
        >>> list(loop.Sampler(5, batch_size=2, shuffle=False))
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int | None = None,
        *,
        per_device: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        ranks: int | None = None,
    ) -> None:
        self.examples = len(dataset) if isinstance(dataset, Sized) else dataset
        check_count("The count of examples", self.examples)
        if (rank is None) != (ranks is None):
            raise ArgumentError("Give both rank and ranks, or neither.")
        if rank is not None and ranks is not None:
            check_count("rank", rank, least=0)
            check_count("ranks", ranks, least=rank + 1)
        self._place = None if rank is None or ranks is None else (rank, ranks)
        if (batch_size is None) == (per_device is None):
            raise ArgumentError("Give either batch_size, which is over all ranks, or per_device.")
        check_count(
            *(("batch_size", batch_size) if per_device is None else ("per_device", per_device))
        )
        self._batch_size, self._per_device = batch_size or 0, per_device or 0
        check_flag("shuffle", shuffle)
        check_flag("drop_last", drop_last)
        check_count("seed", seed, least=0)
        if drop_last and self.batch_size > self.examples:
            raise ArgumentError(
                f"With drop_last=True, {self.examples} examples give no batch of {self.batch_size}."
            )
        self.shuffle, self.drop_last, self.seed = shuffle, drop_last, seed
        self.always_randperm = False  # for a checkpoint from before large orders were computed
        self.set_epoch(0)

    @property
    def batch_size(self) -> int:
        """Over all ranks."""
        return self._batch_size or self._per_device * self.rank_and_ranks()[1]

    def rank_and_ranks(self) -> tuple[int, int]:
        """Looked up late, since a sampler may be made before the process group."""
        group = RankGroup()
        return self._place or (group.rank, group.size)

    def set_epoch(self, epoch: int, skip: int = 0) -> None:
        """Choose the order of the next pass, and leave out its first `skip` examples."""
        check_count("epoch", epoch, least=0)
        check_count("skip", skip, least=0)
        self.epoch, self.skip = epoch, skip
        self.passes = 0  # that have begun since

    def order(self) -> str:
        """What the ranks must agree on."""
        seed = f"seed={self.seed}" if self.shuffle else "shuffle=False"
        return f"{self.examples} examples, batch_size={self.batch_size}, {seed}"

    def __iter__(self) -> Iterator[list[int]]:
        if (tell_the_run := ON_PASS.get()) is not None:
            tell_the_run(self)
        return self._shares(self.epoch + self.passes, self._starts())

    def _shares(self, epoch: int, starts: range) -> Iterator[list[int]]:
        # Counted here, since a loader with workers makes an iterator that it never reads.
        self.passes += 1
        (rank, ranks), size = self.rank_and_ranks(), self.batch_size
        seed = _seed_of(f"{self.seed} {epoch}") if self.shuffle else None
        order = _order_of(self.examples, seed, self.always_randperm)
        with dividing(f"{self.order()} {seed}" if self._place is None and ranks > 1 else None):
            for start in starts:
                # A rank whose share is empty has run dry: there is no way to collate nothing.
                if share := _Share(order(start, min(start + size, self.examples))[rank::ranks]):
                    share.key = f"{self.seed} {epoch} 0 {rank} {start}"
                    yield share

    def __len__(self) -> int:
        starts, rank = self._starts(), self.rank_and_ranks()[0]
        if not starts or rank >= self.batch_size:
            return 0
        return len(starts) - (self.examples - starts[-1] <= rank)

    def _starts(self) -> range:
        end = self.examples - (self.batch_size - 1) * self.drop_last
        return range(0 if self.passes else self.skip, end, self.batch_size)


class _Share(list[int]):
    """Indices that seed the worker which unpickles them, just before it loads their examples."""

    key = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self.key)


def _seed_worker(indices: list[int], key: str) -> list[int]:
    if torch.utils.data.get_worker_info() is not None:
        seed = _seed_of(key)
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed >> 24)  # other bits than torch's, which runs the same algorithm
    return indices


def _seed_of(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest(), "little")


def _order_of(examples: int, seed: int | None, always_randperm: bool) -> Order:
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
    keys = [_seed_of(f"{seed} {index}") for index in range(_ROUNDS)]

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


def windows(batches: Iterable[Batch], size: int) -> Iterator[Microbatches]:
    """Several batches at a time, as the `Microbatches` of one step.

    Args:
        batches: Any iterable.
        size: The batches in a window. The last window may be short.

    Examples:
        >>> [len(window.parts) for window in loop.windows([torch.ones(2)] * 5, 2)]
        [2, 2, 1]
    """
    check_count("size", size)
    remaining = iter(batches)
    return map(Microbatches, iter(lambda: list(itertools.islice(remaining, size)), []))
