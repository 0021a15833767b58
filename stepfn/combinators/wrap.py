"""`wrap`: a user's own combinator."""

from collections.abc import Callable
from typing import Any, overload

import attrs
import torch

from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, GradFn, Layer, Metrics, Step, name_of, require_step
from stepfn.core.state import TrainState, missing_slot
from stepfn.errors import CompositionError, check_function
from stepfn.metrics.aggregate import publish
from stepfn.metrics.rules import Concat, Max, Mean, Sum, as_metric_values
from stepfn.tensors import prng, pytree
from stepfn.tensors.sharding import full_tensor

Init = Callable[[TrainState], TrainState]


@overload
def wrap(
    inner: GradFn, fn: Callable[[GradFn, TrainState, Batch], Grads], init: Init | None = None
) -> GradFn: ...


@overload
def wrap(
    inner: Step,
    fn: Callable[[Step, TrainState, Batch], tuple[TrainState, Metrics]],
    init: Init | None = None,
) -> Step: ...


def wrap(inner: GradFn | Step, fn: Callable[..., Any], init: Init | None = None) -> GradFn | Step:
    """A combinator that runs `fn(inner, state, batch)` and returns what `inner` would.

    `init(state) -> state` adds the slots that `fn` needs, with `state.with_extra`. The incoming
    state stays valid until `fn` returns, under donation too.
    """
    check_function("wrap", "fn", fn)
    if init is not None:
        check_function("wrap", "init", init)
    if isinstance(inner, GradFn):
        return WrappedGradFn(inner, fn, init)
    require_step(inner, "wrap")
    return WrappedStep(inner, fn, init)


@attrs.frozen(repr=False, eq=False, slots=False)
class Wrapped(Layer[Any]):
    inner: Layer[Any]
    fn: Callable[..., Any]
    init_fn: Init | None

    _name = "wrap"

    def _call(self, state: TrainState, batch: Batch) -> Any:
        try:
            return self.fn(self.inner, state.within(examples=None), batch)
        except KeyError as error:
            slot = error.args[0] if error.args else None
            if slot not in state.extras and slot in self._add_slots(state).extras:
                raise missing_slot(slot) from error
            raise

    def _setup(self, state: TrainState) -> TrainState:
        return self._add_slots(self.inner._setup(state))

    def _add_slots(self, state: TrainState) -> TrainState:
        if self.init_fn is None:
            return state
        with prng.borrow(state, "init"):
            result = self.init_fn(state)
        if not isinstance(result, TrainState):
            raise self._misreturned(self.init_fn, result, "a state, as state.with_extra() does")
        return result

    def _misreturned(self, function: object, result: object, wanted: str) -> CompositionError:
        return CompositionError(
            f"{name_of(function)}(), given to wrap(), returned {pytree.summary(result)}.\n"
            f"Return {wanted}."
        )

    def _arguments(self) -> list[str]:
        return [name_of(self.fn)] + ([f"init={name_of(self.init_fn)}"] if self.init_fn else [])

    def _user_code(self) -> list[Any]:
        return [self.fn]


class WrappedGradFn(Wrapped, GradFn):
    def _run(self, state: TrainState, batch: Batch) -> Grads:
        grads = self._call(state, batch)
        if not isinstance(grads, Grads):
            raise self._misreturned(self.fn, grads, "Grads, as the gradient function inside does")
        if grads.edited():
            raise CompositionError(
                f"{name_of(self.fn)}() wrote to grads.sums, which does not change the gradients.\n"
                "Return grads.replace(sums=...)."
            )
        return grads.evolve(lent=[])


class WrappedStep(Wrapped, Step):
    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        result = self._call(state.within(donated=False), batch)
        if not (
            isinstance(result, tuple)
            and len(result) == 2
            and isinstance(result[0], TrainState)
            and isinstance(result[1], dict)
        ):
            raise self._misreturned(self.fn, result, "(state, metrics), as the step inside does")
        new, metrics = result
        if (
            state.skeleton.shards or state.skeleton.layout.shard_spec
        ):  # A DTensor reads as one part.
            metrics = {name: full_tensor(value) for name, value in metrics.items()}
        ruled = {name: x for name, x in metrics.items() if isinstance(x, (Sum, Mean, Max, Concat))}
        if ruled:
            parts = as_metric_values(ruled, torch.ones_like(state.counters.steps))
            metrics = {**metrics, **publish(parts, state.scope)}
        return new.evolve(scope=state.scope), metrics
