"""One rank's data, epoch after epoch, with a position that can be saved."""

import itertools
import zlib
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import _pytree
from .._errors import BatchError, CheckpointError, warn
from .._stack import Batch
from ._data import parts_of
from ._draws import Draws
from ._sampler import Sampler
from ._team import Team

Position = dict[str, Any]


class Feed:
    def __init__(self, data: Any, team: Team, steps: int) -> None:
        self._data, self._team, self._parts = data, team, list(parts_of(data))
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        self._samplers = {part: part.epoch for part in self._parts if isinstance(part, Sampler)}
        self._shift = steps  # so that a state with steps behind it gets another order
        generators = [getattr(part, "generator", None) for part in self._parts]
        self._draws = Draws([g for g in generators if isinstance(g, torch.Generator)], steps)
        self._batches: Iterator[Batch] | None = None
        self._torn = False  # whether the loader is not where the counts below say
        self._begin(0)

    def _begin(self, epoch: int) -> None:
        self.epoch = epoch
        self.asked = 0  # batches; a rank that has run dry goes on counting
        self._skipped = 0  # examples of a Sampler's epoch that came before those
        self._dry = self._epoch_is_set = False
        self._last: list[Batch] = []
        self._batches, self._at_start = None, self._draws.saved()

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
        if not self._dry:
            self._torn = True
            with self._draws.lent(needed=type(self._data) not in (list, tuple)):
                taken += itertools.islice(self._open(), count)
            self._torn, self._dry, self._last = False, len(taken) < count, taken[-1:] or self._last
        self.asked += count
        return taken

    def put_back(self, asked: int) -> None:
        """Go back to an earlier count of batches. Only `position` may follow."""
        if asked != self.asked:
            self.asked, self._torn, self._dry, self._last = asked, True, False, []

    def next_epoch(self) -> None:
        self._begin(self.epoch + 1)

    def close(self) -> None:
        """Let the loader's workers end, and leave the caller's sampler as it was."""
        self._batches, self._last = None, []
        for sampler, epoch in self._samplers.items():
            sampler.set_epoch(epoch)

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
        plain = isinstance(data, DataLoader) and type(data).__iter__.__module__.startswith("torch")
        sampler = data.batch_sampler if plain and data.batch_sampler is not None else data
        sampler = data.sampler if plain and data.batch_sampler is None else sampler
        return sampler.batch_size if isinstance(sampler, Sampler) else None

    # Saving and resuming

    def position(self) -> Position:
        exact, stride = not self._torn, self._stride()
        used = self._batches is not None or self.epoch > 0
        return {
            "epoch": self.epoch,
            "shift": self._shift,
            "skipped": self._skipped,
            "asked": self.asked,
            "dry": self._dry,
            "examples": stride and self._skipped + self.asked * stride,
            "last_batch": _checksum(self._last),
            "draws_at_start": self._at_start,
            "draws": self._draws.saved() if exact else None,
            "loader": self._data.state_dict() if self._stateful and exact and used else None,
        }

    def resume(self, positions: list[Position]) -> None:
        """Go on from the positions of the ranks that saved, however many they were."""
        saved, same_ranks = (
            positions[self._team.rank % len(positions)],
            len(positions) == self._team.size,
        )
        if (
            saved["epoch"]
            and getattr(self._data, "persistent_workers", False)
            and not self._stateful
        ):
            self._warm_up()
        self._draws.restore(saved["draws_at_start"])
        self._shift = saved["shift"]
        self._begin(saved["epoch"])
        if same_ranks and saved["loader"] is not None and self._stateful:
            self._by_state_dict(saved)
        elif self._stride() and saved["examples"] is not None:
            self._by_skipping([saved] if same_ranks else positions, saved)
        elif same_ranks:
            self._by_loading_again(saved)
        elif saved["asked"]:
            warn(
                f"{len(positions)} ranks saved their place in the data, and there are "
                f"{self._team.size} now, so the epoch begins again. A loop.Sampler would go on."
            )

    def _by_state_dict(self, saved: Position) -> None:
        self._skipped, self.asked, self._dry = saved["skipped"], saved["asked"], saved["dry"]
        if self.fresh or self._dry:
            self._data.load_state_dict(saved["loader"])
            if isinstance(self._data, DataLoader):
                self._warm_up()
            self._draws.restore(saved["draws"])
        else:
            self._set_epoch()  # first, since it may rewind
            self._data.load_state_dict(saved["loader"])
            self._reopen(saved)

    def _by_skipping(self, positions: list[Position], saved: Position) -> None:
        places = {position["examples"] for position in positions}
        if len(places) > 1:
            warn("The ranks had drawn replacements for bad batches, so a few examples come again.")
        self._skipped = min(places)
        if self._skipped:
            self._reopen(saved)

    def _by_loading_again(self, saved: Position) -> None:
        self._skipped, self.asked, self._dry = saved["skipped"], saved["asked"], saved["dry"]
        passed = 0
        with self._draws.lent():
            for batch in itertools.islice(self._open(), self.asked) if self.asked else ():
                passed, self._last = passed + 1, [batch]
        if passed < self.asked and not self._dry:
            raise CheckpointError(
                f"The checkpoint is from after batch {self.asked} of epoch {self.epoch}, but the "
                f"data has only {passed}. Resume with the same data, from its beginning."
            )
        if saved["last_batch"] not in (None, _checksum(self._last)):
            warn(
                f"Batch {passed} of epoch {self.epoch} is not the one that the checkpoint "
                "followed, so examples may be lost or repeated. Has the data or its batch size "
                "changed? If it keeps an order or a generator of its own, give it state_dict()."
            )

    def _reopen(self, saved: Position) -> None:
        """Start a pass as it was started before, and let it draw on from where it was."""
        with self._draws.lent():
            self._open()
        if saved["draws"] is not None:
            self._draws.restore(saved["draws"], own=not self._stateful)

    def _warm_up(self) -> None:
        """A loader's first pass draws more, if it keeps its workers or has a state to take up."""
        with self._draws.lent():
            iter(self._data)


def _checksum(batches: list[Batch]) -> int | None:
    total = 0
    for tensor in _pytree.tensors(batches):
        if tensor.layout == torch.strided and tensor.numel():
            data = tensor.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8)
            total = zlib.crc32(data.numpy().data, total)
    return total if batches else None
