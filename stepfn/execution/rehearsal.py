"""Calling a step as it is written, for the trial of a bare loss where the real call can make none.

That is so in one graph, under `vmap` and on a lazy device. And only `evaluate` knows whether the
results of an evaluation step are merged.
"""

from collections.abc import Hashable

from stepfn.compat import devices, torch_private
from stepfn.core import Batch, Step, TrainState
from stepfn.core.batch import Microbatches, map_batch
from stepfn.core.layer import layers, stack_traits
from stepfn.errors import LossError
from stepfn.execution.bare_loss import Padding
from stepfn.execution.executor import executor_of
from stepfn.tensors import prng
from stepfn.trial.compare import Schedule, Verdict, is_suspended

_MOST_BYTES = 2**25  # of parameters that are fetched from a lazy device


class Rehearsal:
    """For one step and one model. With `merged`, the results of its calls are."""

    def __init__(self, step: Step, merged: bool) -> None:
        traits = stack_traits(step)
        self._merged, self._training = merged, not traits.evaluates
        self._merges = merged or traits.merges
        self._is_needed = traits.ranks() is None  # Ranks are never one graph, and always merge.
        # Calls of one example each can be tried only from the second on.
        second = [1] * (merged or traits.calls_per_update is not None)
        self._padding = Padding(Schedule([*second, 16, 256, 4096, 65536]))
        self._news: list[Hashable] | None = None

    def is_due(self, state: TrainState, batch: Batch) -> bool:
        if not (self._is_needed and (self._merges or isinstance(batch, Microbatches))):
            return False
        if torch_private.tracing() or is_suspended():
            return False
        if self._news is None:
            self._news = self._padding.news(state._rng_offset(), batch)
        return self._news is not None

    def run(self, step: Step, state: TrainState, batch: Batch) -> None:
        """Any error but the trial's is for the real call to raise, if it has that error too."""
        self._is_needed = not gives_weights(step, state, self._training)
        if self._is_needed and (
            state._skeleton.layout.bytes <= _MOST_BYTES or executor_of(state).concrete
        ):
            given = state._fetched()._within(executor=None, donate=False)
            batch = map_batch(batch, devices.fetch)
            try:
                with prng.LOCK, prng.host_generators(0), prng.device_generator(given.device, 0):
                    step(given._at(merged=self._merged), batch)
            except Exception as error:
                if isinstance(error, LossError):
                    raise
        self.note(state)

    def note(self, state: TrainState) -> None:
        """Hear that this call runs the step's Python."""
        self._padding.schedule.note(state._rng_offset(), Verdict(), self._news or ())
        self._news = None

    def run_if_due(self, step: Step, state: TrainState, batch: Batch) -> None:
        if self.is_due(state, batch):
            self.run(step, state, batch)


def gives_weights(step: Step, state: TrainState, training: bool) -> bool:
    """Whether each loss of the step has been seen to return a `Loss`."""
    losses = [x for x in layers(step) if hasattr(x, "wants_context")]
    known = [state._skeleton.audited.get(loss, {}).items() for loss in losses]
    return all(any(x.gives_weight for key, x in own if key[1] == training) for own in known)


def rehearsal_for(step: Step, state: TrainState, merged: bool = False) -> Rehearsal:
    known: dict[bool, Rehearsal] = state._skeleton.trials.setdefault(step, {})
    return known.get(merged) or known.setdefault(merged, Rehearsal(step, merged))
