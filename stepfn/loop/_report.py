"""All that a run tells: its banner, its logs, its timings and its history."""

from stepfn.comm.group import RankGroup
from stepfn.core import Step, TrainState
from stepfn.core.layer import stack_traits
from stepfn.loop import _memory
from stepfn.loop._data_iterator import DataIterator
from stepfn.loop._history import History
from stepfn.loop._logger import Logger, Record
from stepfn.loop._options import Options
from stepfn.loop._outline import outline
from stepfn.loop._progress import Progress
from stepfn.loop._timer import Summary, Timer
from stepfn.loop._update_counter import UpdateCounter
from stepfn.loop._validation import scalars
from stepfn.tensors import pytree


class Report:
    def __init__(
        self,
        step: Step,
        state: TrainState,
        options: Options,
        feed: DataIterator,
        updates: int,
        resumed: bool,
    ) -> None:
        self.timer = Timer(state.device) if options.timing else None
        self.peaks_of_ranks: list[list[int]] = []  # before the latest step, if there are several
        self._feed, self._device = feed, state.device
        self._records: list[Record] = []
        self._validations: list[Record] = []
        self._epoch_timings: list[Summary] = []
        self._timed: dict[str, dict[str, int]] = {"interval": {}, "epoch": {}}

        sinks = options.sinks
        if options.progress:
            sinks += (
                Progress(_expected_updates(step, options, feed, updates, resumed), initial=updates),
            )
            if RankGroup().rank == 0:
                lines = [str(step), _parameters(state), *outline(state.skeleton)]
                lines += [f"Resuming after {updates:,} updates"] if resumed else []
                print("\n".join(lines), flush=True)
        self._logger = Logger(sinks, options.log_every)
        self._logger.extra_fields, self._logger.watchers = self._extra, (self._records.append,)
        self.step = self._logger

    def __enter__(self) -> None:
        self._logger.__enter__()

    def __exit__(self, *error: object) -> None:
        try:
            self._logger.__exit__(*error)
        finally:
            self._logger.extra_fields = dict  # or a cycle would keep the state alive

    @property
    def has_validated(self) -> bool:
        return bool(self._validations)

    def no_step(self) -> None:
        if self.timer:
            self.timer.discard_block()

    def end_epoch(self) -> None:
        if self.timer:
            self._epoch_timings.append(self.timer.summary_since(self._timed["epoch"]))

    def validation(self, scores: Record, result: Record, steps: int) -> None:
        """`result` is `scores` with the counts of updates and epochs."""
        self._validations.append(result)
        place = {"step": steps, "updates": result["updates"], "epoch": result["epoch"]}
        self._logger.write({**place, **{f"validation/{k}": x for k, x in scalars(scores).items()}})

    def history(self, best: Record | None, counter: UpdateCounter, stopped: str) -> History:
        return History(
            records=self._records,
            validations=self._validations,
            best=best,
            updates=counter.updates,
            epochs=self._feed.epoch,
            skips=dict(counter.skips),
            stopped=stopped,
            timings=self.timer.summary() if self.timer else {},
            epoch_timings=self._epoch_timings,
        )

    def _extra(self) -> Record:
        times = self.timer.summary_since(self._timed["interval"]) if self.timer else {}
        fields = {"epoch": self._feed.epoch, **{f"time/{n}": x["median"] for n, x in times.items()}}
        if self.peaks_of_ranks:
            fields |= _memory.of_any_rank([*self.peaks_of_ranks, _memory.peaks(self._device)])
        return fields


def _parameters(state: TrainState) -> str:
    skeleton = state.skeleton
    trained = [leaf.numel() for leaf in pytree.leaves(skeleton.layout.like)]
    frozen = sum(skeleton.buffers_like[name].numel() for name in skeleton.frozen)
    return (
        f"{skeleton.name} on {state.device}: {sum(trained):,} trained parameters in "
        f"{len(trained)} tensors, {frozen:,} frozen"
    )


def _expected_updates(
    step: Step, options: Options, feed: DataIterator, updates: int, resumed: bool
) -> int | None:
    counts = [] if options.max_updates is None else [options.max_updates]
    traits = stack_traits(step)
    if options.max_epochs is not None and not traits.composite and (batches := feed.length()):
        calls = traits.calls_per_update or 1
        steps = options.max_epochs * -(-batches // options.window)
        counts.append(-(-steps // calls) + (0 if resumed else updates))
    return min(counts, default=None)
