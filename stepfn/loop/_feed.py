"""One rank's data, epoch after epoch, with a position that can be saved."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader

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
        self._sampler = next((part for part in self._parts if isinstance(part, Sampler)), None)
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        generators = [getattr(part, "generator", None) for part in self._parts]
        self._draws = Draws([g for g in generators if isinstance(g, torch.Generator)], steps)
        self._batches: Iterator[Batch] | None = None
        self._torn = False  # whether a draw has failed, and left the loader who knows where
        self._begin(0)

    def _begin(self, epoch: int) -> None:
        self.epoch = epoch
        self._skipped = 0  # examples of a Sampler's epoch that other ranks have had
        self._asked = 0  # batches, since then; a rank that has run dry goes on counting
        self._dry = False
        self._batches, self._at_start = None, self._draws.saved()

    @property
    def fresh(self) -> bool:
        return not self._asked and not self._skipped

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
            with self._draws.lent():
                taken += itertools.islice(self._open(), count)
            self._torn, self._dry = False, len(taken) < count
        self._asked += count
        return taken

    def put_back(self, count: int) -> None:
        """Make the position that before the last `take`. Only `position` may follow."""
        self._asked, self._torn, self._dry = self._asked - count, True, False

    def next_epoch(self) -> None:
        self._begin(self.epoch + 1)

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

    def position(self) -> Position:
        exact = not self._torn
        used = self._batches is not None or self.epoch > 0
        return {
            "epoch": self.epoch,
            "skipped": self._skipped,
            "asked": self._asked,
            "dry": self._dry,
            "examples": self._sampler and self._skipped + self._asked * self._sampler.batch_size,
            "draws_at_start": self._at_start,
            "draws": self._draws.saved() if exact else None,
            "loader": self._data.state_dict() if self._stateful and exact and used else None,
        }

    def resume(self, positions: list[Position]) -> None:
        """Go on from the positions of the ranks that saved, however many they were."""
        saved = positions[self._team.rank % len(positions)]
        self._draws.restore(saved["draws_at_start"])
        self._begin(saved["epoch"])
        if len(positions) == self._team.size and (saved["loader"] is not None or not self._sampler):
            self._resume_own(saved)
        elif self._sampler and saved["examples"] is not None:
            self._resume_sampler(positions, saved)
        elif saved["asked"]:
            warn(
                f"{len(positions)} ranks saved their place in the data, and there are "
                f"{self._team.size} now, so the epoch begins again. A loop.Sampler would go on."
            )

    def _resume_own(self, saved: Position) -> None:
        self._skipped, self._asked, self._dry = saved["skipped"], saved["asked"], saved["dry"]
        if saved["loader"] is not None and self._stateful:
            self._data.load_state_dict(saved["loader"])
            if not (self.fresh or self._dry):
                self._reopen(saved)
            elif saved["draws"] is not None:
                if isinstance(self._data, DataLoader):
                    with self._draws.lent():
                        iter(self._data)  # torchdata draws while it takes up a finished pass
                self._draws.restore(saved["draws"])
        elif self._asked:
            with self._draws.lent():
                passed = sum(1 for _ in itertools.islice(self._open(), self._asked))
            if passed < self._asked and not self._dry:
                raise CheckpointError(
                    f"The checkpoint is from after batch {self._asked} of epoch {self.epoch}, but "
                    f"the data has only {passed}. Resume with the same data, from its beginning."
                )

    def _resume_sampler(self, positions: list[Position], saved: Position) -> None:
        same_ranks = len(positions) == self._team.size
        places = {position["examples"] for position in positions}
        if len(places) > 1 and not same_ranks:
            warn("The ranks had drawn replacements for bad batches, so a few examples come again.")
        self._skipped = saved["examples"] if same_ranks else min(places)
        if self._skipped:
            self._reopen(saved)

    def _reopen(self, saved: Position) -> None:
        """Start a pass as it was started before, and let it draw on from where it was."""
        with self._draws.lent():
            self._open()
        if saved["draws"] is not None:
            self._draws.restore(saved["draws"], own=not self._stateful)

    def _open(self) -> Iterator[Batch]:
        if self._batches is None:
            for part in self._parts:
                if isinstance(part, Sampler):
                    part.set_epoch(self.epoch, self._skipped)
                elif callable(getattr(part, "set_epoch", None)):
                    part.set_epoch(self.epoch)
            self._batches = iter(self._data)
        return self._batches
