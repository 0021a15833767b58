"""Frozen parameters that a checkpoint records only by their checksums."""

from pathlib import Path

from stepfn.core import TrainState
from stepfn.errors import CheckpointError
from stepfn.model import frozen


def unchanged(state: TrainState, base: TrainState | None) -> dict[str, str]:
    """The checksums of those that can be had from `base`. Without one, all are saved."""
    constants = state.skeleton.constants(state.buffers)
    if base is None:
        remedy = "To record only their checksums, pass frozen=False, or save_frozen=False to fit()."
        frozen.warn_if_large(constants, "Each checkpoint holds", remedy)
        return {}
    sums = {name: frozen.checksum(x) for name, x in constants.items() if frozen.is_whole(x)}
    return {name: own for name, own in sums.items() if own == frozen.checksum(base.buffers[name])}


def check(path: Path, checksums: dict[str, str], like: TrainState) -> None:
    for name, checksum in checksums.items():
        tensor = like.buffers.get(name)
        if tensor is None or not frozen.is_whole(tensor) or frozen.checksum(tensor) != checksum:
            fault = "is not frozen there" if tensor is None else "differs"
            raise CheckpointError(
                f"{path} was saved without its frozen parameters, and takes them from the state "
                f"given as `like`, but {name!r} {fault}. Make that state from the same base model, "
                "in the same dtype."
            )
