"""A state's tensors under the names that a checkpoint gives them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.checkpoint.files import as_stored
from stepfn.core import TrainState
from stepfn.errors import CheckpointError
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, unpack
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import dims_of, full_tensor, is_dtensor, local_tensor, shard_box
from stepfn.tensors.subclasses import map_parts, plain_parts


class Piece(NamedTuple):
    """The box of a leaf that this rank holds."""

    tensor: Tensor
    start: tuple[int, ...]
    whole: tuple[int, ...]  # the leaf's shape

    @property
    def size(self) -> int:
        return self.tensor.numel() * self.tensor.element_size()

    def key(self, name: str) -> tuple[object, ...]:
        """Equal on the ranks that hold the same box of this leaf."""
        return name, self.start, tuple(self.tensor.shape)

    @property
    def form(self) -> dict[str, object]:
        return {"dtype": str(self.tensor.dtype).removeprefix("torch."), "shape": list(self.whole)}

    def on_host(self) -> Tensor:
        """As safetensors takes it."""
        dense = as_stored(_dense(self.tensor))
        return torch.view_as_real(dense) if dense.is_complex() else dense


def pieces(state: TrainState, rank: int, without: Collection[str] = ()) -> dict[str, Piece]:
    """Views of the state's tensors, `without` some buffers. The carry is under `carry@<rank>`."""
    fields = unpack(state._trees())
    buffers = {name: x for name, x in state.buffers.items() if name not in without}
    fields["buffers"] = {name: plain_parts(x) for name, x in buffers.items()}
    fields[f"carry@{rank}"] = fields.pop("carry")
    if state.scaler is not None:
        fields["scaler"] = state.scaler.tensors()
    return pieces_of(fields)


def pieces_of(fields: Tree) -> dict[str, Piece]:
    found = {}
    for path, leaf in pytree.walk(fields):
        if isinstance(leaf, Tensor):
            if (name := "/".join(map(str, path))) in found:
                raise CheckpointError(f"Two leaves of the state are called {name!r}. Rename one.")
            found[name] = _piece(name, leaf.detach())
    return found


def _piece(name: str, leaf: Any) -> Piece:
    start = [0] * leaf.ndim
    if is_dtensor(leaf):
        start, _ = shard_box(leaf.device_mesh, dims_of(name, leaf), leaf.shape)
    return Piece(local_tensor(leaf), tuple(start), tuple(leaf.shape))


def put(target: Tensor | None, source: Tensor) -> bool:
    """Copy a leaf into one of a `blank`, if that has its shape. Either may be sharded."""
    if target is None or target.shape != source.shape:
        return False
    piece = _piece("A leaf", target)
    box = [slice(i, i + n) for i, n in zip(piece.start, piece.tensor.shape, strict=True)]
    piece.tensor.copy_(_dense(full_tensor(source))[tuple(box)])
    return True


def blank(like: TrainState, keep: Collection[str] = ()) -> TrainState:
    """A state of the same form in new, dense memory, packed where `like` is.

    The buffers to `keep` are those of `like` itself.
    """

    def new(leaf: Tree) -> Tree:
        if isinstance(leaf, FlatTree) and not leaf.scalars:
            return leaf.layout.blank(leaf.buffers, leaf.device)
        return ops.map(lambda x: map_parts(_zeros, x), unpack(leaf))

    buffers = {name: x if name in keep else new(x) for name, x in like.buffers.items()}
    fields = pytree.map_leaves(new, {**like._trees(), "buffers": {}})
    return like._evolve(**fields)._evolve(buffers=buffers)


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(_dense(like.detach()))


def finished(state: TrainState, like: TrainState) -> TrainState:
    """A filled `blank` with its scalars packed, and its sparse tensors sparse, as in `like`."""

    def finish(tree: Tree, model: Tree) -> Tree:
        if isinstance(model, FlatTree):
            return tree if isinstance(tree, FlatTree) else _pack_scalars(tree, model)
        if (items := pytree.children(model)) is None:
            dense = model is None or tree is model or model.layout == torch.strided
            return tree if dense else tree.to_sparse(layout=model.layout)
        pairs = zip(pytree.children(tree) or (), items, strict=True)
        return pytree.rebuild(model, [finish(new, old) for (_, new), (_, old) in pairs])

    return like._evolve(**finish(state._trees(), like._trees()))


def _pack_scalars(tree: Tree, like: FlatTree) -> FlatTree:
    def pack(leaves: list[Tensor]) -> tuple[Tensor, ...]:
        return like.layout.pack_scalars(leaves).buffers

    is_stack = like.buffers[0].ndim > 2
    buffers = (torch.func.vmap(pack) if is_stack else pack)(like.layout.flatten(tree))
    return FlatTree(like.layout, [buffer.contiguous() for buffer in buffers])


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()
