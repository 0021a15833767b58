"""One rank's data, epoch after epoch, from a position that can be saved and taken up again."""

import copy
import itertools
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose
from stepfn.core import Batch
from stepfn.core import data as checksums
from stepfn.core.data import dataset_length, parts_of, sampler_of
from stepfn.errors import ArgumentError, BatchError, CheckpointError, warn
from stepfn.loop._sampler import ON_PASS, Sampler
from stepfn.tensors import prng
from stepfn.tensors.prng import HostGenerators

ResumePoint = dict[str, Any]

_LOST_GENERATORS = (
    "The data or its workers use random numbers that a checkpoint cannot hold. So the run "
    "continues with the same examples as an uninterrupted one, but with different augmentations. "
    "Draw from the global generators, and use a loop.Sampler, which seeds them in the workers for "
    "each batch."
)


class Feed:
    """After an error in a step, the loader is past the batch that the checkpoint follows.

    The position then includes an anchor: the last position at which the two agreed. A resumed run
    starts there and loads the batches in between again, so that no step pays for a snapshot.
    """

    def __init__(
        self, data: Any, steps: int, group: RankGroup, saved: list[ResumePoint] | None
    ) -> None:
        """`saved` has the position of each rank that saved, and is `None` if nothing is saved."""
        saving = saved is not None
        if saving and getattr(data, "num_workers", 0) > 1 and not getattr(data, "in_order", True):
            raise ArgumentError(
                "With in_order=False no checkpoint can tell which batches were trained on, so a "
                "resume would lose some and repeat others. Set in_order=True."
            )
        self.data, self._parts, self._group = data, list(parts_of(data)), group
        self._sampler = next((part for part in self._parts if isinstance(part, Sampler)), None)
        self._first_epoch = self._sampler.epoch if self._sampler is not None else 0
        # A state with steps behind it, or a sampler with passes behind it, gets another order.
        passes = group.gather(getattr(self._sampler, "passes", 0), Purpose.START)
        self._passes = max(passes)
        self._shift = steps + self._passes
        self._unmoved: int | None = None  # an epoch in which hidden samplers are left alone
        # The examples in a batch of all ranks, if each batch is known to be one of a Sampler's.
        self._stride = order.batch_size if isinstance(order := sampler_of(data), Sampler) else None
        self._draws = DataRng(self._parts, steps)
        self._torn = False  # whether an error has left the loader at an unknown place
        self._begin(0)
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        self._anchored = saving and bool(self._stateful or self._stride)
        self.identity = self._identify() if saving else {}
        self._anchor = self._exact_position(None) if self._anchored else None
        # Until `resume`, the data stands where the checkpoint says.
        self._positions = saved or []
        self._saved = saved[group.rank % len(saved)] if saved else None
        if self._saved:
            self.epoch, self._shift = self._saved["epoch"], self._saved["shift"]

    def _begin(self, epoch: int) -> None:
        self.epoch = epoch
        self.asked = 0  # batches; a rank that has run dry goes on counting
        self._skipped = 0  # examples of a Sampler's epoch that came before those
        self.dry = self._epoch_is_set = False
        self._last: list[Batch] = []
        self._hidden: set[Sampler] = set()
        self._batches: Iterator[Batch] | None = None
        self._at_start = self._draws.saved()
        self.commit()

    @property
    def fresh(self) -> bool:
        return not self.asked and not self._skipped

    def length(self) -> int | None:
        try:
            return len(self.data)
        except (TypeError, NotImplementedError):  # A DataLoader's dataset, too, may have none.
            return None

    def take(self, count: int) -> list[Batch]:
        """The next batches of this epoch: fewer, or none, at its end."""
        taken: list[Batch] = []
        if not self.dry:
            self._torn = True
            # A list draws no random numbers, so swapping the generators would only cost time.
            with nullcontext() if type(self.data) in (list, tuple) else self._loading():
                taken += itertools.islice(self._open(), count)
            self._torn, self.dry, self._last = False, len(taken) < count, taken[-1:] or self._last
        self.asked += count
        return taken

    @contextmanager
    def _loading(self) -> Iterator[None]:
        token = ON_PASS.set(self._move_hidden)
        try:
            with self._draws.lent():
                yield
        finally:
            ON_PASS.reset(token)

    def _move_hidden(self, sampler: Sampler) -> None:
        """A sampler inside a wrapper, such as tqdm, shows itself only when its pass begins."""
        if sampler not in (self._sampler, *self._hidden) and self.epoch != self._unmoved:
            self._hidden.add(sampler)
            sampler.passes = self._shift + self.epoch

    def commit(self) -> None:
        """Count the batches taken so far as trained on."""
        self._committed = self.asked, self.dry, self._last

    def next_epoch(self) -> None:
        self._begin(self.epoch + 1)
        if self._anchored:
            self.position()

    def close(self) -> None:
        """Let the loader's workers end. The caller's sampler goes on with the next order."""
        self._batches, self._last = None, []
        self.commit()
        if (sampler := self._sampler) is not None:
            saved = self._saved
            begun = bool(saved["asked"] or saved["skipped"]) if saved else not self.fresh
            sampler.set_epoch(self._first_epoch)
            has_moved = self.epoch or begun
            sampler.passes = self._shift + self.epoch + begun if has_moved else self._passes
            sampler.always_randperm = False

    def why_empty(self) -> BatchError:
        if self.epoch and isinstance(self.data, Iterator):
            return BatchError(
                "The data is a generator, and is used up after one epoch. Pass a list or a "
                "DataLoader, make the generator endless, or stop with max_epochs=1."
            )
        return BatchError(
            f"The data is empty in epoch {self.epoch}. If it is a DataLoader with drop_last=True, "
            "its dataset may be smaller than one batch."
        )

    def _open(self) -> Iterator[Batch]:
        if self._batches is None:
            self._set_epoch()
            self._batches = iter(self.data)
        return self._batches

    def _set_epoch(self) -> None:
        for part in () if self._epoch_is_set else self._parts:
            if isinstance(part, Sampler):
                part.set_epoch(self._first_epoch + self._shift + self.epoch, self._skipped)
            elif callable(getattr(part, "set_epoch", None)):
                part.set_epoch(self.epoch)
        self._epoch_is_set = True

    # Saving

    def position(self) -> ResumePoint:
        if self._saved:
            return self._saved
        if self._torn or self.asked != self._committed[0]:
            return {**self._counts(), "draws": None, "loader": None, "anchor": self._anchor}
        used = self._stateful and (self._batches is not None or self.epoch > 0)
        position = self._exact_position(copy.deepcopy(self.data.state_dict()) if used else None)
        self._anchor = position if self._anchored else None
        return position

    def _exact_position(self, loader: Any) -> ResumePoint:
        return {**self._counts(), "draws": self._draws.saved(), "loader": loader}

    def _counts(self) -> ResumePoint:
        asked, dry, last = self._committed
        return {
            "epoch": self.epoch,
            "shift": self._shift,
            "skipped": self._skipped,
            "asked": asked,
            "dry": dry,
            "examples": self._stride and self._skipped + asked * self._stride,
            "last_batch": checksums.of_tensors(last),
            "draws_at_start": self._at_start,
            "identity": self.identity,
            "batches": None if self._skipped else self.length(),
            "unmoved": self._unmoved,
            "always_randperm": getattr(self._sampler, "always_randperm", False),
        }

    def _identify(self) -> dict[str, Any]:
        identity = {
            "contents": checksums.of_dataset(self.data) or None,
            **{f"attribute {name}": x for name, x in checksums.of_attributes(self.data).items()},
            "length": dataset_length(self.data),
            "batch size": self._stride or getattr(sampler_of(self.data), "batch_size", None),
        }
        if (own := self._sampler) is not None:
            identity.update(length=int(own.examples), seed=int(own.seed), shuffle=own.shuffle)
        return identity

    # Resuming

    def changes(self) -> dict[str, str]:
        """In what the data differs from that of the ranks that saved, with words for each."""
        if (ranks := len(self._positions)) != self._group.size and not self._stride:
            return {"ranks": f"the count of ranks, from {ranks} to {self._group.size}"}
        saved, hashed = (self._saved or {}).get("identity", {}), ("contents", "attribute")
        return {
            name: "the examples"
            if name.startswith(hashed)
            else f"the data's {name}, from {old} to {new}"
            for name, old in saved.items()
            if None not in (old, new := self.identity.get(name)) and old != new
        }

    def resume(self, interrupted: Callable[[], bool]) -> None:
        """Go on from the positions of the ranks that saved, however many they were."""
        assert self._saved is not None
        # A dataset may change its own attributes, as when it shuffles them.
        changes = {k: x for k, x in self.changes().items() if not k.startswith("attribute")}
        saved, positions = self._saved, self._positions
        self._saved, self._interrupted = None, interrupted
        self._unmoved = saved.get("unmoved", saved["epoch"])  # as they were before that field
        if self._sampler is not None:
            self._sampler.always_randperm = saved.get("always_randperm", True)
        skips = bool(self._stride) and saved["examples"] is not None
        resized = skips and bool(changes.pop("batch size", ""))
        same_split = len(positions) == self._group.size and not resized
        try:
            if changes or not (skips or same_split):
                causes = "; ".join(changes.values()) or "the sampler"
                raise _cannot_go_on(saved, f"Since then this has changed: {causes}")
            self._go_on(saved, same_split)
        except CheckpointError:
            if any(map(_is_in_mid_epoch, positions)):
                raise
            # Nothing of the epoch is left to lose, so the new data serves from the next one on.
            self._draws.restore(saved["draws"] or saved["draws_at_start"])
            self._begin(saved["epoch"])
            self.asked = int(any(x["asked"] or x["skipped"] for x in positions))
            self.dry = bool(self.asked)
            self.commit()

    def _go_on(self, saved: ResumePoint, same_split: bool) -> None:
        start = (same_split and self._anchored and saved.get("anchor")) or saved
        loses_draws = self._workers_lose_draws(start)
        if not self._seek(start, saved, same_split):
            # Where the order is known, a batch that differs each time is only augmented anew.
            order = getattr(order := sampler_of(self.data), "sampler", order)
            known = isinstance(order, Sampler) or type(order).__module__.startswith("torch")
            if not (known and dataset_length(self.data) and self._varies(start)):
                raise _cannot_go_on(
                    saved, "When they are loaded again, the last one is a different batch"
                )
            self._seek(start, saved, same_split)
            loses_draws = True
        if loses_draws:
            warn(_LOST_GENERATORS)

    def _seek(self, start: ResumePoint, saved: ResumePoint, same_split: bool) -> bool:
        """Whether the last batch, if it is loaded again, is the one that was trained on."""
        self._draws.restore(start["draws_at_start"])
        self._begin(start["epoch"])
        loader = start["loader"] if same_split and self._stateful else None
        if loader is not None:
            self._by_state_dict(start)
        elif self._stride and start["examples"] is not None:
            positions = [start] if same_split else self._positions
            places = {position["examples"] for position in positions}
            if len(places) > 1:
                warn(
                    "The ranks had drawn replacements for bad batches, so a few batches will be "
                    "repeated."
                )
            self._skipped = min(places)
            if self._skipped:
                self._reopen(start)
        else:
            self._skipped = start["skipped"]
            self._load_again(start["asked"], start)
        self.commit()
        if self._anchored:
            self._anchor = self._exact_position(loader)
        self._load_again(saved["asked"] - start["asked"], saved)
        self.commit()
        last = checksums.of_tensors(self._last)
        return self._interrupted() or last is None or saved["last_batch"] in (None, last)

    def _by_state_dict(self, saved: ResumePoint) -> None:
        self._skipped, self.asked, self.dry = saved["skipped"], saved["asked"], saved["dry"]
        if self.fresh or self.dry:
            self.data.load_state_dict(copy.deepcopy(saved["loader"]))
            if isinstance(self.data, DataLoader):
                self._warm_up()
            self._draws.restore(saved["draws"])
        else:
            self._set_epoch()  # first, since it may rewind
            self.data.load_state_dict(copy.deepcopy(saved["loader"]))
            self._reopen(saved)

    def _load_again(self, batches: int, saved: ResumePoint) -> None:
        for _ in range(batches):
            found = self.take(1)
            if self._interrupted():
                return
            if not found and not saved["dry"]:
                raise _cannot_go_on(saved, f"Now the data has only {self.asked - 1}")

    def _reopen(self, saved: ResumePoint) -> None:
        """Start a pass as it was started before, and let it draw on from where it was."""
        with self._draws.lent():
            self._open()
        if saved["draws"] is not None:
            self._draws.restore(saved["draws"], own=not self._stateful)

    def _warm_up(self) -> None:
        """A loader's first pass draws more, if it keeps its workers or has a state to take up."""
        with self._draws.lent():
            iter(self.data)

    def _workers_lose_draws(self, saved: ResumePoint) -> bool:
        """Start persistent workers, whose generators are lost, and see whether that matters."""
        persistent = saved["epoch"] and getattr(self.data, "persistent_workers", False)
        if self._stateful:
            goes_on = persistent or (saved["asked"] and not saved["dry"])
            if not (goes_on and self._sampler is None and getattr(self.data, "num_workers", 0)):
                return False
            return len({checksums.of_first_examples(self.data, seed) for seed in (0, 1)}) > 1
        if persistent:
            self._warm_up()
        return bool(persistent) and not self._stride and self._varies(saved)

    def _varies(self, saved: ResumePoint) -> bool:
        """Whether the epoch's first batch depends on more than the checkpoint holds."""

        def first_batch() -> int:
            self._draws.restore(saved["draws_at_start"])
            self._begin(saved["epoch"])
            return checksums.of_contents(self.take(1))

        return first_batch() != first_batch()


def _is_in_mid_epoch(saved: ResumePoint) -> bool:
    done = saved["examples"] or saved["asked"]
    whole = saved.get("identity", {}).get("length") if saved["examples"] else saved.get("batches")
    return bool(done) and not (saved["dry"] or (whole and done >= whole))


def _cannot_go_on(saved: ResumePoint, cause: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint follows {saved['asked']} batches of epoch {saved['epoch']}. {cause}. So "
        "examples would be lost or repeated. Resume with the data as it was, or begin a new epoch: "
        "pass loop.Checkpoints(directory).resume(like)[0] to fit(), with another checkpoint_dir. A "
        "loop.Sampler can resume with any batch size and number of ranks. Data that shuffles "
        "itself needs state_dict() and load_state_dict()."
    )


# The random numbers that data draws: shuffling, and augmentation in this process. The data gets
# copies of the global generators to itself. It so draws what it would in a plain loop, whatever
# hooks and validation draw in between, and its position can be saved.


_MOST_SECONDS = 120
_turns: dict[int, Any] = {}  # by process, so that a fork's child finds its own free


class Turn:
    """Keeps the runs of other threads out while this one loads, steps or validates.

    `prng.LOCK` cannot serve, since a loader may wait for a thread that runs a step of its own.
    """

    def __init__(self) -> None:
        self._lock = _turns.setdefault(os.getpid(), threading.RLock())

    def __enter__(self) -> None:
        if not self._lock.acquire(timeout=_MOST_SECONDS):  # The other run may be waiting for this.
            self._lock = threading.RLock()
            self._lock.acquire()
            warn(
                f"A fit() in another thread has held the global generators for {_MOST_SECONDS} s. "
                "This one stops waiting for it, so their random numbers may not repeat."
            )

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class DataRng:
    def __init__(self, parts: list[Any], steps: int) -> None:
        """For a loader's parts. A state with `steps` behind it gets other draws."""
        own = [getattr(part, "generator", None) for part in parts]
        self._own = [generator for generator in own if isinstance(generator, torch.Generator)]
        shared = HostGenerators.current()
        self._generators = shared._replace(of_numpy=copy.deepcopy(shared.of_numpy))
        if steps:
            with self.lent():
                _branch_off(steps)
        # A thread that prefetches draws from the copies and from the originals, in turn. The
        # code after a run gets the same numbers whether or not that run was resumed.
        _branch_off(2**32 - 1)

    @contextmanager
    def lent(self) -> Iterator[None]:
        with prng.LOCK:
            theirs = HostGenerators.current()
            self._generators.install()
        try:
            yield
        finally:
            with prng.LOCK:
                self._generators = HostGenerators.current()
                theirs.install()

    def saved(self) -> dict[str, Any]:
        of_torch, (version, words, spare), of_numpy = self._generators
        return {
            "torch": of_torch,
            "python": (version, np.array(words, np.uint32), spare),
            "numpy": of_numpy.state,
            "own": [generator.get_state() for generator in self._own],
        }

    def restore(self, saved: dict[str, Any], *, own: bool = True) -> None:
        version, words, spare = saved["python"]
        of_numpy = getattr(np.random, saved["numpy"]["bit_generator"])()
        of_numpy.state = saved["numpy"]
        of_python = version, tuple(words.tolist()), spare
        self._generators = HostGenerators(saved["torch"], of_python, of_numpy)
        for generator, position in zip(self._own if own else (), saved["own"], strict=False):
            generator.set_state(position)


def _branch_off(branch: int) -> None:
    """Seed each global generator from its own next number."""
    torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) + branch)
    random.seed(random.getrandbits(62) + branch)
    np.random.seed((np.random.randint(2**31), branch))
