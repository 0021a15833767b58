"""Keeping the ranks that share one copy of a model in step with each other."""

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _tree
from .._cut import Cut, is_dtensor
from .._errors import RankError
from .._packed import Packed
from .._peers import Peers


def align(cut: Cut, params: Packed, buffers: dict[str, Tensor], rng: Tensor) -> Tensor:
    """Give all ranks the first one's values of what is not cut. Returns its `rng`."""
    peers = Peers(cut.groups[0])
    uncut = [leaf for leaf, share in zip(params.leaves(), cut.shares, strict=True) if share < 1]
    peers.broadcast([*uncut, *(x for x in buffers.values() if not is_dtensor(x))])
    return peers.first_ranks(rng)


def checked(cut: Cut, total: Tensor, weight: Tensor) -> Tensor:
    """The total, if all these ranks have the same. If not, they were given different batches."""
    group = cut.groups[0]
    rows = total.new_zeros(dist.get_world_size(group), 2)
    rows[dist.get_rank(group)] = torch.stack([total.detach(), weight.to(total.dtype)])
    dist.all_reduce(rows, group=group)
    spoilt = ~rows.isfinite().all()
    agree = torch.isclose(rows, rows[0], rtol=1e-3, atol=1e-6).all()
    if _tree.readable(agree) and not (agree or spoilt):
        raise RankError(
            f"The ranks of the model axis have the losses {rows[:, 0].tolist()}. They hold one "
            "model together, and need the same batch: split the data by the data axis alone."
        )
    return torch.where(agree & ~spoilt, rows[0, 0], torch.nan)


def check_apart(cut: Cut, peers: Peers) -> None:
    """Refuse to add up the gradients of different parts of one model."""
    mates = dist.get_process_group_ranks(cut.groups[0])
    if len(set(mates) & set(dist.get_process_group_ranks(peers.group or dist.group.WORLD))) > 1:
        raise RankError(
            "The model is cut over ranks that this would reduce over too. Name the data axis: "
            "all_reduce(grads, mesh['data']), or shard(grads, what, mesh) with the whole mesh."
        )
