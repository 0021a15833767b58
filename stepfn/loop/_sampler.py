"""`Sampler`: each rank's share of each batch."""

import random
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch

from stepfn.comm.group import RankGroup
from stepfn.errors import ArgumentError, check_count, check_flag
from stepfn.loop._shuffle import Order, order_of, seed_of


class Sampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` for a `DataLoader`, which gives each rank its share of each batch.

    It takes the place of `DistributedSampler`, but repeats no example. The order depends only on
    `seed` and the epoch, so a run can resume on another count of ranks. A loader's workers are
    seeded for each batch.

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
        self._passes = 0  # since then, so that augmentation varies even if the epoch is never set

    def __iter__(self) -> Iterator[list[int]]:
        seed = seed_of(f"{self.seed} {self.epoch}") if self.shuffle else None
        return self._shares(order_of(self.examples, seed, self.always_randperm), self._starts())

    def _shares(self, order: Order, starts: range) -> Iterator[list[int]]:
        (rank, ranks), size = self.rank_and_ranks(), self.batch_size
        key, self._passes = f"{self.seed} {self.epoch} {self._passes} {rank}", self._passes + 1
        for start in starts:
            # A rank whose share is empty has run dry: there is no way to collate nothing.
            if share := _Share(order(start, min(start + size, self.examples))[rank::ranks]):
                share.key = f"{key} {start}"
                yield share

    def __len__(self) -> int:
        starts, rank = self._starts(), self.rank_and_ranks()[0]
        if not starts or rank >= self.batch_size:
            return 0
        return len(starts) - (self.examples - starts[-1] <= rank)

    def _starts(self) -> range:
        end = self.examples - (self.batch_size - 1) * self.drop_last
        return range(self.skip, end, self.batch_size)


class _Share(list[int]):
    """Indices that seed the worker which unpickles them, just before it loads their examples."""

    key = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self.key)


def _seed_worker(indices: list[int], key: str) -> list[int]:
    if torch.utils.data.get_worker_info() is not None:
        seed = seed_of(key)
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed >> 24)  # other bits than torch's, which runs the same algorithm
    return indices
