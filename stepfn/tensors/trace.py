"""What a step leaves to the host while a backend traces all of it into one graph.

Such a step's Python runs once, on tensors without values. So a check of a value becomes a condition
that the graph computes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback

PASS = "stepfn_pass"  # the key under which a node's metadata says which pass it belongs to


class Unrecordable(Exception):
    """One graph would not do what the step does, or would not be worth its cost."""


class Trace:
    def __init__(self, most_passes: int) -> None:
        self.conditions: list[Tensor] = []  # if one is false, the step must run as it is written
        self.passes: list[Any] = []  # through the model, each with what the host must know of it
        self.in_place = False  # whether the update may be written over the state
        self._most_passes = most_passes

    def expect_passes(self, count: int) -> None:
        if len(self.passes) + count > self._most_passes:
            raise Unrecordable("a graph of all its passes would take too long to compile")

    def new_pass(self, facts: object) -> AbstractContextManager[None]:
        self.expect_passes(1)
        self.passes.append(facts)
        return traceback.annotate({PASS: len(self.passes) - 1})


class Slot:
    trace: Trace | None = None


CURRENT = Slot()  # It is set only inside the trace, where no other thread can see that.


def current() -> Trace | None:
    return CURRENT.trace if torch.compiler.is_compiling() else None


def require(condition: Callable[[], Tensor]) -> None:
    """For what the step checks wherever it can read the value."""
    if (trace := current()) is not None:
        trace.conditions.append(condition())
