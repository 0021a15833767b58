"""Computing on this rank's part of one tensor, with the result that the whole tensor would give.

All ranks must make the same calls. For a tensor that is not sharded, these are the plain operators.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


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
