"""Making a stack cut its batch at chosen places, while each example keeps its random numbers."""

from collections.abc import Callable
from typing import Any

import attrs

from stepfn.combinators.grads.accumulate import Accumulate, accumulate
from stepfn.combinators.grads.all_reduce import AllReduce
from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.combinators.grads.clip_per_example import ClipPerExample
from stepfn.combinators.grads.grad import Grad
from stepfn.combinators.wrap import wrap
from stepfn.core import Batch, GradFn, Grads, TrainState
from stepfn.core.batch import batch_tensors
from stepfn.core.layer import find, rebuilt
from stepfn.core.split import count_examples, take
from stepfn.testing._case import own
from stepfn.testing._compare import Exempt, Inconclusive, differ, largest, leaves
from stepfn.testing._noise import Noise
from stepfn.testing._strategies import split_at


class Splitter:
    """Runs a stack in microbatches. `noisy` says that it calls torch's samplers."""

    def __init__(self, cuts: tuple[int, ...], noisy: bool, tolerance: float) -> None:
        self._cuts, self._noisy, self._tolerance = cuts, noisy, tolerance
        self.parts: list[Grads] = []
        self.shares_noise = False  # whether all parts were given some of the same random numbers

    def __call__(self, grads: GradFn, state: TrainState, batch: Batch) -> Grads:
        if find(grads, CachedGrad) is not None:
            cutting: GradFn = rebuilt(grads, self._for_cache)
            return cutting(state, own(batch))
        return _wrapped_where_it_splits(grads, self._cut)(state, own(batch))

    def _for_cache(self, layer: Any) -> Any:
        return wrap(layer, self._cut_for_cache) if isinstance(layer, CachedGrad) else layer

    def _cut_for_cache(self, inner: GradFn, state: TrainState, batch: Batch) -> Grads:
        if self._noisy:
            raise Inconclusive("random numbers cannot be fixed for each example in cached_grad()")
        return inner(state, split_at(batch, self._cuts))

    def _cut(self, inner: GradFn, state: TrainState, batch: Batch) -> Grads:
        noise, size, done = Noise(), count_examples(batch), 0
        if self._noisy:
            with noise.recording():
                whole = inner(state, own(batch))

        def on_part(inner: GradFn, state: TrainState, part: Batch) -> Grads:
            nonlocal done
            rows = range(done, done := done + count_examples(part))
            with (noise if rows else Noise()).replaying(rows, size):
                self.parts.append(inner(state, part))
            return self.parts[-1]

        result = accumulate(wrap(inner, on_part))(state, split_at(own(batch), self._cuts))
        if noise and any(0 < cut < size for cut in self._cuts):
            self._require_any_order(lambda given: inner(state, given), batch, noise, whole)
            self.shares_noise |= not noise.is_per_example
        return result

    def _require_any_order(
        self, run: Callable[[Batch], Grads], batch: Batch, noise: Noise, whole: Grads
    ) -> None:
        """A row of noise is an example's own only if the two can be moved together.

        That is not so for stratified timesteps, or for a shuffle by `rand(n).argsort()`.
        """
        size = count_examples(batch)
        moved = take(batch, order := [*range(1, size), 0])
        if not differ(leaves("", batch_tensors(moved)), leaves("", batch_tensors(batch))):
            raise Exempt("the loss has random numbers, and the examples are all alike")
        with noise.replaying(order, size):
            again = run(own(moved))
        found, wanted = (leaves("", (x.total, x.sums)) for x in (again, whole))
        if differ(found, wanted, self._tolerance / 10, largest(leaves("", whole.sums))):
            raise Inconclusive("an example's random numbers depend on its place in the batch")


def _wrapped_where_it_splits(
    grads: GradFn, fn: Callable[[GradFn, TrainState, Batch], Grads]
) -> GradFn:
    """Where the stack can split a batch; or else, next to the loss."""

    def change(layer: Any) -> Any:
        if not isinstance(layer, place):
            return layer
        if place is Grad:
            return wrap(layer, fn)
        inner = wrap(layer.inner, fn)
        return inner if place is Accumulate else attrs.evolve(layer, inner=inner)

    place: Any = next(cls for cls in (Accumulate, AllReduce, Grad) if find(grads, cls))
    if place is Grad and find(grads, ClipPerExample) is not None:
        return grads
    changed: GradFn = rebuilt(grads, change)
    return changed
