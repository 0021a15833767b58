"""One checkpoint: `save` and `load`."""

from pathlib import Path
from typing import Any

from stepfn.checkpoint import json_codec, reader, writer
from stepfn.checkpoint.files import PathLike, as_path
from stepfn.checkpoint.manifest import MANIFEST_NAME, Manifest, marks, read_manifest, tensor_files
from stepfn.comm.group import RankGroup
from stepfn.core import TrainState
from stepfn.core.state import check_state
from stepfn.errors import CheckpointError, check_flag


def save(
    state: TrainState, path: PathLike, *, info: Any = None, alone: bool = False, frozen: bool = True
) -> None:
    """Write all of a state into a checkpoint directory, for `load`.

    It takes the place of `torch.save` on the model, the optimizer and the scaler. A checkpoint that
    is at the path already stays whole until the new one is complete.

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


def load(path: PathLike, like: TrainState, *, alone: bool = False) -> TrainState:
    """Read a checkpoint that `save` or `fit` has written. No code is read or run.

    It equals `load_state_dict` on the model, the optimizer and the scaler. A sharded checkpoint
    loads on any count of ranks.

    Args:
        path: The checkpoint's directory.
        like: A state that gives the model and the device, such as `step.init(model)`. Frozen
            parameters that were not saved are taken from it, without a copy. So are the
            non-persistent buffers that training has not moved, such as rotary frequencies.
        alone: In a process group, read as a single process would.

    Raises:
        CheckpointError: If a file is missing or damaged, or the checkpoint does not fit `like`.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.adam())
        >>> sf.save(step.init(torch.ones(())), "checkpoint")
        >>> sf.load("checkpoint", like=step.init(torch.zeros(()))).params
        tensor(1.)
    """
    check_state(like)
    check_flag("alone", alone)
    path = as_path("path", path)
    manifest = read_manifest(path)
    return reader.read(path, manifest, like, RankGroup(alone=alone), manifest.get("unmoved", ()))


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
    return own_info(read_manifest(as_path("path", path)), RankGroup())


def own_info(manifest: Manifest, group: RankGroup) -> Any:
    infos = manifest["info"]
    return json_codec.decode(infos[group.rank if len(infos) == group.size else 0])


def remove(path: Path) -> None:
    """Delete what stepfn wrote into a checkpoint, and the directory if that was all."""
    for file in (*tensor_files(path), path / MANIFEST_NAME):
        file.unlink(missing_ok=True)
    if not any(path.iterdir()):
        path.rmdir()
