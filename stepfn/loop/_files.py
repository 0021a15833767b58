"""Files that are whole after a crash, and their checksums."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from .._errors import ArgumentError, CheckpointError

PathLike = str | os.PathLike[str]


def as_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise ArgumentError(f"{name} must be a path, not {path!r}.")
    return Path(path).expanduser().absolute()


def partial_name(name: str) -> str:
    """A name under which `name` can be written until it is whole."""
    return f".{name}.{secrets.token_hex(4)}.partial"


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # which Windows cannot open
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(2**20))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


@contextmanager
def explained(doing: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot {doing} {path}: {error}") from error
