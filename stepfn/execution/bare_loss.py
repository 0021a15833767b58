"""The trial that parts of a batch give the whole, before those of a bare loss are merged.

A few examples are run together and in two halves. They are those that differ most in their padding,
and one of them may be from an earlier part, or from another rank.
"""

import glob
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core import Batch, GradFn, Grads, TrainState
from stepfn.core.focus import Focus
from stepfn.core.loss_scale import fixed_scale, new_scaler
from stepfn.core.split import count_elements, count_examples, take
from stepfn.errors import BatchError, LossError
from stepfn.execution.accumulation import Overlapped
from stepfn.execution.executor import STREAMED_BYTES, executor_of
from stepfn.execution.staged import gathers, sandbox_for, varied
from stepfn.model.skeleton import Buffers
from stepfn.tensors import ops, pytree
from stepfn.trial.compare import Attempt, Schedule, Verdict, Way, compare, is_suspended
from stepfn.trial.sandbox import Sandbox
from stepfn.trial.summary import GRADIENT, Summary

Context = Callable[[], AbstractContextManager[None]]

_MOST_EXAMPLES = 8
_MOST_LOOKS = 64  # at batches between trials, for padding that none has had so far
_MOST_SENT_BYTES = 2**20
_SMALL_BYTES = 2**20  # of a model that has room for two examples where it was given one
_IGNORED, _ZERO, _LENGTH = range(3)  # signs of padding, the surest first

_REMEDY = (
    "Tell stepfn what the loss divides by, such as mask.sum() or the number of labels. End the "
    "loss function with\n"
    "    return sf.Loss.from_mean(loss, weight=count)\n"
    "For a sum, write sf.Loss(loss, weight=count). For terms that divide by different counts, use "
    "with_totals(). If time is the batch's first dimension, make it the second. If the examples "
    "are meant to affect each other, as in a contrastive loss, use cached_grad(). If they may do "
    "so within each microbatch, as in MixUp, write the line above with the number of examples. A "
    "Loss is not checked."
)


class Padding:
    """Watches batches for examples that differ more than before in how full a tensor is."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._first: dict[Hashable, float] = {}
        self._looks = 0

    def news(self, step: int, batch: Batch, may_wait: bool = False) -> list[Hashable] | None:
        """The signs for a trial that is due, and `None` if none is."""
        if not self.schedule.is_due(step):
            self._looks += 1
            is_free = may_wait or all(map(ops.readable, pytree.tensors(batch)))
            if self._looks > _MOST_LOOKS or not is_free:
                return None
        spreads = {
            index: max(abs(gap - self._first.setdefault(index, gaps[0])) for gap in gaps)
            for index, gaps in _gaps(batch).items()
        }
        # Rounding hides a slight unevenness, so each power of four is news too.
        levels = int(max(spreads.values(), default=0)).bit_length() // 2
        uneven: list[Hashable] = [index for index, spread in spreads.items() if spread]
        uneven += [("level", level) for level in range(1, levels)]
        return uneven if self.schedule.is_due(step, uneven) else None


class Record:
    """What is known of one bare loss with one model, in training or in evaluation."""

    def __init__(self) -> None:
        self.padding = Padding(Schedule())
        self.example: Example | None = None  # from the first part
        self.tried_at: int | None = None
        self.density: float | None = None  # elements per example, of a batch that cannot be split


class Example(NamedTuple):
    form: str  # all of the batch but its rows
    rows: list[Tensor]


class Guess(NamedTuple):
    """A part whose weight was not given. Whoever merges it with another calls `check`."""

    grads: GradFn
    state: TrainState
    batch: Batch
    examples: int
    by_labels: bool
    moved: Buffers  # as the pass has left them
    contexts: tuple[Context, ...] = ()

    def within(self, context: Context) -> "Guess":
        return self._replace(contexts=(context, *self.contexts))

    def check(self) -> None:
        executor_of(self.state).trial(self._check)

    def _check(self) -> None:
        state = self.state
        # With a carry, each part is meant to depend on the one before.
        if state.carry is not None or is_suspended() or state._trained.spent:
            return
        record, step = self._record(), state._rng_offset()
        news = record.padding.news(step, self.batch, may_wait=step == record.tried_at)
        if record.density is not None:
            self._check_density(record)
        if news is None:
            return
        earlier, own = record.example, self._example()
        if earlier is None or own is None or earlier.form != own.form:
            record.example = own
        if own is not None and (ranks := state._scope.position.ranks) and not gathers(state):
            ranks.shortcuts.append(self)
        if self.examples > 1 or earlier is not None:  # One example alone waits for a second.
            verdict = self._try(earlier, own, record)
            record.padding.schedule.note(step, verdict, news)
            record.tried_at = step

    # Between ranks, as for a `Shortcut`. Each may have examples that are all equally full.

    @property
    def name(self) -> str:
        return "a bare loss"

    def offer(self) -> Example | None:
        own = self._example()
        if own is None or sum(x.nbytes for x in own.rows) > _MOST_SENT_BYTES:
            return None
        return own._replace(rows=[x.cpu() for x in own.rows])

    def hear(self, rank: int, offer: Any) -> None:
        own = self._example()
        assert own is not None
        theirs = offer._replace(rows=[x.to(self.state.device) for x in offer.rows])
        if self.examples == 1 or _gaps(theirs.rows) != _gaps(own.rows):
            self._try(theirs, own, self._record())

    def _record(self) -> Record:
        records: dict[Any, Record] = self.state._skeleton.trials.setdefault(self.grads, {})
        key = self.state.training, self.by_labels
        return records.get(key) or records.setdefault(key, Record())

    def _example(self) -> Example | None:
        """A copy of the first, if the batch is plain enough to be joined with another's."""
        rows = [x for x in pytree.leaves(self.batch) if _has_rows(x)]
        if not rows or any(len(x) != self.examples for x in rows):
            return None
        form = [(x.shape[1:], x.dtype) if _has_rows(x) else x for x in pytree.leaves(self.batch)]
        return Example(repr(form), [x[:1].detach().clone() for x in rows])

    def _with(self, other: Example | None, own: Example | None) -> Batch:
        """The batch with one more example. If that does not fit, a single one is taken twice."""
        if other is None or own is None or other.form != own.form:
            other = own if self.examples == 1 else None
        if other is None:
            return self.batch
        rows = iter(other.rows)
        return pytree.map_leaves(
            lambda x: torch.cat([x, next(rows).to(x.device)]) if _has_rows(x) else x, self.batch
        )

    def _try(self, other: Example | None, own: Example | None, record: Record) -> Verdict:
        try:
            verdict = self._halved(pool := self._with(other, own))
            # A loss may read its task from the first example, so that parts cannot be joined.
            if verdict.differing and other is not None and self._depends_on_order(pool):
                verdict = self._halved(self._with(None, own))
        except BatchError as error:
            if self.examples > 1 and not self.by_labels and record.density is None:
                record.density = count_elements(self.batch) / self.examples
            return Verdict(obstacle=str(error))
        if verdict.differing and not (self._is_excused(verdict) or self._is_time_first()):
            by = "its number of labels" if self.by_labels else "its number of examples"
            raise LossError(
                f"The loss is a plain scalar, so each microbatch is weighted by {by}. But two "
                f"microbatches then give a different result from the whole batch: {verdict}.\n"
                f"{_REMEDY}"
            )
        return verdict

    def _rows(self, pool: Batch) -> list[int]:
        if len(rows := _telling_rows(pool, min(max(self.examples, 2), _MOST_EXAMPLES))) < 2:
            raise BatchError("It has one example.")
        return rows

    def _halved(self, pool: Batch, prepare: Callable[[Batch], Batch] = lambda x: x) -> Verdict:
        rows = self._rows(pool)

        def compare(whole: list[list[int]], parts: list[list[int]]) -> Verdict:
            return self._compare(*[[prepare(take(pool, x)) for x in own] for own in (whole, parts)])

        verdict = compare([rows], [rows[: len(rows) // 2], rows[len(rows) // 2 :]])
        if verdict.obstacle and not verdict.degenerate and self.examples > 1:
            # The loss may serve batches of one size only. Two such then trade halves.
            a, b, half = [rows[0]] * self.examples, [rows[-1]] * self.examples, self.examples // 2
            return compare([a[:half] + b[half:], a[half:] + b[:half]], [a, b])
        return verdict

    def _depends_on_order(self, pool: Batch) -> bool:
        last = count_examples(pool) - 1  # the one that was joined
        rows = [row for row in self._rows(pool) if row != last]
        verdict = self._compare([take(pool, [*rows, last])], [take(pool, [last, *rows])])
        return bool(verdict.differing)

    def _compare(self, whole: list[Batch], parts: list[Batch]) -> Verdict:
        state, layout = self.state, self.state._skeleton.layout
        size = layout.bytes + sum(x.nbytes for x in pytree.tensors(state.buffers))
        if self.examples > 1 or size <= _SMALL_BYTES:
            return self._on(state, whole, parts)
        # Two examples may not fit with a whole tape.
        verdict = self._on(state._within(training=False), whole, parts)
        if verdict.differing or self.by_labels or not state.training or gathers(state):
            return verdict
        # In bf16 the loss alone shows little, and the tape from the last parameter on is short.
        last = (glob.escape(layout.names[-1]),)
        closer = self._on(Focus(state, last).state, whole, parts)
        return verdict if closer.obstacle else closer

    def _on(self, state: TrainState, whole: list[Batch], parts: list[Batch]) -> Verdict:
        buffers: list[Buffers] = []

        def run(given: TrainState, batch: Batch) -> Grads:
            grads = self._run(given, batch)
            if len(buffers) < len(whole) + len(parts):  # in the first attempt
                buffers.append(grads.buffers)
            return grads

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about batches that the user never made.
            verdict, sandbox = compare_splits(run, state, whole, parts)
        # What `_fixed_statistics` has not reached.
        if sandbox.normalises_by_batch or any(_changed(x, buffers[0]) for x in buffers):
            return Verdict()
        return verdict

    def _is_excused(self, verdict: Verdict) -> bool:
        """A backward pass that clips or normalises works on each part, as in a plain loop."""

        def run(given: TrainState, scale: float) -> Grads:
            return self._run(
                given._evolve(scaler=new_scaler(fixed_scale(scale), given.device)), few
            )

        if "the loss" in verdict.differing:
            return False
        few = take(self.batch, slice(min(self.examples, _MOST_EXAMPLES)))
        return bool(compare_splits(run, self.state, [1.0], [4.0])[0].differing)

    def _is_time_first(self) -> bool:
        """Labels count rightly in such a batch too, so long as nothing cuts it."""

        def swapped(batch: Batch) -> Batch:
            return pytree.map_tensors(
                lambda x: x.transpose(0, 1).contiguous() if x.ndim > 1 else x, batch
            )

        if not self.by_labels or self.state._scope.position.examples is not None:
            return False
        try:
            verdict = self._halved(swapped(self.batch), swapped)
        except BatchError:
            return False
        return not (verdict.differing or verdict.obstacle)

    def _check_density(self, record: Record) -> None:
        if count_elements(self.batch) / self.examples != record.density:
            raise LossError(
                "The loss is a plain scalar, so each microbatch is weighted by the rows of its "
                "first tensor. But the batches are ragged, and cannot be split to check that. "
                + _REMEDY
            )

    def _run(self, state: TrainState, batch: Batch) -> Grads:
        grads: Any = self.grads
        if state._skeleton is not self.state._skeleton:
            grads = attrs.evolve(grads, wrt=state._skeleton.wrt)
        with _fixed_statistics(self.state, self.moved), ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            # As the real pass has counted: a compiled one may have missed a cross-entropy.
            result: Grads = grads(state._at(by_examples=not self.by_labels), batch)
        return result


@contextmanager
def _fixed_statistics(state: TrainState, moved: Buffers) -> Iterator[None]:
    """Statistics of the batch are each part's own, as in a plain loop, and no fault of the loss."""
    root = getattr(state._skeleton, "root", torch.nn.Module())
    owners = {name.rpartition(".")[0] for name in _changed(moved, state.buffers)}
    fixed = [
        (module, dict(vars(module)))
        for name, module in root.named_modules()
        if name in owners or torch_private.mixes_examples(module)
    ]
    try:
        for module, _ in fixed:
            vars(module).update(training=False, train=lambda mode=True, own=module: own)
            if torch_private.mixes_examples(module):  # It keeps no statistics.
                dtype = state._skeleton.layout.dtypes[0]
                ones = torch.ones(module.num_features, dtype=dtype, device=state.device)
                vars(module).update(running_mean=ones * 0, running_var=ones)
        yield
    finally:
        for module, before in fixed:
            vars(module).clear()
            vars(module).update(before)


def _changed(new: Buffers, old: Buffers) -> list[str]:
    return [name for name, x in new.items() if x is not old[name] and not torch.equal(x, old[name])]


def _has_rows(leaf: object) -> bool:
    is_dense = type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested
    return is_dense and isinstance(leaf, Tensor) and leaf.ndim > 0 and len(leaf) > 0


def _gaps(batch: Batch) -> dict[tuple[int, int], list[float]]:
    """For each sign of padding and each tensor, how much of each row has it."""
    found = {}
    for index, x in enumerate(filter(_has_rows, pytree.leaves(batch))):
        if x.is_floating_point() or x.is_complex():
            found[_ZERO, index] = ((x == 0) | (x != x)).reshape(len(x), -1).sum(1).tolist()
            continue
        rows = x.long().reshape(len(x), -1)
        is_segmentation = x.ndim == 3 and rows.max() == 255
        found[_IGNORED, index] = (rows == 255 if is_segmentation else rows < 0).sum(1).tolist()
        if x.ndim == 1:
            found[_LENGTH, index] = (-rows[:, 0]).tolist()
        else:
            found[_ZERO, index] = (rows == 0).sum(1).tolist()
    return found


def _telling_rows(batch: Batch, count: int) -> list[int]:
    """From the fullest example to the emptiest, by the tensor in which they differ most."""
    size = count_examples(batch)
    found = sorted((sign, min(x) - max(x), x) for (sign, _), x in _gaps(batch).items())
    columns = [gaps for _, _, gaps in found if len(gaps) == size]
    order = sorted(range(size), key=lambda row: [gaps[row] for gaps in columns])
    return order if size <= count else order[: count // 2] + order[size - (count + 1) // 2 :]


Run = Callable[[TrainState, Batch], Grads]

# Random numbers are fixed at the first of these that leaves something to learn, as under masking.
_QUANTILES = 0.6, 0.03, 0.97
_MOST_SCALE = 1024.0  # A first loss scale overflows on purpose.


def compare_splits(
    run: Run,
    state: TrainState,
    whole: Iterable[Batch],
    parts: Iterable[Batch],
    *,
    reads_grads: bool = False,
    strict: bool = False,
) -> tuple[Verdict, Sandbox]:
    """If `strict`, chance excuses no difference."""
    if (totals := state._scope.totals) is not None:
        state = state._within(totals=totals._replace(verdicts={}))
    if (scaler := state.scaler) is not None:
        state = state._evolve(
            scaler=attrs.evolve(scaler, scale=scaler.scale.clamp(max=_MOST_SCALE))
        )
    state = state._within(executor=None, differentiated=False)._at(examples=None, last=False)

    def way(batches: Iterable[Batch], sandbox: Sandbox) -> Way:
        def summarise(attempt: Attempt) -> Summary:
            summary, total, weight, means = Summary(state._skeleton.layout), 0.0, 0.0, []
            given = _into(summary, varied(state, attempt), reads_grads)
            for batch in batches:
                with torch.no_grad(), sandbox.watching():
                    grads = run(given, batch)
                summary.add_gradient(grads._raw, grads._used, grads._factor)
                total, weight = total + grads.total.item(), weight + grads.weight.item()
                means.append(grads.total.item() / (grads.weight.item() or 1))
                del grads
            summary.divide(weight)
            summary.add_number("the loss", total / (weight or 1), rounding=max(map(abs, means)))
            summary.add_number("the weight", weight)
            summary.void = not weight
            # Where all examples have one loss, as at DPO's start, no weighting can be wrong.
            summary.degenerate = len(means) > 1 and len(set(means)) == 1
            summary.of_all_ranks(state._skeleton.layout, state.device)
            return summary.judge(GRADIENT).judge("the loss")

        return summarise

    for quantile in _QUANTILES:
        sandbox = sandbox_for(state, quantile)
        verdict = compare(
            way(whole, sandbox), way(parts, sandbox), sandbox, state.device, not strict
        )
        if not (verdict.obstacle and sandbox.has_drawn):
            break
    return verdict, sandbox


def _into(summary: Summary, state: TrainState, reads_grads: bool) -> TrainState:
    """A large gradient goes there as it is made, and none goes where the call's own do."""
    layout, backprop = state._skeleton.layout, state._scope.backprop
    if backprop is not None and not isinstance(backprop, Overlapped):
        return state._within(backprop=backprop.into(summary))
    streams = layout.bytes >= STREAMED_BYTES and not (reads_grads or layout.shard_spec)
    return state._within(backprop=Overlapped(summary) if streams else None)
