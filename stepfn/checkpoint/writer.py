"""Writing a checkpoint, or the weights alone, so that a crash leaves the old one or the new."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfn.checkpoint import state_dict
from stepfn.checkpoint.files import (
    PathLike,
    as_path,
    as_stored,
    explained,
    is_storable,
    partial_name,
    save_file,
    sha256,
    sync,
)
from stepfn.checkpoint.manifest import (
    MANIFEST_NAME,
    TENSOR_FILE,
    Manifest,
    encode,
    tensor_files,
    write_manifest,
)
from stepfn.checkpoint.state_dict import Piece
from stepfn.comm.group import RankGroup
from stepfn.core import TrainState
from stepfn.core.state import to_module
from stepfn.errors import ArgumentError, CheckpointError, check_flag
from stepfn.model.frozen import as_in_the_model, unmoved, warn_if_large
from stepfn.tensors.names import by_name
from stepfn.tensors.sharding import full_tensor
from stepfn.tensors.subclasses import is_subclass

# Small files keep small what has to be staged on the host, and can be hashed side by side.
FILE_BYTES = 2**26

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


class Snapshot(NamedTuple):
    """This rank's part of a checkpoint."""

    pieces: dict[str, Piece]
    info: Any
    fields: Manifest  # `frozen` and `unmoved`, if it has them


def snapshot(
    state: TrainState, info: Any, group: RankGroup, *, copy: bool, frozen: bool = True
) -> Snapshot:
    """A box that several ranks hold is written by the first of them.

    Without `frozen`, the frozen parameters that are the model's own on every rank are left out.
    """
    pieces: dict[str, Piece] = {}
    taken, skeleton = [], state._skeleton
    fields: Manifest = {}
    if frozen:
        remedy = "To record only their checksums, pass frozen=False, or save_frozen=False to fit()."
        warn_if_large(skeleton.constants(state.buffers), "Each checkpoint holds", remedy)
    else:
        own, *others = group.each(lambda: as_in_the_model(skeleton, state.buffers))
        fields["frozen"] = {n: x for n, x in own.items() if all(o.get(n) == x for o in others)}
    if names := unmoved(skeleton, state.buffers):
        fields["unmoved"] = names

    # Both run under `each`, so that all ranks hear of an error on one. It would send a result to
    # all, so the tensors are left in `pieces` and `taken`.
    def boxes() -> set[tuple[object, ...]]:
        pieces.update(state_dict.pieces(state._fetched(), group.rank, fields.get("frozen", ())))
        return {piece.key(name) for name, piece in pieces.items()}

    def take(earlier: list[set[tuple[object, ...]]]) -> None:
        own = {n: x for n, x in pieces.items() if not any(x.key(n) in held for held in earlier)}
        if copy:
            own = {n: x._replace(tensor=x.tensor.to("cpu", copy=True)) for n, x in own.items()}
        try:
            taken.append(Snapshot(own, encode(info), fields))
        except RecursionError:
            raise CheckpointError("`info` is nested too deeply, or contains itself.") from None

    earlier = group.each(boxes)[: group.rank]
    group.each(lambda: take(earlier))
    return taken[0]


def write(snapshot: Snapshot, path: Path, group: RankGroup, marks: Manifest) -> None:
    scratch, generation = group.first(lambda: _begin(path))
    try:
        prefix = f"g{generation}-r{group.rank}"
        parts = group.each(lambda: _write_part(snapshot, scratch, prefix, path))
        group.first(lambda: _commit(scratch, path, {**marks, **_joined(parts), **snapshot.fields}))
    finally:
        if group.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _begin(path: Path) -> tuple[Path, int]:
    """A directory to write into, and a number that no file of an earlier checkpoint has."""
    with explained("write", path):
        generation, home = 0, path.parent
        if path.is_dir():
            matches = [TENSOR_FILE.fullmatch(file.name) for file in path.iterdir()]
            generation, home = max((int(x[1]) + 1 for x in matches if x), default=0), path
            if not generation and any(not entry.name.startswith(".") for entry in path.iterdir()):
                raise CheckpointError(
                    f"{path} holds other files, and no checkpoint. Choose a new path."
                )
        elif path.exists():
            raise CheckpointError(f"{path} is a file, and a checkpoint is a directory.")
        for stale in home.glob(".*.partial"):
            if stale.name.rsplit(".", 2)[0] == f".{path.name}":
                shutil.rmtree(stale, ignore_errors=True)
        scratch = home / partial_name(path.name)
        scratch.mkdir(parents=True)
        return scratch, generation


def _write_part(snapshot: Snapshot, scratch: Path, prefix: str, path: Path) -> Manifest:
    leaves, sealing = {}, {}
    with explained("write", path), ThreadPoolExecutor(2) as pool:
        if not scratch.is_dir():
            raise CheckpointError(f"{path.parent} is not on a file system that all ranks share.")
        for index, pieces in enumerate(_by_file(snapshot.pieces)):
            file = scratch / f"{prefix}-{index:03}.safetensors"
            save_file({name: piece.on_host() for name, piece in pieces.items()}, file)
            sealing[file] = pool.submit(sha256, file), pool.submit(sync, file)
            for name, piece in pieces.items():
                box = {"file": file.name, "start": piece.start, "shape": tuple(piece.tensor.shape)}
                leaves[name] = {**piece.form, "pieces": [box]}
        files = {}
        for file, (checksum, synced) in sealing.items():
            synced.result()
            files[file.name] = {"bytes": file.stat().st_size, "sha256": checksum.result()}
    return {"files": files, "leaves": leaves, "info": snapshot.info}


def _by_file(pieces: dict[str, Piece]) -> Iterator[dict[str, Piece]]:
    batch: dict[str, Piece] = {}
    size = 0
    for name, piece in pieces.items():
        if batch and size + piece.size > FILE_BYTES:
            yield batch
            batch, size = {}, 0
        batch[name] = piece
        size += piece.size
    if batch:
        yield batch


def _joined(parts: list[Manifest]) -> Manifest:
    leaves: dict[str, Any] = {}
    for part in parts:
        for name, leaf in part["leaves"].items():
            leaves.setdefault(name, {**leaf, "pieces": []})["pieces"] += leaf["pieces"]
    files = {name: file for part in parts for name, file in part["files"].items()}
    return {"files": files, "leaves": leaves, "info": [part["info"] for part in parts]}


def _commit(scratch: Path, path: Path, manifest: Manifest) -> None:
    with explained("write", path):
        write_manifest(scratch, manifest)
        sync(scratch)
        if scratch.parent != path:
            scratch.rename(path)
            sync(path.parent)
            return
        # A directory cannot be renamed over another. So the new files join the old, and replacing
        # the manifest commits them.
        old = tensor_files(path)
        for name in manifest["files"]:
            (scratch / name).rename(path / name)
        sync(path)
        (scratch / MANIFEST_NAME).replace(path / MANIFEST_NAME)
        sync(path)
        for file in old:
            with suppress(OSError):  # It is no longer listed, and the next save tries again.
                file.unlink()


def export_weights(state: TrainState, path: PathLike, *, frozen: bool = True) -> None:
    """Write the model's `state_dict`, for use without stepfn.

    Each process that calls this writes its path. If the state is sharded, all ranks must call it,
    and one of them writes each path.

    Args:
        state: The state.
        path: A `.safetensors` file; or `.pt`, `.pth` or `.bin` for `torch.save`.
        frozen: If false, the frozen parameters that are still the model's own are left out.

    Raises:
        ArgumentError: For another suffix, or a tensor that safetensors cannot hold.

    Examples:
        >>> model = nn.Linear(2, 1)
        >>> loop.export_weights(sf.grad(lambda model, x: model(x).sum()).init(model), "model.pt")
        >>> model.load_state_dict(torch.load("model.pt"))
        <All keys matched successfully>
    """
    if (path := as_path("path", path)).suffix not in _SUFFIXES:
        raise ArgumentError(f"path must end in one of {', '.join(_SUFFIXES)}, not {path.name!r}.")
    check_flag("frozen", frozen)
    model = to_module(state, share_frozen=True)
    if isinstance(model, nn.Module):
        weights = model.state_dict()
        own = () if frozen else as_in_the_model(state._skeleton, state.buffers)
        left_out = {id(model.get_parameter(name)) for name in own}
        for name, param in model.named_parameters(remove_duplicate=False):  # all names of a tie
            if id(param) in left_out:
                weights.pop(name, None)
    else:
        weights = by_name(model)
    weights = {name: full_tensor(value) for name, value in weights.items()}
    group = RankGroup(alone=not state._skeleton.is_distributed)
    if group.gather(path).index(path) != group.rank:
        return
    scratch = path.with_name(partial_name(path.name))
    with explained("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.suffix == ".safetensors":
                # A tied weight goes under each of its names, as `load_state_dict` wants them all.
                on_host = {name: _for_safetensors(name, x) for name, x in weights.items()}
                save_file(on_host, scratch, metadata={"format": "pt"})
            else:
                on_host = {n: x.cpu() if isinstance(x, Tensor) else x for n, x in weights.items()}
                with open(scratch, "wb") as file:
                    torch.save(on_host, file)
            sync(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
        sync(path.parent)


def _for_safetensors(name: str, tensor: Tensor) -> Tensor:
    plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    if not plain or is_subclass(tensor) or not is_storable(tensor.dtype):
        raise ArgumentError(f"safetensors cannot hold {name!r}. Use a path that ends in .pt.")
    return as_stored(tensor)
