"""One rank's data, epoch after epoch."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from stepfn.core import Batch
from stepfn.errors import BatchError
from stepfn.loop._data import parts_of
from stepfn.loop._data_rng import DataRng
from stepfn.loop._sampler import Sampler


class Mark(NamedTuple):
    """How far an epoch has been trained on."""

    asked: int
    dry: bool
    last: list[Batch]


class DataIterator:
    def __init__(self, data: Any, steps: int) -> None:
        self._data, self._parts = data, list(parts_of(data))
        self._samplers = {part: part.epoch for part in self._parts if isinstance(part, Sampler)}
        self._shift = steps  # so that a state with steps behind it gets another order
        generators = [getattr(part, "generator", None) for part in self._parts]
        self._draws = DataRng([g for g in generators if isinstance(g, torch.Generator)], steps)
        self._batches: Iterator[Batch] | None = None
        self._torn = False  # whether an error has left the loader at an unknown place
        self._begin(0)

    def _begin(self, epoch: int) -> None:
        self.epoch = epoch
        self.asked = 0  # batches; a rank that has run dry goes on counting
        self._skipped = 0  # examples of a Sampler's epoch that came before those
        self.dry = self._epoch_is_set = False
        self._last: list[Batch] = []
        self._batches, self._at_start = None, self._draws.saved()
        self.commit()

    @property
    def fresh(self) -> bool:
        return not self.asked and not self._skipped

    def length(self) -> int | None:
        try:
            return len(self._data) if isinstance(self._data, Sized) else None
        except TypeError:  # a DataLoader over a dataset without one
            return None

    def take(self, count: int) -> list[Batch]:
        """The next batches of this epoch: fewer, or none, at its end."""
        taken: list[Batch] = []
        if not self.dry:
            self._torn = True
            with self._draws.lent(needed=type(self._data) not in (list, tuple)):
                taken += itertools.islice(self._open(), count)
            self._torn, self.dry, self._last = False, len(taken) < count, taken[-1:] or self._last
        self.asked += count
        return taken

    def commit(self) -> None:
        """Count the batches taken so far as trained on."""
        self._committed = Mark(self.asked, self.dry, self._last)

    def next_epoch(self) -> None:
        self._begin(self.epoch + 1)

    def close(self) -> None:
        """Let the loader's workers end, and leave the caller's sampler as it was."""
        self._batches, self._last = None, []
        self.commit()
        for sampler, epoch in self._samplers.items():
            sampler.set_epoch(epoch)
            sampler.always_randperm = False

    def why_empty(self) -> BatchError:
        if self.epoch and isinstance(self._data, Iterator):
            return BatchError(
                "The data is a generator, and is used up after one epoch. Pass a list or a "
                "DataLoader, let it go on for ever, or stop with max_epochs=1."
            )
        return BatchError(
            f"The data is empty in epoch {self.epoch}. If it is a DataLoader with drop_last=True, "
            "its dataset may be smaller than one batch."
        )

    def _open(self) -> Iterator[Batch]:
        if self._batches is None:
            self._set_epoch()
            self._batches = iter(self._data)
            if self._stride():  # It has begun, and any other pass over it must be whole.
                for sampler in self._samplers:
                    sampler.skip = 0
        return self._batches

    def _set_epoch(self) -> None:
        for part in () if self._epoch_is_set else self._parts:
            if isinstance(part, Sampler):
                part.set_epoch(self._samplers[part] + self._shift + self.epoch, self._skipped)
            elif callable(getattr(part, "set_epoch", None)):
                part.set_epoch(self.epoch)
        self._epoch_is_set = True

    def _stride(self) -> int | None:
        """The examples in a batch of all ranks, if each batch is known to be one of a Sampler's."""
        data = self._data
        plain = _is_plain_loader(data)
        sampler = data.batch_sampler if plain and data.batch_sampler is not None else data
        sampler = data.sampler if plain and data.batch_sampler is None else sampler
        return sampler.batch_size if isinstance(sampler, Sampler) else None


def _is_plain_loader(data: Any) -> bool:
    return isinstance(data, DataLoader) and type(data).__iter__.__module__.startswith("torch")
