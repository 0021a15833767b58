"""What ranks say to each other on the host, and the errors for when they disagree."""

import contextlib
import enum
import zlib
from collections.abc import Iterator
from typing import TypeVar

import torch.distributed as dist

from stepfn.errors import RankError

E = TypeVar("E", bound=BaseException)


class Purpose(enum.Enum):
    """What a message on the host is for.

    Every message has one length and begins with its purpose, so that ranks which are at different
    things get an error and not a wrong sum.
    """

    FAILED = "an error"
    STEP = "a step or init()"
    SHARDS = "a sharded step"
    SCAN = "scan()"
    ROWS = "cached_grad(), gathering its rows"
    EVALUATE = "evaluate()"
    GATHER = "save(), load() or to_module()"
    REPLICAS = "check_replicas()"
    START = "the start of fit()"
    DATA = "fit() or evaluate(), comparing the data"
    BATCH = "fit(), before a step"
    HOOKS = "fit(), after its hooks"
    VALIDATION = "fit(), after a validation"


# Large numbers, which a collective of the user's own will not hit by chance.
CODES = {purpose: zlib.crc32(purpose.name.encode()) for purpose in Purpose}
_PURPOSES = {code: purpose for purpose, code in CODES.items()}
_COLLECTIVE_IN_LOSS = (
    "If the loss or the model calls a collective, every rank needs the same count of batches and "
    "microbatches, none of them empty: use loop.Sampler(..., drop_last=True)."
)
MESSAGE_LENGTH = 8
_KNOWN = "_known_to_all_ranks"


class SharedError(RankError):
    """One that every rank raises by itself, so that none has to tell the others."""


class OutOfStep(SharedError):
    """A rank has died, or is at another call, so that no later message would arrive."""


def known_to_all(error: E, has_arrived: bool = True) -> E:
    """Mark an error as one that the other ranks have heard of, or have been sent word of."""
    vars(error).setdefault(_KNOWN, has_arrived)
    return error


def is_known_to_all(error: BaseException) -> bool:
    return isinstance(error, SharedError) or _KNOWN in vars(error)


def can_talk_after(error: BaseException) -> bool:
    """Whether every rank has left its work for this error, or for the news of it."""
    return not isinstance(error, OutOfStep) and vars(error).get(_KNOWN, True)


@contextlib.contextmanager
def talking(on_host: bool = True) -> Iterator[None]:
    """Around collectives. Gloo's faults have no class, but NCCL's differ from a device's own."""
    try:
        yield
    except RuntimeError as error:
        if not (on_host or isinstance(error, dist.DistError)):
            raise
        raise OutOfStep(
            f"Another rank has died, or has not answered within the group's timeout: {error}\n"
            + _COLLECTIVE_IN_LOSS
        ) from error


def check_purposes(codes: list[int]) -> None:
    purposes = [_PURPOSES.get(code) for code in codes]
    if None in purposes:
        raise OutOfStep(
            f"A rank is in a collective that the others are not in. {_COLLECTIVE_IN_LOSS}"
        )
    if Purpose.FAILED in purposes:
        raise SharedError(
            f"Rank {purposes.index(Purpose.FAILED)} raised an error in this step; see its output. "
            "No rank's state has changed."
        )
    if len(set(purposes)) > 1:
        doing = ", ".join(
            f"rank {purposes.index(p)} in {p.value}" for p in Purpose if p in purposes
        )
        raise OutOfStep(
            f"The ranks are in different calls: {doing}. Make the same calls on all, or save(..., "
            "alone=True) on one."
        )
