"""A lock on a directory, which ends with its process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from stepfn.checkpoint.files import explained
from stepfn.errors import CheckpointError

# By process and file, the lock and the `run` of each open block. A fork's child finds none held.
_held: dict[tuple[int, Path], tuple[filelock.BaseFileLock, list[object]]] = {}
_mutexes: dict[int, threading.Lock] = {}


@contextmanager
def locked(directory: Path, run: object = None) -> Iterator[None]:
    """Keep other processes out. Blocks in this one share the lock, unless their `run` differs."""
    process, file = key = os.getpid(), Path(os.path.realpath(directory), ".lock")
    with (mutex := _mutexes.setdefault(process, threading.Lock())), explained("write", directory):
        lock, runs = _held[key] = _held.get(key) or (_acquire(file), [])
        if run is not None and any(other not in (None, run) for other in runs):
            raise _in_use(lock)
        runs.append(run)
    try:
        yield
    finally:
        if os.getpid() == process:
            with mutex:
                runs.remove(run)
                if not runs:
                    del _held[key]
                    if not isinstance(lock, filelock.SoftFileLock):  # which deletes its own
                        with suppress(OSError):
                            file.unlink()
                    lock.release()


def _acquire(file: Path) -> filelock.BaseFileLock:
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_symlink():  # from `cp -s` of a running job's directory
        file.unlink()
    # filelock's own fallback serves only ENOSYS, and in some releases it lets a second job in.
    lock: filelock.BaseFileLock = filelock.FileLock(
        file, thread_local=False, fallback_to_soft=False
    )
    try:
        try:
            lock.acquire(blocking=False)
        except (filelock.Timeout, PermissionError):
            raise
        except OSError:  # The file system has no `flock`.
            file.unlink(missing_ok=True)
            lock = filelock.SoftFileLock(file.with_name(".lock-owner"), thread_local=False)
            lock.acquire(timeout=0.5)  # One attempt clears away a dead job's, and the next locks.
    except (filelock.Timeout, PermissionError) as error:
        if isinstance(error, filelock.Timeout) or file.exists():  # as another user's
            raise _in_use(lock) from None
        raise
    return lock


def _in_use(lock: filelock.BaseFileLock) -> CheckpointError:
    return CheckpointError(
        f"{Path(lock.lock_file).parent} is in use by another run, and each would delete the "
        "other's checkpoints. Give each run a directory of its own, or wait for the other to end. "
        f"If that was killed on another machine or as another user, delete {lock.lock_file}."
    )
