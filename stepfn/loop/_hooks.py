"""The user's functions, and when `fit` calls them."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from .._errors import ArgumentError, check_count, check_function
from .._state import TrainState

Hook = Callable[[TrainState, dict[str, Any]], object]
_EVENTS = ("epoch", "validation")


@attrs.frozen
class Every:
    when: int | str
    fn: Hook

    def is_due(self, event: int | str) -> bool:
        """`event` is a count of updates, or the name of one."""
        if isinstance(event, str) or isinstance(self.when, str):
            return event == self.when
        return event % self.when == 0


def every(when: int | str, fn: Hook) -> Every:
    """A hook for `fit` that runs after so many updates, each `"epoch"` or each `"validation"`.

    `fn(state, metrics)` runs on every rank. If it returns `True`, training stops.
    """
    if not isinstance(when, str):
        check_count("when", when)
    elif when not in _EVENTS:
        raise ArgumentError(
            f"when must be a count of updates, 'epoch' or 'validation', not {when!r}."
        )
    check_function("every", "fn", fn)
    return Every(when, fn)


def as_hooks(hooks: Hook | Every | Iterable[Hook | Every]) -> tuple[Every, ...]:
    """A plain function runs after every update."""
    found: Any = hooks if isinstance(hooks, Iterable) else [hooks]
    return tuple(hook if isinstance(hook, Every) else every(1, hook) for hook in found)


def call(hook: Every, state: TrainState, metrics: dict[str, Any]) -> bool:
    """Whether the hook asks to stop."""
    result = hook.fn(state, dict(metrics))
    if isinstance(result, TrainState):
        raise ArgumentError(
            "A hook returned a state, which fit() would not go on with. To change the state, use "
            "wrap(step, fn)."
        )
    is_flag = str(getattr(result, "dtype", "")).endswith("bool")  # a tensor's or NumPy's
    return result is True or (is_flag and bool(result))
