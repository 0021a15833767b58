"""`save` and `load` for one checkpoint, and `Checkpoints` for a directory of them."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from torch import nn

from stepfn.checkpoint import reader, writer
from stepfn.checkpoint.files import Damaged, PathLike, as_path, explained, locked
from stepfn.checkpoint.manifest import MANIFEST_NAME, decode, marks, read_manifest, tensor_files
from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import known_to_all
from stepfn.compat import torch_private
from stepfn.core import TrainState
from stepfn.core.state import check_state
from stepfn.errors import CheckpointError, check_count, check_flag, warn

Like = TypeVar("Like", bound=TrainState | nn.Module)

_NAME = re.compile(r"step-\d{8,}")


def save(
    state: TrainState, path: PathLike, *, info: Any = None, alone: bool = False, frozen: bool = True
) -> None:
    """Write all of a state into a checkpoint directory, for `load`.

    It takes the place of `torch.save` on the model, the optimizer and the scaler. A checkpoint that
    is at the path already stays whole until the new one is complete.

    Files get the mode that the umask gives, and are synced to the disk, on macOS through its cache
    too. The path cannot be a URL, or a symbolic link to one of a run's checkpoints.

    Args:
        state: The state.
        path: A directory that is new, empty or a checkpoint.
        info: Plain data to keep beside the state, for `loop.read_info`.
        alone: In a process group, save as a single process would. Otherwise all ranks call this.
        frozen: If false, frozen parameters are recorded only by their checksums.

    Raises:
        CheckpointError: If it cannot be written, or the directory has other files.

    Examples:
        >>> state = sf.make_step(torch.mul, optim.adam()).init(torch.ones(()))
        >>> sf.save(state, "checkpoint", info={"epoch": 4})
        >>> loop.read_info("checkpoint")
        {'epoch': 4}
    """
    check_state(state)
    check_flag("alone", alone)
    check_flag("frozen", frozen)
    path, group = as_path("path", path), RankGroup(alone=alone)
    if len(set(group.gather(path))) == group.size:  # each rank has a directory of its own
        group = RankGroup(alone=True)
    if group.size == 1 and state._skeleton.is_distributed:
        raise CheckpointError(
            "Each rank has only a part of this state. All must save it, to one path."
        )
    group.first(lambda: _refuse_link_into_run(path))
    snapshot = writer.snapshot(state, info, group, copy=False, frozen=frozen)
    writer.write(snapshot, path, group, {})


def _refuse_link_into_run(path: Path) -> None:
    if path.is_symlink() and marks(path):
        raise CheckpointError(
            f"{path} is a link to {path.resolve()}, a checkpoint of a run, which saving would "
            "overwrite. Remove the link, or choose a new path."
        )


def load(path: PathLike, like: Like, *, alone: bool = False) -> Like:
    """Read a checkpoint that `save` or `fit` has written. No code is read or run.

    It equals `load_state_dict` on the model, the optimizer and the scaler. A sharded checkpoint
    loads on any count of ranks.

    Master weights that the checkpoint lacks start from its weights. A stack of states loads into a
    stack of the same size.

    Args:
        path: The checkpoint's directory.
        like: A state that gives the model and the device, such as `step.init(model)`. Frozen
            parameters that were not saved are taken from it, without a copy. So are the
            non-persistent buffers that training has not moved, such as rotary frequencies. A state
            without an optimizer gets the weights. So does a module, in place, and it is returned.
        alone: In a process group, read as a single process would.

    Raises:
        CheckpointError: If a file is missing or damaged, or the checkpoint does not fit `like`.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.adam())
        >>> sf.save(step.init(torch.ones(())), "checkpoint")
        >>> sf.load("checkpoint", like=step.init(torch.zeros(()))).params
        tensor(1.)
    """
    check_flag("alone", alone)
    path = as_path("path", path)
    if isinstance(like, nn.Module):
        reader.read_into(path, read_manifest(path), torch_private.uncompiled(like))
        return like
    check_state(like)
    manifest, group = read_manifest(path), RankGroup(alone=alone)
    return cast(Like, reader.read(path, manifest, like, group, manifest.get("unmoved", ())))


def read_info(path: PathLike) -> Any:
    """The `info` that this rank gave to `save`, or the first rank's if the ranks have changed.

    Args:
        path: The checkpoint's directory.

    Raises:
        CheckpointError: If there is no checkpoint, or it is damaged.

    Examples:
        >>> sf.save(sf.grad(torch.mul).init(torch.ones(())), "checkpoint", info={"epoch": 4})
        >>> loop.read_info("checkpoint")
        {'epoch': 4}
    """
    manifest = read_manifest(as_path("path", path))
    return decode(own_info(manifest["info"], RankGroup()))


def own_info(infos: list[Any], group: RankGroup) -> Any:
    """Of one for each rank that saved, this rank's; or the first if the ranks have changed."""
    return infos[group.rank if len(infos) == group.size else 0]


class Checkpoints:
    """A directory of checkpoints that keeps the last few and the best. `fit` uses one.

    It deletes only checkpoints that it made. The directory is locked against other processes during
    each save, and in a `with` block from the first save to the block's end.

    - `fit` holds the lock from its resume to its last save.
    - `directory` may be a symbolic link. A link to a checkpoint does not count toward `keep`.
    - An old checkpoint that cannot be deleted stays, with a warning, until a later save succeeds.
    - `resume` and `best` change no file. They load non-persistent buffers too.

    Args:
        directory: Each checkpoint is `directory/step-<counters.steps>`.
        keep: How many to keep, beside the best. `None` keeps all.
        background: `save` copies the state to the host and returns. Its errors are raised by the
            next call, so end with `wait`, or use a `with` block.
        frozen: If false, frozen parameters are recorded only by their checksums.

    Raises:
        CheckpointError: If the directory is in use, is itself a checkpoint, or has a later one
            than is being saved.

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

        With `best`, this one is kept until a later one is marked so. A state with fewer steps than
        the newest checkpoint is refused, since a resume would not find it.
        """
        check_state(state)
        self.wait()
        path = self.directory / f"step-{int(state.counters.steps.max()):08}"
        background = self._background
        snapshot = writer.snapshot(state, info, self.group, copy=background, frozen=self._frozen)
        if not background:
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
        """The last checkpoint that is not damaged, and its `info`; `None` if there are none.

        Later ones are passed over, with a warning. If all are damaged, this raises.
        """
        found = self._newest(like)
        return found and (found[0], decode(own_info(found[1], self.group)))

    def best(self, like: TrainState) -> TrainState | None:
        """The last checkpoint that was saved as the best."""
        self.wait()
        path = self.group.first(lambda: next(filter(_is_best, self._all()[::-1]), None))
        return None if path is None else self._load(path, like)[0]

    def _newest(self, like: TrainState) -> tuple[TrainState, list[Any]] | None:
        """As `resume`, but with the `info` of each rank that saved, still encoded."""
        check_state(like)
        self.wait()
        failures: list[Damaged] = []
        for path in self.group.first(lambda: list(filter(_has_files, self._all())))[::-1]:
            try:
                found = self._load(path, like)
            except Damaged as error:
                failures.append(error)
                continue
            for cause in failures:
                warn(f"{cause} It is skipped, and the run resumes from {path.name}.")
            return found
        if failures:
            raise CheckpointError(
                f"{failures[0]} No other checkpoint in {self.directory} can be loaded. To start "
                "over, use another directory."
            )
        return None

    def _load(self, path: Path, like: TrainState) -> tuple[TrainState, list[Any]]:
        found = []  # A result of `read` would be sent to all ranks.

        def read() -> str | None:
            try:
                manifest = read_manifest(path)
                state = reader.read(path, manifest, like, self.group)
                found.append((state, manifest["info"]))
            except Damaged as error:
                return str(error)
            return None

        for damage in filter(None, self.group.each(read)):  # which only one rank may have met
            raise known_to_all(Damaged(damage))
        return found[0]

    def _write(self, snapshot: writer.Snapshot, path: Path, best: bool, group: RankGroup) -> None:
        with ExitStack() as this_save:
            held = self._blocks[0] if self._blocks else this_save
            group.first(lambda: held.enter_context(locked(self.directory)))
            was_best = group.first(lambda: self._make_room(path))
            writer.write(snapshot, path, group, {"managed": True, "best": best or was_best})
            group.first(self._prune)

    def _make_room(self, path: Path) -> bool:
        """Whether the checkpoint that is about to be replaced is marked as the best."""
        later = [x for x in self._all() if _steps(x) > _steps(path) and _has_files(x)]
        for other in later[::-1]:
            with suppress(Damaged):
                reader.verify(other)
                raise CheckpointError(
                    f"{self.directory} has the later checkpoint {other.name}, which a resume would "
                    f"take in place of {path.name}. Continue from it with resume(), save into "
                    "another directory, or delete the checkpoints that you do not want."
                )
        foreign = path.is_symlink() or (_has_files(path) and marks(path) is None)
        for other in [*later, *[path] * foreign]:
            names = (other.with_name(f"{other.name}.unused-{n}") for n in itertools.count(1))
            with explained("rename", other):
                other.rename(next(name for name in names if not os.path.lexists(name)))
        for stale in self.directory.glob(".step-*.partial"):
            shutil.rmtree(stale, ignore_errors=True)
        return _is_best(path)

    def _prune(self) -> None:
        """The new checkpoint is safe by now, so nothing here may end the run."""
        if self._keep is None:
            return
        newer, has_best = 0, False
        for path in self._all()[::-1]:
            try:
                if (found := marks(path)) is None or path.is_symlink():  # to another run's
                    continue
                newer += 1
                if found["best"] and not has_best:
                    has_best = True
                elif newer > self._keep:
                    with explained("delete", path):  # only what stepfn wrote there
                        for file in (*tensor_files(path), path / MANIFEST_NAME):
                            file.unlink(missing_ok=True)
                        if not any(path.iterdir()):
                            path.rmdir()
            except CheckpointError as error:
                warn(f"An old checkpoint stays until a later save can delete it. {error}")

    def _all(self) -> list[Path]:
        """From the oldest to the newest, by their names alone."""
        with explained("read", self.directory):
            names = os.listdir(self.directory) if self.directory.exists() else ()
        found = [self.directory / name for name in names if _NAME.fullmatch(name)]
        return sorted(found, key=_steps)


def _steps(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _has_files(path: Path) -> bool:
    """What is left of a deleted checkpoint has none of ours."""
    with explained("read", path):
        return path.is_dir() and bool((path / MANIFEST_NAME).exists() or tensor_files(path))


def _is_best(path: Path) -> bool:
    return bool((marks(path) or {}).get("best"))
