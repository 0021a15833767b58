"""Gathering and scattering rows, one for each rank. These start the work, and do not wait for it.

On the host the rows go from point to point. Gloo's own gather copies all through a buffer, and its
reduce-scatter is an all-reduce, which sends twice as much.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepfn.comm.protocol import talking

_TAG = 0x57E9
# torch 2.13 has renamed these.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Transfer:
    def __init__(self, works: Sequence[Any], rows: Any) -> None:
        self._works, self._rows = works, rows

    def wait(self) -> Any:
        with talking(self._rows[0].is_cpu):
            for work in self._works:
                work.wait()
        return self._rows


def gather(own: Tensor, group: Any) -> Transfer:
    """To a matrix of each rank's row."""
    wire = own.new_empty(dist.get_world_size(group), len(own))
    with talking(own.is_cpu):
        if not own.is_cpu:
            return Transfer([_ALL_GATHER(wire.view(-1), own, group, async_op=True)], wire)
        works = _swap([own] * len(wire), list(wire), group)
    wire[dist.get_rank(group)] = own
    return Transfer(works, wire)


def scatter(wire: Tensor, group: Any) -> Transfer:
    """To rows whose sum is that of the rows which all ranks have for this one."""
    with talking(wire.is_cpu):
        if not wire.is_cpu:
            total = torch.empty_like(wire[0])
            out, sent = [
                torch.view_as_real(x) if x.is_complex() else x for x in (total, wire.view(-1))
            ]
            return Transfer([_REDUCE_SCATTER(out, sent, group=group, async_op=True)], [total])
        own = dist.get_rank(group)
        rows = [row if rank == own else torch.empty_like(row) for rank, row in enumerate(wire)]
        return Transfer(_swap(list(wire), rows, group), rows)


def _swap(outgoing: list[Tensor], incoming: list[Tensor], group: Any) -> list[Any]:
    others = [rank for rank in range(len(outgoing)) if rank != dist.get_rank(group)]
    works = [dist.irecv(incoming[r], group=group, tag=_TAG, group_src=r) for r in others]
    return works + [dist.isend(outgoing[r], group=group, tag=_TAG, group_dst=r) for r in others]
