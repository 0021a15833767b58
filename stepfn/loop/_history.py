"""All that a run tells: its banner, its logs, its timings and the `History` that it returns."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
from torch import nn

from stepfn.comm.group import RankGroup
from stepfn.compat import devices
from stepfn.core import Step, TrainState
from stepfn.core.layer import stack_traits
from stepfn.loop._feed import Feed
from stepfn.loop._logger import Logger, Progress, Record, peak_fields, peaks
from stepfn.loop._options import Options
from stepfn.loop._timer import Summary, Timer
from stepfn.loop._update_counter import UpdateCounter
from stepfn.loop._validation import scalars
from stepfn.metrics.steps import innermost, is_setting, owner, prefixes
from stepfn.model.module import ModuleSkeleton
from stepfn.model.skeleton import Skeleton
from stepfn.printing import printable
from stepfn.tensors import pytree

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES = 20  # of the model's outline
_MOST_VALUES = 1000  # in a result that the history keeps of every validation

Curves = dict[str, tuple[list[int], list[float]]]  # the updates and the values, by name


@attrs.frozen(repr=False)
class History:
    """What one call of `fit` did. Iterating over it gives its `records`.

    `skips` counts calls of the step. Its key `"name/repeat"` counts those in which `repeat` skipped
    only some of its updates.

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
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("history.plot() needs matplotlib: pip install matplotlib") from error

        logged, scores = _curves(self.records), _curves(list(map(scalars, self.validations)))
        parts = prefixes(logged)
        losses = [f"{part}loss" for part in innermost(parts)]
        settings = [(name, name.removeprefix(owner(name, parts))) for name in logged]
        rates = [name for name, own in settings if is_setting(own) and own != "loss_scale"]
        others = [x for x in scores if x not in losses and x.split("/")[-1] != "weight"]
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
            # matplotlib would read `$` as a formula, and hide a name that begins with `_`.
            if curves:
                texts = axes.legend(axes.lines, ["name"] * len(axes.lines)).get_texts()
                for text, line in zip(texts, axes.lines, strict=True):
                    text.set(text=printable(str(line.get_label())), parse_math=False)
        all_axes[-1].set_xlabel("updates")
        return figure

    def __repr__(self) -> str:
        return (
            f"History(stopped={self.stopped!r}, updates={self.updates}, epochs={self.epochs}, "
            f"skips={self.skips}, {len(self)} records, {len(self.validations)} validations)"
        )


def _curves(records: list[Record]) -> Curves:
    curves: Curves = {}
    for record in records:
        for name in [name for name in record if name not in ("updates", "epoch")]:
            updates, values = curves.setdefault(name, ([], []))
            updates.append(record["updates"])
            values.append(record[name])
    return curves


class RunLogger(Logger):
    def __init__(
        self, step: Step, state: TrainState, options: Options, feed: Feed, resumed: bool
    ) -> None:
        self.timer = Timer(state.device) if options.timing else None
        self.peaks_of_ranks: list[list[int]] = []  # before the latest step, if there are several
        self.validations: list[Record] = []
        self._feed, self._device = feed, state.device
        self._records: list[Record] = []
        self._whole: list[int] = []  # the validations that still have all their values
        self._epoch_timings: list[Summary] = []
        self._timed: dict[str, dict[str, int]] = {"interval": {}, "epoch": {}}

        sinks = options.log
        if options.progress:
            updates = int(devices.fetch(state.counters.updates).max())
            total = _expected_updates(step, options, feed, updates, resumed)
            sinks += (Progress(total, initial=updates),)
            if RankGroup().rank == 0:
                lines = [str(step), _parameters(state), *outline(state._skeleton)]
                lines += [f"Resuming after {updates:,} updates"] if resumed else []
                print(printable("\n".join(lines)), flush=True)
        super().__init__(sinks, options.log_every)

    def end_epoch(self) -> None:
        if self.timer:
            self._epoch_timings.append(self.timer.summary_since(self._timed["epoch"]))

    def validation(self, state: TrainState, scores: Record, result: Record, is_best: bool) -> None:
        """`result` is `scores` with the counts of updates and epochs."""
        for index in self._whole[not is_best :]:  # The first of them is the best.
            old = self.validations[index]
            self.validations[index] = {k: x for k, x in old.items() if _size(x) <= _MOST_VALUES}
        self._whole = [*self._whole[: not is_best], len(self.validations)]
        self.validations.append(result)
        members = len(state.rng) if state.rng.ndim > 1 else None
        step = int(state.counters.steps.max())
        place = {"step": step, "updates": result["updates"], "epoch": result["epoch"]}
        self.write({**place, **{f"validation/{k}": x for k, x in scalars(scores, members).items()}})

    def history(self, best: Record | None, counter: UpdateCounter, stopped: str) -> History:
        return History(
            records=self._records,
            validations=self.validations,
            best=best,
            updates=counter.updates,
            epochs=self._feed.epoch,
            skips=dict(counter.skips),
            stopped=stopped,
            timings=self.timer.summary() if self.timer else {},
            epoch_timings=self._epoch_timings,
        )

    def _extra_fields(self) -> Record:
        times = self.timer.summary_since(self._timed["interval"]) if self.timer else {}
        fields = {"epoch": self._feed.epoch, **{f"time/{n}": x["median"] for n, x in times.items()}}
        if self.peaks_of_ranks:
            most = map(max, peaks(self._device), *self.peaks_of_ranks)
            fields |= peak_fields(list(most), "_any_rank")
        return fields

    def _emit(self, record: Record) -> None:
        self._records.append(dict(record))
        super()._emit(record)


def _size(value: Any) -> int:
    value = list(value.values()) if isinstance(value, dict) else value
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 1


def _parameters(state: TrainState) -> str:
    skeleton = state._skeleton
    trained = [leaf.numel() for leaf in pytree.leaves(skeleton.layout.like)]
    frozen = sum(skeleton.buffers_like[name].numel() for name in skeleton.frozen)
    return (
        f"{skeleton.name} on {state.device}: {sum(trained):,} trained parameters in "
        f"{len(trained)} tensors, {frozen:,} frozen"
    )


def _expected_updates(
    step: Step, options: Options, feed: Feed, updates: int, resumed: bool
) -> int | None:
    counts = [] if options.max_updates is None else [options.max_updates]
    traits = stack_traits(step)
    if options.max_epochs is not None and not traits.composite and (batches := feed.length()):
        calls = traits.calls_per_update or 1
        steps = options.max_epochs * -(-batches // options.window)
        counts.append(-(-steps // calls) + (0 if resumed else updates))
    return min(counts, default=None)


class _Part(NamedTuple):
    text: str
    children: "_Parts" = ()


_Parts = tuple[tuple[str, _Part], ...]  # with their names


def outline(skeleton: Skeleton) -> list[str]:
    """As many levels as fit. Neighbours that are alike share a line.

    `repr(model)` has no limit, and runs the model's own code, which may read values that a
    skeleton lacks.
    """
    skeleton = skeleton.unsharded or skeleton
    if isinstance(skeleton, ModuleSkeleton):
        parts = _children(skeleton.root, frozenset())
    else:
        leaves = zip(skeleton.layout.names, pytree.leaves(skeleton.layout.like), strict=True)
        parts = tuple((name, _Part(f"shape {tuple(x.shape)}")) for name, x in leaves if name)
    lines = list(_lines(parts, 1))
    for depth in range(2, _MOST_LINES + 1):
        if not len(lines) < len(deeper := list(_lines(parts, depth))) <= _MOST_LINES:
            break
        lines = deeper
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [f"  and {len(lines) - _MOST_LINES + 1:,} more"]
    return lines


def _children(module: nn.Module, above: frozenset[int]) -> _Parts:
    above |= {id(module)}
    parts = []
    for name, child in module.named_children():
        if id(child) not in above:  # A module may hold one of its owners.
            count = sum(param.numel() for param in child.parameters())
            text = type(child).__name__ + (f", {count:,} parameters" if count else "")
            parts.append((name, _Part(text, _children(child, above))))
    return tuple(parts)


def _lines(parts: _Parts, depth: int, indent: str = "  ") -> Iterator[str]:
    for part, alike in itertools.groupby(parts, key=lambda named: named[1]):
        first, *others = (name for name, _ in alike)
        names = f"{first} to {others[-1]} ({len(others) + 1} alike)" if others else first
        yield f"{indent}{names}: {part.text}"
        if depth > 1:
            yield from _lines(part.children, depth - 1, indent + "  ")
