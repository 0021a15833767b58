"""What `fit` returns beside the state."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs

from stepfn.loop._logger import Record
from stepfn.loop._plot import plot
from stepfn.loop._timer import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@attrs.frozen(repr=False)
class History:
    """What one call of `fit` did. Iterating over it gives its `records`.

    Attributes:
        records: What was logged, as dicts of Python numbers.
        validations: The result of each validation, with its `updates` and `epoch`.
        best: The best of those, from before a resume too.
        updates: The count of applied updates, from before a resume too.
        epochs: The count of finished epochs, from before a resume too.
        skips: The skipped steps, by cause.
        stopped: `"max_updates"`, `"max_epochs"`, `"max_seconds"`, `"patience"` or `"hook"`. On an
            exception's `history`, `"signal"` or `"error"`.
        timings: With `timing=True`, the `median`, `p90` and `p99` seconds of each section.
        epoch_timings: The same for each epoch.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.sgd(1.0))
        >>> state, data = step.init(torch.zeros(())), [torch.tensor(1.0)]
        >>> _, history = sf.fit(step, state, data, max_updates=2, log_every=1, progress=False)
        >>> [record["loss"] for record in history]
        [0.0, -1.0]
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

    def plot(self) -> "Figure":
        """Draw the loss, the learning rate and the validation scores against the updates.

        It needs matplotlib, which the extra `plot` installs. Save the figure with `savefig`.
        """
        return plot(self.records, self.validations)

    def __repr__(self) -> str:
        return (
            f"History(stopped={self.stopped!r}, updates={self.updates}, epochs={self.epochs}, "
            f"skips={self.skips}, {len(self)} records, {len(self.validations)} validations)"
        )
