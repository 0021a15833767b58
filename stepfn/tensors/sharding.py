"""How parameters are cut over the axes of a device mesh.

A rank's part of a parameter is its chunk, as DTensor cuts them, filled up with zeros to the size of
the first. So all ranks have buffers of one shape. Users see the parts as DTensors.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepfn.errors import ModelError

REPLICATED = -1  # in place of a dimension: a DTensor that every rank of the axis has whole

Dims = tuple[int | None, ...]  # for each axis; all `None` for a plain tensor


def is_dtensor(value: object) -> bool:
    if type(value) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # which is slow to import
    return module is not None and isinstance(value, module.DTensor)


def local_tensor(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def full_tensor(tensor: Any) -> Tensor:
    """The tensor with all its values. For a DTensor, all ranks must ask."""
    full: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return full


def dims_of(name: str, tensor: Any) -> Dims:
    from torch.distributed.tensor import Replicate, Shard

    if any(type(placement) not in (Shard, Replicate) for placement in tensor.placements):
        raise ModelError(f"{name} is placed as {tensor.placements}. Use Shard or Replicate.")
    return tuple(p.dim % tensor.ndim if p.is_shard() else REPLICATED for p in tensor.placements)


def shard_box(mesh: Any, dims: Dims, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """Where this rank's chunk starts, and its shape."""
    start, sizes = [0] * len(shape), list(shape)
    for axis, dim in enumerate(dims):
        if dim is not None and dim != REPLICATED:
            chunk = -(-sizes[dim] // mesh.size(axis))
            first = min(chunk * mesh.get_local_rank(axis), sizes[dim])
            start[dim], sizes[dim] = start[dim] + first, min(chunk, sizes[dim] - first)
    return start, sizes


# All ranks must make the same calls. For a tensor that is not sharded, these are the plain
# operators.


class ShardedDim(NamedTuple):
    dim: int
    group: Any
    ranks: int
    rank: int


class ShardInfo(NamedTuple):
    """A part is padded with zeros, as in `sharding`."""

    shape: tuple[int, ...]  # of the whole tensor
    sharded: tuple[ShardedDim, ...] = ()

    def whole(self, part: Tensor) -> Tensor:
        for dim, group, ranks, _ in self.sharded:
            own = part.contiguous()
            parts = [torch.empty_like(own) for _ in range(ranks)]
            dist.all_gather(parts, own, group=group)
            part = torch.cat(parts, dim).narrow(dim, 0, self.shape[dim])
        return part

    def part(self, whole: Tensor) -> Tensor:
        for dim, _, ranks, rank in self.sharded:
            chunk = -(-self.shape[dim] // ranks)
            padding = [0, 0] * (whole.ndim - 1 - dim) + [0, chunk * ranks - self.shape[dim]]
            whole = torch.nn.functional.pad(whole, padding).narrow(dim, rank * chunk, chunk)
        return whole

    def mean(self, part: Tensor, dim: int) -> Tensor:
        """Over one dimension, which is kept with a size of 1 and is no longer sharded."""
        across = [axis for axis in self.sharded if axis.dim == dim % part.ndim]
        if not across:
            return part.mean(dim, keepdim=True)
        return _summed(part.sum(dim, keepdim=True), across) / self.shape[dim]

    def rms(self, part: Tensor) -> Tensor:
        """The root of the mean square of all elements."""
        norm: Tensor = torch.linalg.vector_norm(part)
        if self.sharded:
            norm = _summed(norm.square()[None], list(self.sharded))[0].sqrt()
        return norm / math.sqrt(math.prod(self.shape))


def _summed(new: Tensor, across: list[ShardedDim]) -> Tensor:
    for axis in across:
        dist.all_reduce(new, group=axis.group)
    return new


class ShardSpec(NamedTuple):
    mesh: Any
    dims: tuple[Dims, ...]  # for each parameter
    groups: tuple[Any, ...]  # the process group of each axis
    shares: tuple[float, ...]  # for each parameter, one over the count of its replicas

    def padded(self, index: int, shape: Sequence[int]) -> list[int]:
        sizes = list(shape)
        for axis, dim in enumerate(self.dims[index]):
            if dim is not None and dim != REPLICATED:
                sizes[dim] = -(-sizes[dim] // self.mesh.size(axis))
        return sizes

    def dress(self, index: int, part: Tensor, shape: torch.Size) -> Tensor:
        """A part as the DTensor that it belongs to. Gradients flow back to it."""
        from torch.distributed.tensor import DTensor

        if all(dim is None for dim in self.dims[index]):
            return part
        chunk = part[
            tuple(slice(size) for size in shard_box(self.mesh, self.dims[index], shape)[1])
        ]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(chunk, self.mesh, self._placed(index), shape=shape, stride=stride)

    def part(self, index: int, tensor: Any) -> Tensor:
        """This rank's part of a DTensor, or of a plain tensor that all ranks have."""
        start, sizes = shard_box(self.mesh, self.dims[index], tensor.shape)
        if is_dtensor(tensor) and tensor.device_mesh == self.mesh:
            chunk = tensor.redistribute(placements=self._placed(index)).to_local()
        else:
            chunk = full_tensor(tensor)[
                tuple(slice(a, a + n) for a, n in zip(start, sizes, strict=True))
            ]
        gaps = [a - b for a, b in zip(self.padded(index, tensor.shape), sizes, strict=True)]
        filled: Tensor = chunk
        if any(gaps):
            filled = torch.nn.functional.pad(chunk, [n for gap in gaps[::-1] for n in (0, gap)])
        return filled

    def summed(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks of a new tensor, which is written over."""
        for group in self.groups:
            dist.all_reduce(tensor, group=group)
        return tensor

    def info(self, index: int, shape: Sequence[int]) -> ShardInfo:
        sharded = [
            ShardedDim(dim, self.groups[axis], self.mesh.size(axis), self.mesh.get_local_rank(axis))
            for axis, dim in enumerate(self.dims[index])
            if dim is not None and dim != REPLICATED
        ]
        return ShardInfo(tuple(shape), tuple(sharded))

    def reduced(self, over: Sequence[int]) -> "ShardSpec":
        """That of the tensors after a reduction over one dimension of each."""
        pairs = zip(self.dims, over, strict=True)
        return shard_spec_of(
            self.mesh, [tuple(REPLICATED if d == gone else d for d in dims) for dims, gone in pairs]
        )

    def subset(self, indices: Sequence[int]) -> "ShardSpec":
        return shard_spec_of(self.mesh, [self.dims[index] for index in indices])

    def _placed(self, index: int) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [Replicate() if d is None or d == REPLICATED else Shard(d) for d in self.dims[index]]


def shard_spec_of(mesh: Any, dims: Sequence[Dims]) -> ShardSpec:
    def share(own: Dims) -> float:
        return 1 / math.prod(mesh.size(i) for i, dim in enumerate(own) if dim in (None, REPLICATED))

    groups = tuple(mesh.get_group(axis) for axis in range(mesh.ndim))
    return ShardSpec(mesh, tuple(dims), groups, tuple(map(share, dims)))


def shard_spec_in(tensors: dict[str, Any]) -> ShardSpec | None:
    """That of a model whose parameters `parallelize_module` has cut, if it has."""
    spec = {name: tensor for name, tensor in tensors.items() if is_dtensor(tensor)}
    if not spec:
        return None
    mesh = next(iter(spec.values())).device_mesh
    for name, tensor in spec.items():
        if tensor.device_mesh != mesh or mesh.ndim != 1:
            raise ModelError(
                f"{name} lies on {tensor.device_mesh}, but a model is sharded over one axis of one "
                "mesh. Give parallelize_module() that axis, as in mesh['model']."
            )
    return shard_spec_of(
        mesh, [dims_of(n, x) if n in spec else (None,) for n, x in tensors.items()]
    )
