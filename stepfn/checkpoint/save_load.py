"""One checkpoint: `save` and `load`."""

from pathlib import Path
from typing import Any

from stepfn.checkpoint import json_codec, reader, writer
from stepfn.checkpoint.files import PathLike, as_path
from stepfn.checkpoint.manifest import MANIFEST_NAME, Manifest, read_manifest, tensor_files
from stepfn.comm.group import RankGroup
from stepfn.core import TrainState
from stepfn.core.state import check_state
from stepfn.errors import CheckpointError, check_flag


def save(
    state: TrainState, path: PathLike, *, info: Any = None, alone: bool = False, frozen: bool = True
) -> None:
    """Write a checkpoint directory. One that is there already stays whole until it is replaced.

    `info` is plain data to keep beside the state, for `read_info`. In a process group all ranks
    call this, unless the caller says that it acts `alone`.
    """
    check_state(state)
    check_flag("alone", alone)
    check_flag("frozen", frozen)
    path, group = as_path("path", path), RankGroup(alone=alone)
    if len(set(group.gather(path))) == group.size:  # each rank has a directory of its own
        group = RankGroup(alone=True)
    if group.size == 1 and state.skeleton.is_distributed:
        raise CheckpointError(
            "Each rank has only a part of this state. All must save it, to one path."
        )
    group.first(lambda: _refuse_link_into_run(path))
    snapshot = writer.snapshot(state, info, group, copy=False, base=None if frozen else state)
    writer.write(snapshot, path, group, {})


def _refuse_link_into_run(path: Path) -> None:
    if path.is_symlink() and managed(path):
        raise CheckpointError(
            f"{path} is a link to {path.resolve()}, a checkpoint of a run, which saving would "
            "overwrite. Remove the link, or choose a new path."
        )


def load(path: PathLike, like: TrainState, *, alone: bool = False) -> TrainState:
    """The saved state, with the form and the device of `like`, which `step.init` can make.

    Each file is checked against its checksum. With `alone`, a rank reads as a single process would.
    """
    check_state(like)
    check_flag("alone", alone)
    path = as_path("path", path)
    return reader.read(path, read_manifest(path), like, RankGroup(alone=alone))


def read_info(path: PathLike) -> Any:
    """The `info` that this rank gave to `save`; the first rank's, if the ranks have changed."""
    return own_info(read_manifest(as_path("path", path)), RankGroup())


def own_info(manifest: Manifest, group: RankGroup) -> Any:
    infos = manifest["info"]
    return json_codec.decode(infos[group.rank if len(infos) == group.size else 0])


def managed(path: Path) -> Manifest | None:
    """The manifest, if it can be read and `Checkpoints` wrote it."""
    try:
        manifest = read_manifest(path)
    except CheckpointError:
        return None
    return manifest if manifest.get("managed") else None


def remove(path: Path) -> None:
    """Delete what stepfn wrote into a checkpoint, and the directory if that was all."""
    for file in (*tensor_files(path), path / MANIFEST_NAME):
        file.unlink(missing_ok=True)
    if not any(path.iterdir()):
        path.rmdir()
