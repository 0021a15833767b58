"""`check_replicas`: find ranks that have drifted apart."""

import hashlib

import torch

from stepfn.checkpoint import state_dict
from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose, SharedError
from stepfn.core import TrainState
from stepfn.core.state import check_state


def check_replicas(state: TrainState, metrics: object = None) -> None:
    """Make sure that the ranks agree, bit for bit, on all that several of them hold.

    All ranks call it. It copies the state to the host.

    Args:
        state: This rank's state.
        metrics: Not used. It lets this function be a hook.

    Raises:
        RankError: With the name of a tensor that differs.

    Examples:
        >>> hook = loop.every(1000, loop.check_replicas)
    """
    check_state(state)
    group = RankGroup()
    own = {
        piece.key(name): _digest(piece)
        for name, piece in state_dict.pieces(state, group.rank).items()
    }
    first: dict[tuple[object, ...], tuple[int, bytes]] = {}
    for rank, digests in enumerate(group.gather(own, Purpose.REPLICAS)):
        for key, digest in digests.items():
            if (other := first.setdefault(key, (rank, digest)))[1] != digest:
                raise SharedError(
                    f"Ranks {other[0]} and {rank} have drifted apart in {key[0]!r}. Look for a "
                    "wrap outside the reduction that reads its batch, or that uses random numbers "
                    "outside seeded()."
                )


def _digest(piece: state_dict.Piece) -> bytes:
    data = state_dict.on_host(piece, copy=False)().flatten()
    return hashlib.sha256(data.view(torch.uint8).numpy().data if len(data) else b"").digest()
