"""`wrap`: a user's own combinator."""

from collections.abc import Callable
from typing import Any, overload

import attrs

from stepfn.core import Batch, GradFn, Grads, Metrics, Rules, Step, TrainState
from stepfn.core.layer import AT_INIT, Layer
from stepfn.errors import check_function
from stepfn.printing import name_of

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
    """Make a combinator of a function, around a step or a gradient function.

    Args:
        inner: The step or the gradient function.
        fn: `fn(inner, state, batch)` returns what `inner` would. The incoming state stays valid
            until it returns, under donation too.
        init: `init(state)` returns the first state with the slots that `fn` needs, added by
            `state.with_extra`.

    Raises:
        CompositionError: From a call, if `fn` returns something else.

    Examples:
        >>> grads = sf.wrap(sf.grad(torch.mul), lambda inner, state, x: inner(state, 2 * x))
        >>> grads(grads.init(torch.zeros(())), torch.tensor(3.0)).mean()
        tensor(6.)
    """
    check_function("wrap", "fn", fn)
    if init is not None:
        check_function("wrap", "init", init)
    return (WrappedGradFn if isinstance(inner, GradFn) else WrappedStep)(inner, fn, init=init)


@attrs.frozen(slots=False)
class Wrapped(Layer[Any]):
    inner: Layer[Any]
    fn: Callable[..., Any]
    init_fn: Init | None = attrs.field(default=None, kw_only=True, alias="init", metadata=AT_INIT)

    _rules = Rules("wrap", by_user=True)

    def __call__(self, state: TrainState, batch: Batch) -> Any:
        return self.fn(self.inner, state, batch)

    def init_slots(self, state: TrainState) -> TrainState:
        return state if self.init_fn is None else self.init_fn(state)

    def _author(self, method: str) -> str:
        return f"{name_of(self.fn if method == '__call__' else self.init_fn)}(), given to wrap(),"


class WrappedGradFn(Wrapped, GradFn):
    pass


class WrappedStep(Wrapped, Step):
    pass
