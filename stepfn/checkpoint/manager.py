"""A directory of checkpoints that keeps the last few and the best."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from stepfn.checkpoint import reader, save_load, writer
from stepfn.checkpoint.files import PathLike, as_path, explained
from stepfn.checkpoint.lock import locked
from stepfn.checkpoint.manifest import MANIFEST_NAME, Manifest, read_manifest, tensor_files
from stepfn.comm.group import RankGroup
from stepfn.core import TrainState
from stepfn.core.state import check_state
from stepfn.errors import CheckpointError, check_count, check_flag, warn

_NAME = re.compile(r"step-(\d{8,})")


class Checkpoints:
    """A directory of checkpoints that keeps the last few and the best. `fit` uses one.

    It deletes only checkpoints that it made. The directory is locked against other processes during
    each save, and in a `with` block from the first save to the block's end.

    Args:
        directory: Each checkpoint is `directory/step-<counters.steps>`.
        keep: How many to keep, beside the best. `None` keeps all.
        background: `save` copies the state to the host and returns. Its errors are raised by the
            next call, so end with `wait`, or use a `with` block.
        frozen: If false, frozen parameters are recorded only by their checksums.

    Raises:
        CheckpointError: If the directory is in use, or is itself a checkpoint.

    Examples:
        >>> checkpoints = loop.Checkpoints("run", keep=2)
        >>> state = sf.make_step(torch.mul, optim.adam()).init(torch.ones(()))
        >>> checkpoints.save(state, info="a note").name, checkpoints.resume(like=state)[1]
        ('step-00000000', 'a note')
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: int | None = 3,
        background: bool = False,
        frozen: bool = True,
    ) -> None:
        if keep is not None:
            check_count("keep", keep)
        check_flag("background", background)
        check_flag("frozen", frozen)
        self._frozen = frozen
        self.base: TrainState | None = None  # what a resume will take frozen parameters from
        self.directory = as_path("directory", directory)
        if (self.directory / MANIFEST_NAME).exists() and tensor_files(self.directory):
            raise CheckpointError(
                f"{self.directory} is one checkpoint. Give the directory above it, or load() it."
            )
        self._keep, self._background = keep, background
        self.group = RankGroup()
        self._writers: RankGroup | None = None
        self._running: Future[None] | None = None
        self._blocks: list[ExitStack] = []  # what each open `with` block holds

    def __enter__(self) -> "Checkpoints":
        self._blocks.append(ExitStack())
        return self

    def __exit__(self, *_: object) -> None:
        with self._blocks[-1]:
            try:
                self.wait()
            finally:
                self._blocks.pop()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out for the block, even those of this process. All ranks call this."""
        with ExitStack() as held:
            self.group.first(lambda: held.enter_context(locked(self.directory, run=self)))
            yield

    def save(self, state: TrainState, *, info: Any = None, best: bool = False) -> Path:
        """Save the state with plain data as `info`, and delete old checkpoints.

        With `best`, this one is kept until a later one is marked so.
        """
        check_state(state)
        self.wait()
        path = self.directory / f"step-{int(state.counters.steps.max()):08}"
        base = None if self._frozen else self.base or state
        snapshot = writer.snapshot(state, info, self.group, copy=self._background, base=base)
        if not self._background:
            self._write(snapshot, path, best, self.group)
            return path
        self._writers = self._writers or self.group.apart()
        pool = ThreadPoolExecutor(1, "stepfn checkpoint")
        self._running = pool.submit(self._write, snapshot, path, best, self._writers)
        pool.shutdown(wait=False)
        return path

    def wait(self) -> None:
        """Wait for a save in the background, and raise its error if it has failed."""
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def resume(self, like: TrainState) -> tuple[TrainState, Any] | None:
        """The last checkpoint that can be loaded, and its `info`; `None` if there are none.

        Later ones that cannot are renamed, with a warning. If none can, this raises.
        """
        found = self.newest_with_manifest(like)
        return found and (found[0], save_load.own_info(found[1], self.group))

    def best(self, like: TrainState) -> TrainState | None:
        """The last checkpoint that was saved as the best."""
        self.wait()
        path = self.group.first(lambda: self._best(self._own()))
        return None if path is None else self._load(path, like)[0]

    def newest_with_manifest(self, like: TrainState) -> tuple[TrainState, Manifest] | None:
        check_state(like)
        self.wait()
        failures: list[tuple[Path, CheckpointError]] = []
        for path in self.group.first(self._all)[::-1]:
            try:
                found = self._load(path, like)
            except CheckpointError as error:
                failures.append((path, error))
                continue
            for failed, cause in failures:
                fate = self.group.first(partial(self._pass_over, failed))
                warn(f"{cause} It {fate}, and training resumes from {path.name}.")
            return found
        if failures:
            raise CheckpointError(
                f"{failures[0][1]} No other checkpoint in {self.directory} can be loaded. To start "
                "anew, use another directory."
            )
        return None

    def _pass_over(self, path: Path) -> str:
        """Rename it, unless the directory is another run's. Says which."""
        with ExitStack() as held:
            try:
                held.enter_context(locked(self.directory))
            except CheckpointError:
                return "stays, since the directory is in use"
            return f"is now {_set_aside(path).name}"

    def _load(self, path: Path, like: TrainState) -> tuple[TrainState, Manifest]:
        found = []

        def read() -> None:
            manifest = read_manifest(path)
            found.append((reader.read(path, manifest, like, self.group), manifest))

        self.group.each(read)
        return found[0]

    def _write(self, snapshot: writer.Snapshot, path: Path, best: bool, group: RankGroup) -> None:
        with ExitStack() as this_save:
            held = self._blocks[0] if self._blocks else this_save
            group.first(lambda: held.enter_context(locked(self.directory)))
            was_best = group.first(lambda: self._make_room(path))
            writer.write(snapshot, path, group, {"managed": True, "best": best or was_best})
            group.first(lambda: self._prune(path))

    def _make_room(self, path: Path) -> bool:
        """Whether the checkpoint that is about to be replaced is marked as the best."""
        own = self._own()
        if path.is_symlink() or (path in self._all() and path not in own):
            _set_aside(path)
        for stale in self.directory.glob(".step-*.partial"):
            shutil.rmtree(stale, ignore_errors=True)
        return path in own and own[path]["best"]

    def _prune(self, newest: Path) -> None:
        own = self._own()
        real = [path for path in own if not path.is_symlink()]  # A link leads to another run's.
        kept = {newest, self._best(own), *real[-self._keep :]} if self._keep else own
        with explained("delete old checkpoints in", self.directory):
            for path in set(real).difference(kept):
                save_load.remove(path)

    def _all(self) -> list[Path]:
        """From the oldest to the newest. What is left of a deleted one does not count."""
        with explained("read", self.directory):
            paths = self.directory.iterdir() if self.directory.exists() else ()
            found = [path for path in paths if _NAME.fullmatch(path.name) and path.is_dir()]
            found = [p for p in found if (p / MANIFEST_NAME).exists() or tensor_files(p)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def _own(self) -> dict[Path, Manifest]:
        return {path: manifest for path in self._all() if (manifest := save_load.managed(path))}

    def _best(self, own: dict[Path, Manifest]) -> Path | None:
        return next((path for path in reversed(own) if own[path]["best"]), None)


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.unused-{number}") for number in itertools.count(1))
    with explained("rename", path):
        return path.rename(next(name for name in names if not os.path.lexists(name)))
