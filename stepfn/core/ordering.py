"""What a layer declares about itself: where it may go in a stack, and what others must know."""

import enum
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from stepfn.comm.group import RankGroup, ranks_of
from stepfn.core.loss_scale import DynamicScale
from stepfn.errors import CompositionError


class Level(enum.IntEnum):
    """How much of a step a layer must see. None may go around one of a higher level."""

    MICROBATCH = enum.auto()
    RANK = enum.auto()
    COUPLED = enum.auto()  # a rank's whole batch, which it must get in one call
    WORLD = enum.auto()
    TOTALS = enum.auto()
    UPDATE = enum.auto()
    EVALUATION = enum.auto()
    ENSEMBLE = enum.auto()
    LOOP = enum.auto()
    COMPILED = enum.auto()


class Rules(NamedTuple):
    """In messages, `{outer}` and `{inner}` stand for the two layers' names."""

    name: str  # of the function that builds the layer
    level: Level | None = None  # `None` may go inside any other
    harm: str = ""  # what it would do around a layer of a higher level
    refusal: str = "{outer}() around {inner}() would {harm}.\nSwap them: {inner}({outer}(grads))."
    once: str | None = None  # if a stack may have only one, what would come of two, and the remedy
    conflicts: Mapping[type, str] = {}  # classes that may not go inside, each with its message
    # For a layer around a gradient function, the remedy if it is given a step.
    instead: str | None = None
    holds: Level = Level.LOOP  # without a level, the highest that may go inside it
    by_user: bool = False  # whether its body is a user's function


def check_order(
    cls: type, outer: Rules, inside: Iterable[tuple[type, Rules]], same_state: Collection[type]
) -> None:
    """`same_state` are the layers inside that share its slots: all but the parts of a sequence."""
    for inner_cls, inner in inside:
        if outer.once and inner_cls in same_state and _is_alike(cls, inner_cls):
            how = "is used twice" if cls is inner_cls else "is around {inner}()"
            message = f"{{outer}}() {how}, and {outer.once}"
        elif inner.level is not None and inner.level > (outer.level or outer.holds):
            message = inner.refusal
        elif inner_cls in outer.conflicts:
            message = outer.conflicts[inner_cls]
        else:
            continue
        raise CompositionError(message.format(outer=outer.name, inner=inner.name, harm=outer.harm))


def _is_alike(one: type, other: type) -> bool:
    return issubclass(one, other) or issubclass(other, one)


class Traits(NamedTuple):
    """Facts about one layer or, folded, about all the layers of a stack."""

    reads_grads: bool = False  # it needs the gradient of what is inside it, whole and in hand
    reads_params: bool = False  # it needs all parameters whole at once
    reads_totals: bool = False
    merges: bool = False  # it may add up the gradients of parts of the data
    may_drop: bool = False  # some of the data
    runs_user_step: bool = False
    evaluates: bool = False
    composite: bool = False  # a call may make several updates, or none
    has_parts: bool = False
    loops: bool = False
    counts_calls: bool = False  # and does other work in some of them
    decides: bool = False  # its Python saves work or memory that one graph of the step would not
    loss_scale: DynamicScale | None = None
    calls_per_update: int | None = None  # under `accumulate_calls`
    reduces: bool = False
    shards: bool = False
    group: Any = None  # the process group that it reduces over

    def ranks(self) -> RankGroup | None:
        """Those that it reduces over, or `None` if it runs alone."""
        return ranks_of(self.group) if self.reduces else None


def fold(traits: Iterable[Traits]) -> Traits:
    """Each trait as the outermost layer that sets it has it."""
    columns = zip(Traits(), *traits, strict=True)
    return Traits._make(next((x for x in rest if x != usual), usual) for usual, *rest in columns)
