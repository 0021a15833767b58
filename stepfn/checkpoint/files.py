"""Files that are whole after a crash, and their checksums."""

import errno
import hashlib
import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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


def save_file(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write a new file with the mode that the umask gives. safetensors alone makes it 0600."""
    path.touch(exist_ok=False)
    mode = path.stat().st_mode
    safetensors.torch.save_file(tensors, path, metadata)
    with suppress(OSError):  # on a file system without modes
        path.chmod(mode)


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
