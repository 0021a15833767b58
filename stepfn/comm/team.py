"""The processes that run a loop together. A process alone is a team of one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch.distributed as dist

from stepfn.comm.group import Purpose, RankGroup, known_to_all
from stepfn.errors import CheckpointError

T = TypeVar("T")


class Team:
    def __init__(self, ranks: RankGroup | None) -> None:
        self.ranks = ranks
        self.rank, self.size = (ranks.rank, ranks.size) if ranks else (0, 1)

    @classmethod
    def of_all(cls) -> "Team":
        together = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return cls(RankGroup(None) if together else None)

    def apart(self) -> "Team":
        """The same ranks on a line of their own, for another thread."""
        return Team(self.ranks and self.ranks.apart())

    def reporting_failure(self) -> AbstractContextManager[None]:
        return self.ranks.reporting_failure() if self.ranks else nullcontext()

    def add(self, purpose: Purpose, *numbers: int) -> list[int]:
        return self.ranks.add(purpose, *numbers) if self.ranks else list(numbers)

    def gather(self, value: T, purpose: Purpose = Purpose.GATHER) -> list[T]:
        return self.ranks.gather(value, purpose) if self.ranks else [value]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If any rank raises, all do."""
        result: Any = None
        try:
            result = work()
        except Exception as error:
            self.gather((None, str(error) or repr(error)))
            known_to_all(error)
            raise
        outcomes = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise known_to_all(CheckpointError(f"On rank {rank}: {failure}"))
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """The result of work that only the first rank does."""
        result: Any = self.each(work if self.rank == 0 else lambda: None)[0]
        return result  # type: ignore[no-any-return]
