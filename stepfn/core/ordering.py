"""What a layer declares about itself: where it may go in a stack, and what others must know."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stepfn.comm.group import RankGroup, ranks_of
from stepfn.core.loss_scale import DynamicScale
from stepfn.errors import CompositionError


class Level(enum.IntEnum):
    """How much of a step a layer must see. None may go around one of a higher level."""

    MICROBATCH = enum.auto()
    RANK = enum.auto()
    WORLD = enum.auto()
    TOTALS = enum.auto()
    UPDATE = enum.auto()
    EVALUATION = enum.auto()
    ENSEMBLE = enum.auto()
    COMPILED = enum.auto()


class Rules(NamedTuple):
    """In messages, `{outer}` and `{inner}` stand for the two layers' names."""

    name: str  # of the function that builds the layer
    level: Level | None = None  # `None` may go anywhere inside `compile`
    harm: str = ""  # what it would do around a layer of a higher level
    refusal: str = "{outer}() around {inner}() would {harm}.\nSwap them: {inner}({outer}(grads))."
    once: str | None = None  # if a stack may have only one, what would come of two, and the remedy
    conflicts: Mapping[type, str] = {}  # classes that may not go inside, each with its message
    # For a layer around a gradient function, the remedy if it is given a step.
    instead: str | None = None
    by_user: bool = False  # whether its body is a user's function


def check_order(cls: type, outer: Rules, inside: Iterable[tuple[type, Rules]]) -> None:
    for inner_cls, inner in inside:
        if (message := _objection(cls, outer, inner_cls, inner)) is not None:
            raise CompositionError(
                message.format(outer=outer.name, inner=inner.name, harm=outer.harm)
            )


def _objection(cls: type, outer: Rules, inner_cls: type, inner: Rules) -> str | None:
    if outer.once and (issubclass(cls, inner_cls) or issubclass(inner_cls, cls)):
        twice = "{outer}() stands twice" if cls is inner_cls else "{outer}() is around {inner}()"
        return f"{twice}, and {outer.once}"
    if inner.level is not None and inner.level > (outer.level or Level.ENSEMBLE):
        return inner.refusal
    return outer.conflicts.get(inner_cls)


class Traits(NamedTuple):
    """Facts about one layer or, folded, about all the layers of a stack."""

    reads_grads: bool = False  # it needs the gradient of what is inside it, whole and in hand
    reads_params: bool = False  # it needs all parameters whole at once
    reads_totals: bool = False
    may_drop: bool = False  # some of the data
    runs_user_step: bool = False
    evaluates: bool = False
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
