"""The counts of calls that `every` keeps, as the host knows them with no wait for the device."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfn.compat import torch_private
from stepfn.core.slots import CALLS
from stepfn.errors import CannotCompile
from stepfn.tensors.pytree import Tree

COUNTS = WeakIdKeyDictionary()


def count_of(calls: Tensor) -> int:
    return int(COUNTS.get(calls, calls))


def _clocks(extras: Mapping[str, Tree]) -> list[Tensor]:
    """The members of a stack may be at different counts, so `vmap` selects and has none here."""
    return [x for name, x in extras.items() if name.endswith(CALLS) and not x.ndim]


def counts_in(extras: Mapping[str, Tree]) -> tuple[int, ...]:
    return tuple(map(count_of, _clocks(extras)))


def note_counts(extras: Mapping[str, Tree], counts: Sequence[int]) -> None:
    if not torch_private.is_compiling():
        COUNTS.update(zip(_clocks(extras), counts, strict=True))


class Clocks:
    """Those of a state whose step is being traced. The trace holds for one `phase`."""

    def __init__(self, extras: Mapping[str, Tree], counts: Sequence[int]) -> None:
        self._counts = counts
        self._known = [(x, index, 0) for index, x in enumerate(_clocks(extras))]
        # Each decision: its clock, how far that was ahead of the state's, the period, and if due.
        self.phase: list[tuple[int, int, int, bool]] = []

    def tick(self, before: Tensor, n: int) -> tuple[Tensor, bool]:
        index, ahead = self._find(before)
        calls, due = before + 1, (self._counts[index] + ahead + 1) % n == 0
        self._known.append((calls, index, ahead + 1))
        self.phase.append((index, ahead + 1, n, due))
        return calls, due

    def ticks(self, extras: Mapping[str, Tree]) -> tuple[int, ...]:
        """By how much each has advanced, in the slots that the step has returned."""
        found = [self._find(x) for x in _clocks(extras)]
        if [index for index, _ in found] != list(range(len(self._counts))):
            raise _lost()
        return tuple([ahead for _, ahead in found])

    def _find(self, calls: Tensor) -> tuple[int, int]:
        for tensor, index, ahead in self._known:
            if tensor is calls:
                return index, ahead
        raise _lost()


def _lost() -> CannotCompile:
    return CannotCompile("one of its combinators changes the count that every() keeps")
