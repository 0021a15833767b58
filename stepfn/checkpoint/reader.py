"""Reading a checkpoint into a state of a known form, after checking every file that it needs."""

import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from stepfn.checkpoint import state_dict
from stepfn.checkpoint.files import Damaged, damaged, explained, sha256
from stepfn.checkpoint.manifest import TENSOR_FILE, Manifest, read_manifest
from stepfn.checkpoint.migration import Migration
from stepfn.checkpoint.state_dict import Piece
from stepfn.comm.group import RankGroup
from stepfn.compat import devices
from stepfn.core import TrainState
from stepfn.core.slots import INITIAL_CARRY, LR_SCALE
from stepfn.errors import CheckpointError, warn
from stepfn.model import frozen
from stepfn.tensors import ops


def read(
    path: Path,
    manifest: Manifest,
    like: TrainState,
    group: RankGroup,
    unmoved: Collection[str] = (),
) -> TrainState:
    """Of the `unmoved` buffers, those that `like` does not hold as persistent ones are not read."""
    if devices.is_lazy(like.device):
        return read(path, manifest, like._fetched(), group, unmoved)._to(like.device)
    unread = {n for n in unmoved if n in like._skeleton.non_persistent or n not in like.buffers}
    leaves = {
        n: x for n, x in manifest["leaves"].items() if n.removeprefix("buffers/") not in unread
    }
    if f"extras/{LR_SCALE}" in leaves:  # which a step needs no layer to follow
        like = like.with_lr_scale(1.0)
    elif LR_SCALE in like._extras:
        like = like._evolve(extras={k: v for k, v in like._extras.items() if k != LR_SCALE})
    ranks, same_ranks = len(manifest["info"]), len(manifest["info"]) == group.size
    with torch.inference_mode(False), torch.no_grad():
        _check_base(path, manifest.get("frozen", {}), like)
        left_out = {*manifest.get("frozen", {}), *unread}
        state = state_dict.blank(like, keep=left_out)
        wanted = state_dict.pieces(state, group.rank if same_ranks else 0, without=left_out)
        migration = Migration(state, leaves)
        wanted = migration.as_saved(wanted)
        _check_forms(path, leaves, wanted, f"carry@{group.rank if same_ranks else 0}")
        _fill(path, manifest, wanted)
        migration.fill()
        state = state_dict.finished(state, like)
    if state.carry is None or same_ranks:
        return state
    warn(
        f"{path} has the carries of {ranks} ranks, and there are {group.size} now, so each starts "
        "from its first value."
    )
    return state._evolve(carry=ops.clone(state._slot(INITIAL_CARRY)))


def verify(path: Path) -> None:
    """Raise `Damaged` unless every file is as the manifest says."""
    for name, expected in read_manifest(path)["files"].items():
        _verify(path, name, expected, needed=True)


def _check_base(path: Path, checksums: dict[str, str], like: TrainState) -> None:
    for name, checksum in checksums.items():
        tensor = like.buffers.get(name)
        if tensor is None or not frozen.is_whole(tensor) or frozen.checksum(tensor) != checksum:
            fault = "is not frozen there" if tensor is None else "differs"
            raise CheckpointError(
                f"{path} was saved without its frozen parameters, and takes them from the state "
                f"given as `like`, but {name!r} {fault}. Make that state from the same base model, "
                "in the same dtype."
            )


def _check_forms(path: Path, leaves: Manifest, wanted: dict[str, Piece], carry: str) -> None:
    def misfit(fault: str) -> CheckpointError:
        return CheckpointError(
            f"{path} does not fit the state given as `like`: {fault}. Make that state with the "
            "model and the step that wrote the checkpoint."
        )

    for name, piece in wanted.items():
        if name not in leaves:
            raise misfit(f"it has no leaf {name!r}")
        if (form := {key: leaves[name][key] for key in piece.form}) != piece.form:
            found, expected = ("{dtype} of shape {shape}".format(**x) for x in (form, piece.form))
            raise misfit(f"its leaf {name!r} is {found}, not {expected}")
    for name in leaves:
        if name not in wanted and not (state_dict.is_carry(name) and name.split("/")[0] != carry):
            raise misfit(f"the state has no place for its leaf {name!r}")


def _fill(path: Path, manifest: Manifest, wanted: dict[str, Piece]) -> None:
    by_file: dict[str, list[tuple[str, Any, Any]]] = {name: [] for name in manifest["files"]}
    for name, target in wanted.items():
        missing = target.tensor.numel()
        for piece in manifest["leaves"][name]["pieces"]:
            source, into, size = _overlap(piece["start"], piece["shape"], target)
            if size:
                by_file[piece["file"]].append((name, source, target.tensor[into]))
                missing -= size
        if missing:
            raise Damaged(f"{path} lacks a part of the leaf {name!r}.")

    with ThreadPoolExecutor(4) as pool:
        checks = {
            name: pool.submit(_verify, path, name, manifest["files"][name], bool(copies))
            for name, copies in by_file.items()
        }
        for name, copies in by_file.items():
            checks[name].result()
            with explained("read", path / name), safe_open(path / name, "pt") as file:
                for leaf, source, target in copies:
                    if not _copy(file.get_tensor(leaf), source, target):
                        raise damaged(path / name, f"{leaf!r} is not as the manifest says")


def _overlap(start: list[int], shape: list[int], target: Piece) -> tuple[Any, Any, int]:
    """Where a stored box meets the target: as an index into each, and its count of elements."""
    source, into, sizes = [], [], []
    for first, size, own, length in zip(
        start, shape, target.start, target.tensor.shape, strict=True
    ):
        low, high = max(first, own), min(first + size, own + length)
        source.append(slice(low - first, high - first))
        into.append(slice(low - own, high - own))
        sizes.append(max(high - low, 0))
    return tuple(source), tuple(into), math.prod(sizes)


def _copy(stored: Tensor, box: tuple[slice, ...], target: Tensor) -> bool:
    """Whether the box fits the target, with no cast or broadcast."""
    target = torch.view_as_real(target) if target.is_complex() else target
    fits = (stored.dtype, stored.ndim) == (target.dtype, target.ndim)
    if fits := fits and stored[box].shape == target.shape:
        target.copy_(stored[box])
    return fits


def _verify(path: Path, name: str, expected: Manifest, needed: bool) -> None:
    file = path / name
    with explained("read", file):
        if not TENSOR_FILE.fullmatch(name) or not file.is_file():
            raise Damaged(f"{file} is missing.")
        if (size := file.stat().st_size) != expected["bytes"]:
            raise damaged(file, f"it has {size} bytes, not {expected['bytes']}")
        if needed and sha256(file) != expected["sha256"]:
            raise Damaged(f"{file} has been altered: its checksum does not match.")
