"""`manifest.json`, which makes a directory a checkpoint. docs/checkpoints.md gives the format."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from .._errors import CheckpointError
from ._files import explained, sync

NAME = "manifest.json"
FORMAT, VERSION = "stepfn checkpoint", 1
TENSOR_FILE = re.compile(r"g(\d+)-r\d+-\d+\.safetensors")  # generation, rank, serial number

Manifest = dict[str, Any]


def write(directory: Path, content: Manifest) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    text = json.dumps({**manifest, "sha256": _checksum(manifest)}, indent=1, allow_nan=False)
    (directory / NAME).write_text(text, "ascii")
    sync(directory / NAME)


def read(directory: Path) -> Manifest:
    path = directory / NAME
    with explained("read", path):
        if not path.is_file():
            missing = f"it has no {NAME}" if directory.is_dir() else "it is no directory"
            if inside := sorted(directory.glob(f"*/{NAME}")):
                missing += f". Did you mean {inside[-1].parent}"
            raise CheckpointError(f"There is no checkpoint at {directory}: {missing}.")
        data = path.read_bytes()
    try:
        manifest = json.loads(data)
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a {FORMAT}.")
    if (version := manifest.get("version")) != VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this stepfn reads up to {VERSION}. If a "
            "newer stepfn wrote it, upgrade."
        )
    if manifest.pop("sha256", None) != _checksum(manifest):
        raise CheckpointError(f"{path} has been altered: its checksum does not match.")
    return manifest


def tensor_files(directory: Path) -> list[Path]:
    """Those that stepfn has written there, whether or not the manifest lists them."""
    return sorted(path for path in directory.iterdir() if TENSOR_FILE.fullmatch(path.name))


def _checksum(manifest: Manifest) -> str:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
