"""A lock on a directory, which the system releases when its process ends.

It is `flock` on a file that exists only while the lock is held, or after a kill. The filelock
package leaves its file behind, and its releases differ in whether a forked worker keeps the lock.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

from stepfn.errors import CheckpointError

LOCK_NAME = ".lock"
_TRIES = 10  # not endless, since some file systems have no stable inode numbers


@attrs.define
class _Lock:
    descriptor: int | None  # none where nothing can be locked
    runs: list[object] = attrs.field(factory=list)  # one for each open `locked` block


_held: dict[Path, _Lock] = {}
_mutex = threading.Lock()


@contextmanager
def locked(directory: Path, run: object = None) -> Iterator[None]:
    """Keep other processes out. Blocks in this one share the lock, unless their `run` differs."""
    file, process = Path(os.path.realpath(directory), LOCK_NAME), os.getpid()
    with _mutex:
        lock = _held[file] = _held.get(file) or _Lock(_acquire(file))
        if run is not None and any(other not in (None, run) for other in lock.runs):
            raise _in_use(file.parent)
        lock.runs.append(run)
    try:
        yield
    finally:
        if os.getpid() == process:
            with _mutex:
                lock.runs.remove(run)
                if not lock.runs:
                    _release(file, _held.pop(file).descriptor)


def _acquire(file: Path) -> int | None:
    """`None` if the file system has no locks, or is not writable, which a save will report."""
    if sys.platform == "win32":
        return None
    import fcntl

    for _ in range(_TRIES):
        if (descriptor := _open(file)) is None:
            break
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            raise _in_use(file.parent) from None
        except OSError:
            _release(file, descriptor)
            return None
        if _is_at(file, descriptor):
            return descriptor
        os.close(descriptor)  # Its last holder has just deleted it.
    return None


def _open(file: Path) -> int | None:
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():  # from `cp -s` of a running job's directory
            file.unlink()
        try:
            return os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except PermissionError:  # another user's
            return os.open(file, os.O_RDONLY | os.O_NOFOLLOW)
    return None


def _is_at(file: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(file.lstat(), os.fstat(descriptor))
    except OSError:
        return False


def _release(file: Path, descriptor: int | None) -> None:
    if descriptor is not None:
        with suppress(OSError):
            if _is_at(file, descriptor):
                file.unlink()
        os.close(descriptor)


def _in_use(directory: Path) -> CheckpointError:
    return CheckpointError(
        f"{directory} is in use by another run, and each would delete the other's checkpoints. "
        "Give each run a directory of its own, or wait for the other to end."
    )


def _forget_after_fork() -> None:
    """A loader's worker may outlive a killed job, and must not keep its locks."""
    global _mutex
    _mutex = threading.Lock()
    while _held:
        if (descriptor := _held.popitem()[1].descriptor) is not None:
            os.close(descriptor)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_after_fork)
