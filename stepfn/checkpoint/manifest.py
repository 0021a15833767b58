"""`manifest.json`, which makes a directory a checkpoint. docs/checkpoints.md gives the format."""

import base64
import functools
import hashlib
import json
import math
import re
from collections import Counter, deque
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from stepfn.checkpoint.files import Damaged, as_stored, damaged, explained, is_storable, sync
from stepfn.core.batch import Microbatches, Shared
from stepfn.errors import CheckpointError
from stepfn.tensors import pytree

MANIFEST_NAME = "manifest.json"
FORMAT, VERSION = "stepfn checkpoint", 2
TENSOR_FILE = re.compile(r"g(\d+)-r\d+-\d+\.safetensors")  # generation, rank, serial number
MAX_BYTES, MAX_DEPTH = 2**30, 200

_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))

Manifest = dict[str, Any]

# `[x]` is a list of x, `{str: x}` a dict of x under any keys, and another dict lists its fields.
_PIECE = {"file": str, "start": [int], "shape": [int]}
_FIELDS = {
    "files": {str: {"bytes": int, "sha256": str}},
    "leaves": {str: {"dtype": str, "shape": [int], "pieces": [_PIECE]}},
    "info": list,
}
_OPTIONAL = {"frozen": {str: str}, "unmoved": [str]}


def write_manifest(directory: Path, content: Manifest) -> None:
    """Write nothing that `read` would refuse, and in the oldest version that can hold it."""
    manifest = {"format": FORMAT, "version": 2 if "frozen" in content else 1, **content}
    try:
        text = json.dumps({**manifest, "sha256": _checksum(manifest)}, indent=1, allow_nan=False)
        _check_size(len(text))
        _parse(data := text.encode("ascii"), directory / MANIFEST_NAME)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"The manifest could not be read again: {error}. Keep `info` and a loader's "
            "state_dict() small and plain."
        ) from None
    (directory / MANIFEST_NAME).write_bytes(data)
    sync(directory / MANIFEST_NAME)


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_NAME
    with explained("read", path):
        if not path.is_file():
            missing = f"it has no {MANIFEST_NAME}" if directory.is_dir() else "it is no directory"
            if inside := sorted(directory.glob(f"*/{MANIFEST_NAME}")):
                missing += f". Did you mean {inside[-1].parent}"
            raise Damaged(f"There is no checkpoint at {directory}: {missing}.")
        try:
            _check_size(path.stat().st_size)
            return _parse(path.read_bytes(), path)
        except ValueError as error:
            raise damaged(path, error) from None


def marks(directory: Path) -> Manifest | None:
    """`best`, if `Checkpoints` wrote this checkpoint. A manifest is read once, until it changes."""
    with explained("read", path := directory / MANIFEST_NAME):
        found = path.stat() if path.is_file() else None
    return found and _marks(directory, found.st_ino, found.st_size, found.st_ctime_ns)


@functools.lru_cache(maxsize=2**14)
def _marks(directory: Path, *_: int) -> Manifest | None:
    try:
        manifest = read_manifest(directory)
    except Damaged:
        return None
    return {"best": manifest["best"]} if manifest.get("managed") else None


def _parse(data: bytes, path: Path) -> Manifest:
    _check_depth(data)
    manifest = json.loads(data)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{path} is not the manifest of a {FORMAT}.")
    if (version := manifest.get("version")) not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{path} has format version {version}, and this stepfn reads up to {VERSION}. If a "
            "newer stepfn wrote it, upgrade."
        )
    if manifest.pop("sha256", None) != _checksum(manifest):
        raise Damaged(f"{path} has been altered: its checksum does not match.")
    _check_fields(manifest)
    try:
        decode(manifest["info"])
    except Exception as error:
        raise ValueError(f"its field info cannot be decoded ({error!r})") from None
    return manifest


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")


def _check_depth(data: bytes) -> None:
    """Count brackets outside strings, before the parser can run out of stack."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"', b"", marks)
    if MAX_DEPTH + 1 in accumulate(1 if mark in b"[{" else -1 for mark in brackets):
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def tensor_files(directory: Path) -> list[Path]:
    """Those that stepfn has written there, whether or not the manifest lists them."""
    return sorted(path for path in directory.iterdir() if TENSOR_FILE.fullmatch(path.name))


def _checksum(manifest: Manifest) -> str:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _check_fields(manifest: Manifest) -> None:
    """Raise `ValueError` for the first field that is missing or wrong."""
    own = {"managed": bool, "best": bool} if "managed" in manifest else {}
    optional = {name: kind for name, kind in _OPTIONAL.items() if name in manifest}
    _check_type(manifest, {**_FIELDS, **own, **optional}, "")
    if not manifest["info"]:
        raise ValueError("its field info is empty")
    for name, leaf in manifest["leaves"].items():
        for piece in leaf["pieces"]:
            if piece["file"] not in manifest["files"]:
                raise ValueError(f"a piece of {name!r} is in a file that it does not list")
            if not len(piece["start"]) == len(piece["shape"]) == len(leaf["shape"]):
                raise ValueError(f"a piece of {name!r} has the wrong number of dimensions")


def _check_type(value: Any, schema: Any, field: str) -> None:
    kind: Any = schema if isinstance(schema, type) else type(schema)
    if type(value) is not kind or (kind is int and value < 0):
        raise ValueError(f"its field {field.lstrip('.')} is missing or not a valid {kind.__name__}")
    if isinstance(schema, list):
        for item in value:
            _check_type(item, schema[0], f"{field}[]")
    elif isinstance(schema, dict):
        fields = dict.fromkeys(value, schema[str]) if str in schema else schema
        for key, inner in fields.items():
            _check_type(value.get(key), inner, f"{field}.{key}")


# Plain Python data as strict JSON and back, with none of pickle's power to run code. What JSON
# lacks is written as an object with one key, which begins with `$`.


_KINDS: dict[str, Any] = {  # for each tag, what makes the value from its decoded content
    "$float": float,
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$deque": lambda content: deque(*content),
    "$counter": Counter,
    "$microbatches": Microbatches,
    "$shared": Shared,
}


def encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, Microbatches):
        return {"$microbatches": encode(list(value.parts))}
    if isinstance(value, Shared):
        return {"$shared": encode(value.value)}
    if isinstance(value, deque):
        return {"$deque": [encode(list(value)), value.maxlen]}
    if isinstance(value, Counter):
        return {"$counter": encode(dict(value))}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if type(value) in (tuple, set):
        return {f"${type(value).__name__}": list(map(encode, value))}
    if isinstance(value, bytes):
        return {"$bytes": _text(value)}
    if isinstance(value, torch.Tensor) and is_storable(value.dtype):
        return {"$tensor": _text(safetensors.torch.save({"": as_stored(value)}))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": _text(safetensors.numpy.save({"": value.copy()}))}
    raise CheckpointError(
        f"A checkpoint cannot hold {pytree.summary(value)}. In `info` and in a loader's "
        "state_dict(), use numbers, strings, tensors, arrays, and lists, tuples or dicts of them."
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    tag, content = next(iter(value.items()), ("", ""))
    if not tag.startswith("$"):
        return {key: decode(item) for key, item in value.items()}
    if tag in _KINDS:
        return _KINDS[tag](decode(content))
    data = base64.b64decode(content)
    if tag == "$bytes":
        return data
    return (safetensors.torch if tag == "$tensor" else safetensors.numpy).load(data)[""]


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
