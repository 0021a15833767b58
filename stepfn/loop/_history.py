"""What `fit` returns beside the state."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs

from stepfn.loop._logger import Record
from stepfn.loop._timer import Summary
from stepfn.loop._validation import scalars
from stepfn.metrics.steps import innermost, is_setting, owner, prefixes
from stepfn.printing import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curves = dict[str, tuple[list[int], list[float]]]  # the updates and the values, by name


@attrs.frozen(repr=False)
class History:
    """What one call of `fit` did. Iterating over it gives its `records`.

    Attributes:
        records: What was logged, as dicts of Python numbers.
        validations: The result of each validation, with its `updates` and `epoch`. Only the last
            and the best keep lists of over 1,000 values, such as predictions.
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
        return _plot(self.records, self.validations)

    def __repr__(self) -> str:
        return (
            f"History(stopped={self.stopped!r}, updates={self.updates}, epochs={self.epochs}, "
            f"skips={self.skips}, {len(self)} records, {len(self.validations)} validations)"
        )


def _plot(records: list[Record], validations: list[Record]) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("history.plot() needs matplotlib: pip install matplotlib") from error

    logged, scores = _curves(records), _curves([scalars(result) for result in validations])
    parts = prefixes(logged)
    losses = [f"{part}loss" for part in innermost(parts)]
    settings = [(name, name.removeprefix(owner(name, parts))) for name in logged]
    rates = [name for name, own in settings if is_setting(own) and own != "loss_scale"]
    others = [name for name in scores if name not in losses and name.split("/")[-1] != "weight"]
    panels = {
        "loss": {name: logged[name] for name in losses if name in logged}
        | {f"validation/{name}": scores[name] for name in losses if name in scores},
        "learning rate": {name: logged[name] for name in rates},
        "validation": {name: scores[name] for name in others},
    }
    panels = {title: curves for title, curves in panels.items() if curves} or {"loss": {}}
    figure: Figure = pyplot.figure(figsize=(7, 2.4 * len(panels)), layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        for name, (updates, values) in curves.items():
            axes.plot(updates, values, ".-" if len(values) < 30 else "-", label=name)
        axes.set_ylabel(title)
        if curves:  # matplotlib would read `$` as a formula, and hide a name that begins with `_`.
            texts = axes.legend(axes.lines, ["name"] * len(axes.lines)).get_texts()
            for text, line in zip(texts, axes.lines, strict=True):
                text.set(text=printable(str(line.get_label())), parse_math=False)
    all_axes[-1].set_xlabel("updates")
    return figure


def _curves(records: list[Record]) -> Curves:
    curves: Curves = {}
    for record in records:
        for name in [name for name in record if name not in ("updates", "epoch")]:
            updates, values = curves.setdefault(name, ([], []))
            updates.append(record["updates"])
            values.append(record[name])
    return curves
