"""Stages: the two or three functions in a step that a backend may compile."""

import enum
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
Stage = Callable[..., Any]
Key = tuple[Hashable, ...]


class StageKind(enum.Enum):
    """What a stage computes. The value is how `compile_report` refers to it."""

    LOSS = "The loss"
    BLOCK = "A block"
    MAPPED = "The mapped function"
    FORWARD = "The function"
    UPDATE = "The update"

    def __call__(self, stage: T) -> T:
        """Declare a function to be a stage of this kind."""
        vars(stage)["kind"] = self
        return stage


def kind_of(stage: Stage) -> StageKind:
    kind: StageKind = vars(stage)["kind"]
    return kind
