"""A feed whose position can be saved, and taken up again."""

import copy
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from stepfn.comm.group import RankGroup
from stepfn.errors import CheckpointError, warn
from stepfn.loop import _checksums
from stepfn.loop._data_iterator import DataIterator

Position = dict[str, Any]

_LOST_GENERATORS = (
    "The loader's workers use random numbers, which a checkpoint cannot hold for persistent "
    "workers or in a loader's state_dict(). So the run goes on with other augmentations than an "
    "unbroken one. A loop.Sampler seeds them for each batch."
)


class ResumableIterator(DataIterator):
    """After an error in a step, the loader is past the batch that the checkpoint follows.

    The position then includes an anchor: the last position at which the two agreed. A resumed run
    starts there and loads the batches in between again, so that no step pays for a snapshot.
    """

    def __init__(self, data: Any, steps: int, group: RankGroup, saving: bool) -> None:
        super().__init__(data, steps)
        self._group = group
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        self._anchored = saving and bool(self._stateful or self._stride())
        self._identity = self._identify() if saving else {}
        self._anchor = self._exact_position(None) if self._anchored else None

    def next_epoch(self) -> None:
        super().next_epoch()
        if self._anchored:
            self.position()

    def position(self) -> Position:
        if self._torn or self.asked != self._committed.asked:
            return {**self._counts(), "draws": None, "loader": None, "anchor": self._anchor}
        used = self._stateful and (self._batches is not None or self.epoch > 0)
        position = self._exact_position(copy.deepcopy(self._data.state_dict()) if used else None)
        self._anchor = position if self._anchored else None
        return position

    def _exact_position(self, loader: Any) -> Position:
        return {**self._counts(), "draws": self._draws.saved(), "loader": loader}

    def _counts(self) -> Position:
        (asked, dry, last), stride = self._committed, self._stride()
        return {
            "epoch": self.epoch,
            "shift": self._shift,
            "skipped": self._skipped,
            "asked": asked,
            "dry": dry,
            "examples": stride and self._skipped + asked * stride,
            "last_batch": _checksums.of_tensors(last),
            "draws_at_start": self._at_start,
            "identity": self._identity,
            "always_randperm": any(sampler.always_randperm for sampler in self._samplers),
        }

    def _identify(self) -> dict[str, Any]:
        identity = {"contents": _checksums.of_dataset(self._data) or None}
        if isinstance(self._data, DataLoader) and not isinstance(
            self._data.dataset, IterableDataset
        ):
            dataset = self._data.dataset
            identity["length"] = len(dataset) if isinstance(dataset, Sized) else None
        for sampler in self._samplers:
            identity.update(
                length=int(sampler.examples), seed=int(sampler.seed), shuffle=sampler.shuffle
            )
        return identity

    # Resuming

    def resume(self, positions: list[Position], interrupted: Callable[[], bool]) -> None:
        """Go on from the positions of the ranks that saved, however many they were."""
        saved = positions[self._group.rank % len(positions)]
        same_ranks, self._interrupted = len(positions) == self._group.size, interrupted
        start = (same_ranks and self._anchored and saved.get("anchor")) or saved
        for sampler in self._samplers:
            sampler.always_randperm = saved.get("always_randperm", True)
        problem = self._check_workers(start)
        self._draws.restore(start["draws_at_start"])
        self._shift = start["shift"]
        self._begin(start["epoch"])

        if same_ranks and start["loader"] is not None and self._stateful:
            self._by_state_dict(start)
        elif self._stride() and start["examples"] is not None:
            self._by_skipping([start] if same_ranks else positions, start)
        elif same_ranks:
            self._skipped = start["skipped"]
            problem = self._by_loading_again(start["asked"], start) or problem
        elif start["asked"]:
            problem = (
                f"{len(positions)} ranks saved their place in the data, and there are "
                f"{self._group.size} now, so the epoch begins again. A loop.Sampler would go on."
            )
        self.commit()
        if self._anchored:
            self._anchor = self._exact_position(start["loader"] if same_ranks else None)
        if start is not saved:
            problem = self._by_loading_again(saved["asked"] - start["asked"], saved) or problem
            self.commit()
        if problem := problem or self._check_identity(saved, same_ranks):
            warn(problem)

    def _by_state_dict(self, saved: Position) -> None:
        self._skipped, self.asked, self.dry = saved["skipped"], saved["asked"], saved["dry"]
        if self.fresh or self.dry:
            self._data.load_state_dict(copy.deepcopy(saved["loader"]))
            if isinstance(self._data, DataLoader):
                self._warm_up()
            self._draws.restore(saved["draws"])
        else:
            self._set_epoch()  # first, since it may rewind
            self._data.load_state_dict(copy.deepcopy(saved["loader"]))
            self._reopen(saved)

    def _by_skipping(self, positions: list[Position], saved: Position) -> None:
        places = {position["examples"] for position in positions}
        if len(places) > 1:
            warn("The ranks had drawn replacements for bad batches, so a few examples come again.")
        self._skipped = min(places)
        if self._skipped:
            self._reopen(saved)

    def _by_loading_again(self, batches: int, saved: Position) -> str | None:
        """Load and drop batches, and say what is wrong if the last is not the one in `saved`."""
        for _ in range(batches):
            found = self.take(1)
            if self._interrupted():
                return None
            if not found and not saved["dry"]:
                raise CheckpointError(
                    f"The checkpoint is from after batch {saved['asked']} of epoch {self.epoch}, "
                    f"but the data has only {self.asked - 1}. Resume with the same data, from its "
                    "beginning."
                )
        if not self._last or saved["last_batch"] in (None, _checksums.of_tensors(self._last)):
            return None
        return (
            f"Batch {self.asked} of epoch {self.epoch} is not the one that the checkpoint "
            "followed, so examples may be lost or repeated. Has the data or its batch size "
            "changed? If it keeps an order or a generator of its own, give it state_dict(). If "
            "persistent workers augment it, use a loop.Sampler."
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

    def _check_workers(self, saved: Position) -> str | None:
        """Start persistent workers, whose generators are lost, and see whether that matters."""
        persistent = saved["epoch"] and getattr(self._data, "persistent_workers", False)
        if self._stateful:
            goes_on = persistent or (saved["asked"] and not saved["dry"])
            lost = goes_on and not self._samplers and _workers_use_random_numbers(self._data)
            return _LOST_GENERATORS if lost else None
        if not persistent:
            return None
        self._warm_up()
        if self._stride() or self._first_batch(saved) == self._first_batch(saved):
            return None
        return _LOST_GENERATORS

    def _first_batch(self, saved: Position) -> int:
        self._draws.restore(saved["draws_at_start"])
        with self._draws.lent():
            return _checksums.of_contents([next(iter(self._data), None)])

    def _check_identity(self, saved: Position, same_ranks: bool) -> str | None:
        changes = [
            "its examples" if name == "contents" else f"its {name}, from {old} to {new}"
            for name, old in saved.get("identity", {}).items()
            if None not in (old, new := self._identity.get(name)) and old != new
        ]
        if not changes or not (same_ranks or self._stride()):
            return None
        return (
            f"The data has changed since the checkpoint: {'; '.join(changes)}. The run goes on in "
            f"epoch {self.epoch}, in which examples may be lost or repeated."
        )


def _workers_use_random_numbers(data: Any) -> bool:
    """Whether workers with other seeds make other examples. The loader itself is left as it is."""
    if not (isinstance(data, DataLoader) and data.num_workers and isinstance(data.dataset, Sized)):
        return False
    if isinstance(data.dataset, IterableDataset):
        return False
    examples = Subset(data.dataset, range(min(len(data.dataset), 8)))

    def checksum(seed: int) -> int:
        probe = DataLoader(
            examples,
            batch_size=None if data.batch_sampler is None else len(examples),
            num_workers=1,
            collate_fn=data.collate_fn,
            worker_init_fn=data.worker_init_fn,
            multiprocessing_context=data.multiprocessing_context,
            generator=torch.Generator().manual_seed(seed),
        )
        return _checksums.of_contents(list(probe))

    try:
        return checksum(0) != checksum(1)
    except Exception:  # such as for a dataset whose keys are no indices
        return False
