"""`Sampler`: each rank's share of each batch."""

import hashlib
from collections.abc import Iterator, Sized

import torch

from .._errors import ArgumentError, check_count, check_flag
from ._team import Team


class Sampler(torch.utils.data.Sampler[list[int]]):
    """Lists of indices, for `DataLoader(dataset, batch_sampler=...)`. No example is repeated.

    `batch_size` is over all ranks, which share it as evenly as they can; or give `per_device`. The
    order depends only on `seed` and the epoch, so a run can go on with another count of ranks.
    `rank` and `ranks` default to those of the process group.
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
        team = Team.of_all()
        self.examples = len(dataset) if isinstance(dataset, Sized) else dataset
        self.rank, self.ranks = team.rank if rank is None else rank, ranks or team.size
        check_count("The count of examples", self.examples)
        check_count("ranks", team.size if ranks is None else ranks)
        check_count("rank", self.rank, least=0)
        if self.rank >= self.ranks:
            raise ArgumentError(f"rank must be below ranks ({self.ranks}), not {self.rank}.")
        if (batch_size is None) == (per_device is None):
            raise ArgumentError("Give either batch_size, which is over all ranks, or per_device.")
        check_count(
            *(("batch_size", batch_size) if per_device is None else ("per_device", per_device))
        )
        self.batch_size = batch_size or (per_device or 0) * self.ranks
        check_flag("shuffle", shuffle)
        check_flag("drop_last", drop_last)
        check_count("seed", seed, least=0)
        if drop_last and self.batch_size > self.examples:
            raise ArgumentError(
                f"With drop_last=True, {self.examples} examples give no batch of {self.batch_size}."
            )
        self.shuffle, self.drop_last, self.seed = shuffle, drop_last, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int, skip: int = 0) -> None:
        """Choose the order of the next pass, and leave out its first `skip` examples."""
        check_count("epoch", epoch, least=0)
        check_count("skip", skip, least=0)
        self.epoch, self.skip = epoch, skip

    def __iter__(self) -> Iterator[list[int]]:
        order = torch.arange(self.examples, device="cpu")
        if self.shuffle:
            digest = hashlib.blake2b(f"{self.seed} {self.epoch}".encode(), digest_size=7).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest, "little"))
            order = torch.randperm(self.examples, generator=generator, device="cpu")
        # A rank whose share is empty has run dry: there is no way to collate nothing.
        shares = (
            order[start : start + self.batch_size][self.rank :: self.ranks]
            for start in self._starts()
        )
        return (share.tolist() for share in shares if len(share))

    def __len__(self) -> int:
        starts = self._starts()
        if not starts or self.rank >= self.batch_size:
            return 0
        return len(starts) - (self.examples - starts[-1] <= self.rank)

    def _starts(self) -> range:
        end = self.examples - (self.batch_size - 1) * self.drop_last
        return range(self.skip, end, self.batch_size)
