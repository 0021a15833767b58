"""The trial that a few examples give the same gradient trimmed and apart as padded and together."""

from collections import Counter
from collections.abc import Hashable

from stepfn.core import GradFn, Grads, TrainState
from stepfn.core.layer import stack_traits
from stepfn.errors import warn
from stepfn.execution.parts import compare_splits
from stepfn.padding.masks import PaddedBatch, Trimmed
from stepfn.padding.widening import Widening
from stepfn.trial.compare import Verdict
from stepfn.trial.shortcut import Schedule, Shortcut

_MOST_EXAMPLES = 4
# Some models change their ways above a length, which is mostly a power of two. So a batch is tried
# if it is past another such power, or this much wider than any so far.
_WIDER = 1.25

_CAUSES = (
    "Either the model or the loss sees the padding (pass the mask to the model, and give padding "
    "the label -100), or the examples affect each other (as in BatchNorm or a router's loss), or "
    "the loss's weight is not what it divides by."
)


class Trimming(Shortcut):
    """What is known of trimming for one loss and one model, in training or in evaluation."""

    def __init__(self) -> None:
        super().__init__("trim_padding()", _tell)
        self.sorts = True  # unless a metric has other rows than one for each example
        self.widening = Widening()
        self._schedule = Schedule()
        self._widest = 0
        self._paddings: set[tuple[str, int]] = set()

    def allows(
        self, grads: GradFn, state: TrainState, batch: PaddedBatch, most_tokens: int
    ) -> bool:
        """Whether to trim this batch. The trial holds no more tokens than the step does.

        A new value in the padding may be a real label, and brings a trial on. A tensor that has
        passed with several values is not watched further.
        """
        if self.refusal is not None:
            return False
        counts = Counter(key for key, _ in self._paddings)
        found = {(key, value): row for key, value, row in batch.paddings() if counts[key] < 2}
        new = [row for padding, row in found.items() if padding not in self._paddings]
        step, next_power = state._rng_offset(), 1 << max(self._widest - 1, 0).bit_length()
        is_wider = batch.width > min(_WIDER * self._widest, next_power)
        has_padding = batch.lengths.sum(1).min() < batch.width
        if not has_padding or not (new or is_wider or self._schedule.is_due(step)):
            return True
        count = min(max(most_tokens // batch.width, 2), _MOST_EXAMPLES)
        shortest_first = batch.lengths.sum(1).argsort(kind="stable").tolist()
        # The shortest examples may have no label, and so show nothing.
        for order in (shortest_first, shortest_first[batch.size // 2 :]):
            rows = _sample(order, count, new if self._widest else [])
            verdict = self._try(grads, state, batch, rows, most_tokens)
            if not (verdict.obstacle and verdict.degenerate):
                break
        else:
            return False  # This batch cannot tell.
        if verdict.differing:
            self.refuse(f"without it {verdict}. {_CAUSES}")
        elif verdict.obstacle:
            self.refuse(
                f"it cannot be compared with the padded batch: {verdict.obstacle.rstrip('.')}."
            )
        self._schedule.note(step, verdict)
        self._widest = max(self._widest, batch.width)
        self._paddings.update(found)
        return self.refusal is None

    def _try(
        self,
        grads: GradFn,
        state: TrainState,
        batch: PaddedBatch,
        rows: list[int],
        most_tokens: int,
    ) -> Verdict:
        def run(given: TrainState, part: Trimmed) -> Grads:
            result = self.widening.run(grads, given, part)
            counts = [len(x.value) for x in result._metrics.values() if x.rule == "Concat"]
            if result.weight != 0 and any(count != len(part.rows) for count in counts):
                self.sorts = False
            return result

        whole = [Trimmed(batch, rows, batch.widths)]
        if len(rows) * batch.width > most_tokens:
            # Then one example shows the padding, and two short ones the split.
            pair = batch.trimmed(sorted(batch.lengths.sum(1).argsort()[:2].tolist()))
            whole = [Trimmed(batch, rows[:1], batch.widths)]
            whole += [pair] * (2 * sum(pair.widths) <= most_tokens)
        parts = [batch.trimmed([row]) for group in whole for row in group.rows]
        reads_grads = stack_traits(grads).reads_grads
        return compare_splits(run, state, whole, parts, reads_grads=reads_grads, strict=True)[0]


def trimming_for(owner: object, state: TrainState) -> Trimming:
    known: dict[Hashable, Trimming] = state._skeleton.trials.setdefault(owner, {})
    trimming = known.get(state.training) or known.setdefault(state.training, Trimming())
    if (ranks := state._scope.position.ranks) is not None and trimming not in ranks.shortcuts:
        ranks.shortcuts.append(trimming)
    return trimming


def _sample(order: list[int], count: int, first: list[int]) -> list[int]:
    """After the `first`, from the shortest example to the longest."""
    spread = [order[index * (len(order) - 1) // (count - 1)] for index in range(count)]
    return list(dict.fromkeys(first + spread))[:count]


def _tell(reason: str) -> None:
    warn(f"trim_padding() leaves the padding in, which costs speed, as {reason}")
