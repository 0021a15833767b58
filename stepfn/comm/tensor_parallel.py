"""Keeping the ranks that share one copy of a model in step with each other."""

import torch
import torch.distributed as dist
from torch import Tensor

from stepfn.comm.group import RankGroup
from stepfn.errors import RankError
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.sharding import ShardSpec, is_dtensor


def align(spec: ShardSpec, params: FlatTree, buffers: dict[str, Tensor], rng: Tensor) -> Tensor:
    """Give all ranks the first one's values of what is not sharded. Returns its `rng`."""
    ranks = RankGroup(spec.groups[0])
    uncut = [leaf for leaf, share in zip(params.leaves(), spec.shares, strict=True) if share < 1]
    ranks.broadcast([*uncut, *(x for x in buffers.values() if not is_dtensor(x))])
    return ranks.first_ranks(rng)


def checked(spec: ShardSpec, total: Tensor, weight: Tensor, raw: FlatTree | None) -> Tensor:
    """The total, if these ranks agree on it, and on the gradient of what they all hold whole."""
    group, shared = spec.groups[0], torch.zeros_like(total)
    if raw is not None:
        for buffer, shares in zip(raw.buffers, raw.layout.shares(raw.device).buffers, strict=True):
            norms = torch.linalg.vector_norm(ops.widen(buffer.detach()), dim=1, keepdim=True)
            shared = shared + torch.where((shares < 1) & (weight != 0), norms, 0).sum()
    rows = total.new_zeros(dist.get_world_size(group), 3)
    rows[dist.get_rank(group)] = torch.stack(
        [x.to(total) for x in (total.detach(), weight, shared)]
    )
    dist.all_reduce(rows, group=group)
    agree = torch.isclose(rows, rows[0], rtol=1e-3, atol=1e-6).all(0) | ~rows.isfinite().all(0)

    def fault() -> RankError:
        if not agree[:2].all():
            return RankError(
                f"The ranks of the model axis have the losses {rows[:, 0].tolist()}. They hold one "
                "model together, and need the same batch: split the data by the data axis alone."
            )
        return RankError(
            "A parameter that is not sharded gets a different gradient on each rank of the model "
            "axis. That happens when it is applied to a sharded activation, as a per-head norm is. "
            "Put its module into the plan, as with SequenceParallel(), which sums that gradient."
        )

    ops.require(agree.all(), fault)
    return torch.where(agree.all() & rows[:, 0].isfinite().all(), rows[0, 0], torch.nan)


def check_apart(spec: ShardSpec, ranks: RankGroup) -> None:
    """Refuse to add up the gradients of different parts of one model."""
    mates = dist.get_process_group_ranks(spec.groups[0])
    if len(set(mates) & set(dist.get_process_group_ranks(ranks.group or dist.group.WORLD))) > 1:
        raise RankError(
            "The model is sharded over ranks that this would reduce over too. Name the data axis: "
            "all_reduce(grads, mesh['data']), or shard(grads, what, mesh) with the whole mesh."
        )
