"""Files that are whole after a crash, their checksums, and the lock on their directory."""

import errno
import hashlib
import os
import re
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from stepfn.errors import ArgumentError, CheckpointError

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")  # `Path` folds the two slashes; one letter is a drive


class Damaged(CheckpointError):
    """The files themselves are at fault, so that reading them again would not help."""


def as_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise ArgumentError(f"{name} must be a path, not {path!r}.")
    if _URL.match(str(path)):
        raise ArgumentError(
            f"{name} must be a local path, not the URL {str(path)!r}. Mount the storage, or use a "
            "local directory and copy it."
        )
    return Path(path).expanduser().absolute()


def partial_name(name: str) -> str:
    """A name under which `name` can be written until it is whole."""
    return f".{name}.{secrets.token_hex(4)}.partial"


def is_storable(dtype: torch.dtype) -> bool:
    """Whether the installed safetensors has this dtype."""
    with suppress(KeyError, SafetensorError):
        return bool(safetensors.torch.save({"": torch.empty(1, dtype=dtype, device="cpu")}))
    return False


def as_stored(tensor: Tensor) -> Tensor:
    """safetensors writes a tensor's memory, and knows nothing of strides or of a lazy sign."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def save_file(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write a new file with the mode that the umask gives. safetensors alone makes it 0600."""
    path.touch(exist_ok=False)
    mode = path.stat().st_mode
    safetensors.torch.save_file(_unshared(tensors), path, metadata)
    with suppress(OSError):  # on a file system without modes
        path.chmod(mode)


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that overlap in memory."""
    apart, end = dict(tensors), 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end or not tensor.numel():
            apart[name] = tensor.clone()
        end = max(end, tensor.data_ptr() + tensor.nbytes)
    return apart


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # which Windows cannot open
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # where fsync leaves the data in the disk's own cache
            import fcntl

            with suppress(OSError):  # on a network share
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # as from FUSE and SMB
            raise
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(2**20))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def damaged(file: Path, fault: object) -> CheckpointError:
    with open(file, "rb") as stream:
        if stream.read(24) == b"version https://git-lfs.":
            return CheckpointError(f"{file} is a Git LFS pointer. Fetch the file: git lfs pull")
    return Damaged(f"{file} is damaged: {fault}.")


@contextmanager
def explained(doing: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot {doing} {path}: {error}") from error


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
    lock: filelock.BaseFileLock
    lock = filelock.FileLock(file, thread_local=False, fallback_to_soft=False)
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
