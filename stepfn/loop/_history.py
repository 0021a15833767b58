"""What `fit` returns beside the state."""

from collections.abc import Iterator

import attrs

from stepfn.loop._logger import Record
from stepfn.loop._timer import Summary


@attrs.frozen(repr=False)
class History:
    """What one call of `fit` did. Iterating over it gives its `records`.

    `stopped` is `"max_updates"`, `"max_epochs"`, `"max_seconds"`, `"patience"` or `"hook"`; on an
    exception's `history`, `"signal"` or `"error"`. `updates`, `epochs` and `best` count from before
    a resume too.
    """

    records: list[Record]
    validations: list[Record]
    best: Record | None
    updates: int
    epochs: int
    skips: dict[str, int]
    stopped: str
    timings: Summary
    epoch_timings: list[Summary]

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Record:
        return self.records[index]

    def __repr__(self) -> str:
        return (
            f"History(stopped={self.stopped!r}, updates={self.updates}, epochs={self.epochs}, "
            f"skips={self.skips}, {len(self)} records, {len(self.validations)} validations)"
        )
