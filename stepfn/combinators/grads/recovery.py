"""`drop_nonfinite` and `split_on_oom`: going on after a microbatch has failed."""

import math

import attrs
import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.core.grads import empty_grads
from stepfn.core.split import count_examples, split_evenly
from stepfn.errors import CompositionError, check_flag
from stepfn.execution.accumulation import GradSum
from stepfn.metrics.rules import count_metric
from stepfn.tensors import ops, pytree


def drop_nonfinite(grads: GradFn) -> GradFn:
    """Leave out a microbatch whose loss or gradient is NaN or infinite, and keep the rest.

    The metric `dropped` counts them. Under a loss scale, `overflows` counts those whose loss was
    finite, and these still lower the scale. Evaluation drops nothing, so that its scores are
    those of all the data.

    Args:
        grads: The gradient function for one microbatch. The result goes inside `accumulate`.

    Examples:
        >>> grads = sf.accumulate(sf.drop_nonfinite(sf.grad(lambda w, x: (w * x).mean())), 3)
        >>> found = grads(grads.init(torch.zeros(())), torch.tensor([2.0, torch.nan, 4.0]))
        >>> found.mean(), found.metrics["dropped"]
        (tensor(3.), tensor(1))
    """
    return DropNonfinite(grads)


@attrs.frozen
class DropNonfinite(GradFn):
    inner: GradFn

    _rules = Rules(
        "drop_nonfinite",
        Level.MICROBATCH,
        harm="drop every microbatch if one is bad",
        once="the outer one would find nothing.\nKeep one.",
        instead="For a whole step, use skip_nonfinite(step).",
    )
    _traits = Traits(reads_grads=True, may_drop=True)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        grads = self.inner(state, batch)
        if not state.training:
            none = count_metric(torch.zeros_like(state.counters.steps))
            return grads._evolve(metrics={**grads._metrics, "dropped": none})
        kept, overflow = _verdict(grads)
        if (totals := state._scope.totals) is not None and not torch_private.tracing():
            place = state._scope.position.microbatch, state._scope.position.tags
            was_kept, was_overflow = totals.verdicts.get(place, (kept, overflow))
            kept, overflow = totals.verdicts[place] = kept & was_kept, overflow | was_overflow
        counts = {"dropped": count_metric(~kept)}
        if state.scaler is not None:
            counts["overflows"] = count_metric(overflow)
        grads = grads._only_if(kept)
        slots = grads._changed_slots(state)
        return grads._evolve(
            metrics={**grads._metrics, **counts},
            buffers=ops.select(kept, grads.buffers, state.buffers),
            extras=ops.select(kept, slots, {name: state._extras[name] for name in slots}),
        )


def _verdict(grads: Grads) -> tuple[Tensor, Tensor]:
    """Whether all is finite, and whether only the loss is."""
    kept = sound_loss = grads.total.isfinite()
    if grads._raw is not None:
        kept = kept & ((grads._factor == 0) | grads._norm().isfinite())
    return kept, sound_loss & ~kept


def split_on_oom(grads: GradFn, *, drop: bool = False) -> GradFn:
    """When memory runs out, halve the microbatch and add up the halves' gradients.

    It remembers the size that failed, and halves later microbatches of as many elements at once. So
    it is not pure: its random numbers, BatchNorm statistics and the metric `oom_retries` depend on
    the machine and on earlier calls.

    Args:
        grads: The gradient function for one microbatch.
        drop: Leave out an example that does not fit alone, and count it in `oom_dropped`.
            Evaluation never does, so that its scores are those of all the data.

    Raises:
        torch.OutOfMemoryError: From a call, if one example does not fit and cannot be dropped.

    Examples:
        >>> def loss_fn(w, x):
        ...     if len(x) > 2:
        ...         raise torch.OutOfMemoryError
        ...     return (w * x).mean()
        >>> grads = sf.split_on_oom(sf.grad(loss_fn))
        >>> grads(grads.init(torch.zeros(())), torch.tensor([1.0, 2.0, 3.0, 6.0])).mean()
        tensor(3.)
    """
    check_flag("drop", drop)
    return SplitOnOom(grads, drop=drop)


@attrs.frozen
class SplitOnOom(GradFn):
    inner: GradFn
    drop: bool = attrs.field(default=False, kw_only=True)
    # The fewest elements that have failed. That is a fact about the machine, so it is not state.
    _too_many: dict[tuple[int, bool], int] = attrs.field(init=False, factory=dict)

    _rules = Rules(
        "split_on_oom",
        Level.MICROBATCH,
        harm="repeat the work of all microbatches",
        once="the outer one would find nothing.\nKeep one.",
    )

    @property
    def _traits(self) -> Traits:
        # It reads the gradients, since a pass that fails must send nothing.
        return Traits(reads_grads=True, may_drop=self.drop, decides=True)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        key, whole = (state._skeleton.digest, state.training), state._scope.position
        too_many, failed, dropped = self._too_many.get(key, math.inf), [], 0
        examples = count_examples(batch) if whole.examples is None else whole.examples
        running, waiting = GradSum(state), [(batch, examples, whole.microbatch)]
        while waiting:
            part, size, path = waiting.pop()
            if size <= 1 or _elements(part) < too_many:
                given = running.state._at(microbatch=path, examples=size)
                if (grads := self._attempt(given, part, size)) is not None:
                    if path == whole.microbatch:
                        return _counted(grads, 0, 0)
                    running.add(grads)
                    del grads
                    continue
                failed.append(_elements(part))
            if size <= 1:
                dropped += 1
                running.add(empty_grads(running.state))
            else:
                halves = [
                    (*half, (*path, index)) for index, half in enumerate(split_evenly(part, 2))
                ]
                waiting += halves[::-1]
        if failed and not dropped:  # One monstrous example says nothing about other batches.
            self._too_many[key] = min(failed)
        return _counted(running.result(), len(failed), dropped)

    def _attempt(self, state: TrainState, batch: Batch, size: int) -> Grads | None:
        """`None` if memory ran out. The error is gone by then, and the tensors that it held."""
        try:
            return self.inner(state, batch)
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error) or (size <= 1 and not (self.drop and state.training)):
                raise
            return None

    def init_slots(self, state: TrainState) -> TrainState:
        if state.carry is not None:
            raise CompositionError(
                "split_on_oom() would give the carry of one half of a microbatch to the other "
                "half.\n"
                "Leave it out, and use smaller batches."
            )
        return state


def _elements(batch: Batch) -> int:
    return sum(leaf.numel() if torch.is_tensor(leaf) else 1 for leaf in pytree.leaves(batch))


def _is_out_of_memory(error: Exception) -> bool:
    on_cpu = "can't allocate memory" in str(error) or "not enough memory" in str(error)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or on_cpu


def _counted(grads: Grads, retries: int, dropped: int) -> Grads:
    numbers = {"oom_retries": retries, "oom_dropped": dropped}
    counts = {name: count_metric(grads.weight.new_full((), n)) for name, n in numbers.items()}
    return grads._evolve(metrics={**grads._metrics, **counts})
