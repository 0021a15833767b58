"""Reading a checkpoint into a state of a known form, after checking every file that it needs."""

import math
from collections.abc import Collection, Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from stepfn.checkpoint import state_dict
from stepfn.checkpoint.files import Damaged, damaged, explained, sha256
from stepfn.checkpoint.manifest import TENSOR_FILE, Manifest, read_manifest
from stepfn.checkpoint.migration import migrated
from stepfn.checkpoint.state_dict import Piece
from stepfn.comm.group import RankGroup
from stepfn.compat import torch_private
from stepfn.core import TrainState
from stepfn.core.slots import INITIAL_CARRY, LR_SCALE
from stepfn.errors import CheckpointError, warn
from stepfn.model import frozen
from stepfn.tensors import ops
from stepfn.tensors.subclasses import plain_parts


def read(
    path: Path,
    manifest: Manifest,
    like: TrainState,
    group: RankGroup,
    unmoved: Collection[str] = (),
) -> TrainState:
    """Of the `unmoved` buffers, those that `like` does not hold as persistent ones are not read."""
    if (fetched := like._fetched()) is not like:
        return read(path, manifest, fetched, group, unmoved)._to(like.device)
    leaves, unread = _to_read(manifest, unmoved, like.buffers, like._skeleton.non_persistent)
    if f"extras/{LR_SCALE}" in leaves:  # which a step needs no layer to follow
        like = like.with_lr_scale(1.0)
    elif LR_SCALE in like._extras:
        like = like._evolve(extras={k: v for k, v in like._extras.items() if k != LR_SCALE})
    ranks, same_ranks = len(manifest["info"]), len(manifest["info"]) == group.size
    with torch.inference_mode(False), torch.no_grad():
        _check_base(path, manifest.get("frozen", {}), like.buffers)
        left_out = {*manifest.get("frozen", {}), *unread}
        state = state_dict.blank(like, keep=left_out)
        rank = group.rank if same_ranks else 0
        wanted, copies = migrated(state, leaves, state_dict.pieces(state, rank, without=left_out))
        if for_evaluation := like._opt_state is None:
            leaves, wanted = _without_optimizer(leaves, wanted)
        _check_forms(path, leaves, wanted, f"carry@{rank}", casts=for_evaluation)
        _fill(path, manifest, wanted)
        for target, source in copies:
            state_dict.put(target, source)
        state = state_dict.finished(state, like)
    if state.carry is None or same_ranks:
        return state
    warn(
        f"{path} has the carries of {ranks} ranks, and there are {group.size} now, so each starts "
        "from its first value."
    )
    return state._evolve(carry=ops.clone(state._slot(INITIAL_CARRY)))


def read_into(path: Path, manifest: Manifest, model: nn.Module) -> None:
    """Nothing is written unless all fits, and all files are sound."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    if hollow := [name for name, x in tensors.items() if nn.parameter.is_lazy(x) or x.is_meta]:
        raise CheckpointError(
            f"{hollow[0]!r} has no memory to load {path} into. Make the model on a real device, "
            "and run one forward pass if it is lazy."
        )
    _check_base(path, manifest.get("frozen", {}), tensors)
    own = torch_private.non_persistent_buffers(model)
    leaves, unread = _to_read(manifest, manifest.get("unmoved", ()), tensors, own)
    left_out = {*manifest.get("frozen", {}), *unread}
    with torch.no_grad():
        dense = {name: x.to_dense() for name, x in tensors.items() if name not in left_out}
        pieces = state_dict.pieces_of({"params": {n: plain_parts(x) for n, x in dense.items()}})
        leaves, wanted = _without_optimizer(leaves, pieces)
        _check_forms(path, leaves, wanted, "", casts=True)
        _fill(path, manifest, wanted, live=True)
        for name, values in dense.items():
            if (layout := tensors[name].layout) != torch.strided:
                tensors[name].copy_(values.to_sparse(layout=layout))


def _to_read(
    manifest: Manifest, unmoved: Iterable[str], held: Container[str], non_persistent: Container[str]
) -> tuple[Manifest, set[str]]:
    """The leaves to read, and the `unmoved` buffers that are not `held` as persistent ones."""
    unread = {name for name in unmoved if name in non_persistent or name not in held}
    saved = manifest["leaves"].items()
    return {name: x for name, x in saved if name.removeprefix("buffers/") not in unread}, unread


def _without_optimizer(
    leaves: Manifest, wanted: dict[str, Piece]
) -> tuple[Manifest, dict[str, Piece]]:
    """The leaves that matter without one, and the pieces by the names that they were saved with.

    A weight is the same whether it was trained or frozen. A Schedule-Free optimizer has the ones
    to evaluate in its own state.
    """

    def weight(name: str) -> str | None:
        field, _, rest = name.partition("/")
        return rest.replace("/", ".") if field in ("params", "buffers") else None

    sources = {weight(name): name for name in leaves if weight(name) is not None}
    for name in leaves:
        _, found, rest = name.partition("/eval_params/")
        sources.update({rest: name} if found and name.startswith("opt_state/") else {})
    wanted = {sources.get(weight(name), name): piece for name, piece in wanted.items()}
    kept = {*wanted, *sources.values()}
    return {name: leaf for name, leaf in leaves.items() if name in kept}, wanted


def verify(path: Path) -> None:
    """Raise `Damaged` unless every file is as the manifest says."""
    for name, expected in read_manifest(path)["files"].items():
        _verify(path, name, expected, needed=True)


def _check_base(path: Path, checksums: dict[str, str], tensors: Mapping[str, Tensor]) -> None:
    for name, checksum in checksums.items():
        tensor = tensors.get(name)
        if tensor is None or not frozen.is_whole(tensor) or frozen.checksum(tensor) != checksum:
            fault = "is not frozen there" if tensor is None else "differs"
            raise CheckpointError(
                f"{path} was saved without its frozen parameters, and takes them from `like`, but "
                f"{name!r} {fault}. Make `like` from the same base model, in the same dtype."
            )


def _check_forms(
    path: Path, leaves: Manifest, wanted: dict[str, Piece], carry: str, casts: bool = False
) -> None:
    def misfit(fault: str) -> CheckpointError:
        return CheckpointError(
            f"{path} does not fit `like`: {fault}. Make `like` with the model and the step that "
            "wrote the checkpoint. To load only the weights, use like=model or "
            "like=eval_step(grads).init(model). To continue with another model or step, give the "
            "loaded state to transfer()."
        )

    for name, piece in wanted.items():
        if name not in leaves:
            raise misfit(f"it has no leaf {name!r}")
        form = {key: leaves[name][key] for key in piece.form}
        if form != piece.form and not (casts and form["shape"] == piece.form["shape"]):
            found, expected = ("{dtype} of shape {shape}".format(**x) for x in (form, piece.form))
            raise misfit(f"its leaf {name!r} is {found}, not {expected}")
    for name in leaves:
        if name not in wanted and not (name.startswith("carry@") and name.split("/")[0] != carry):
            raise misfit(f"`like` has no place for its leaf {name!r}")


def _fill(path: Path, manifest: Manifest, wanted: dict[str, Piece], live: bool = False) -> None:
    """`live` pieces are the user's own, and are written only when all files have passed."""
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
        for check in checks.values() if live else ():
            check.result()
        for name, copies in by_file.items():
            checks[name].result()
            with explained("read", path / name), safe_open(path / name, "pt") as file:
                for leaf, source, target in copies:
                    if not _copy(file.get_tensor(leaf), manifest["leaves"][leaf], source, target):
                        raise damaged(path / name, f"{leaf!r} is not as the manifest says")


def _overlap(start: list[int], shape: list[int], target: Piece) -> tuple[Any, Any, int]:
    """Where a stored box meets the target: as an index into each, and its count of elements."""
    source, into, sizes = [], [], []
    axes = zip(start, shape, target.start, target.tensor.shape, strict=True)
    for first, size, own, length in axes:
        low, high = max(first, own), min(first + size, own + length)
        source.append(slice(low - first, high - first))
        into.append(slice(low - own, high - own))
        sizes.append(max(high - low, 0))
    return tuple(source), tuple(into), math.prod(sizes)


def _copy(stored: Tensor, leaf: Manifest, box: tuple[slice, ...], target: Tensor) -> bool:
    """Whether it has the leaf's dtype, and the box fits the target with no broadcast."""
    if leaf["dtype"].startswith("complex") and stored.shape[-1:] == (2,):
        stored = torch.view_as_complex(stored) if stored.is_floating_point() else stored
    fits = (str(stored.dtype), stored.ndim) == (f"torch.{leaf['dtype']}", target.ndim)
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
