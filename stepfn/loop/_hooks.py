"""The user's functions, and when `fit` calls them."""

from collections.abc import Callable, Iterable, Set
from typing import Any

import attrs

from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose
from stepfn.core import TrainState
from stepfn.errors import ArgumentError, check_count, check_function

Hook = Callable[[TrainState, dict[str, Any]], object]
_EVENTS = ("epoch", "before_validation", "validation")


@attrs.frozen
class Every:
    when: int | str
    fn: Hook


def every(when: int | str, fn: Hook) -> Every:
    """A hook for `fit` that does not run after each update.

    Args:
        when: A count of updates, `"epoch"`, `"before_validation"` or `"validation"`.
        fn: `fn(state, metrics)`, which after a validation gets its result. It runs on each rank
            that has it. If it returns `True`, all ranks stop.

    Examples:
        >>> step, data = sf.make_step(torch.mul, optim.sgd(1.0)), [torch.tensor(1.0)]
        >>> hook = loop.every(2, lambda state, metrics: print(state.params))
        >>> state = step.init(torch.zeros(()))
        >>> _ = sf.fit(step, state, data, max_epochs=3, hooks=hook, progress=False)
        tensor(-2.)
    """
    if not isinstance(when, str):
        check_count("when", when)
        when = int(when)
    elif when not in _EVENTS:
        raise ArgumentError(
            "when must be a count of updates, 'epoch', 'before_validation' or 'validation', not "
            f"{when!r}."
        )
    check_function("every", "fn", fn)
    return Every(when, fn)


def as_hooks(hooks: Hook | Every | Iterable[Hook | Every]) -> tuple[Every, ...]:
    """A plain function runs after every update."""
    found: Any = hooks if isinstance(hooks, Iterable) else [hooks]
    return tuple(hook if isinstance(hook, Every) else every(1, hook) for hook in found)


class Hooks:
    """This rank's hooks. The ranks vote on stopping whenever a hook is due on any of them."""

    def __init__(self, own: tuple[Every, ...], group: RankGroup) -> None:
        self._own, self._group = own, group
        of_each = group.gather({hook.when for hook in own}, Purpose.START)
        self.events: set[int | str] = set().union(*of_each)

    def call(self, events: Set[int | str], state: TrainState, metrics: dict[str, Any]) -> bool:
        """Whether a hook for these periods or events, on any rank, asks to stop."""
        if self.events.isdisjoint(events):
            return False
        wishes = [_call(hook, state, metrics) for hook in self._own if hook.when in events]
        return bool(self._group.add(Purpose.HOOKS, any(wishes))[0])


def _call(hook: Every, state: TrainState, metrics: dict[str, Any]) -> bool:
    """Whether the hook asks to stop."""
    result = hook.fn(state, dict(metrics))
    if isinstance(result, TrainState):
        raise ArgumentError(
            "A hook returned a state, which fit() would not go on with. To change the state, use "
            "wrap(step, fn)."
        )
    is_flag = str(getattr(result, "dtype", "")).endswith("bool")  # a tensor's or NumPy's
    return result is True or (is_flag and bool(result))
