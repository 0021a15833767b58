"""What `fit` is asked for, once it is checked: its options, its step, and the user's hooks."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs

from stepfn.checkpoint.files import as_path
from stepfn.combinators.grads.accumulate import Accumulate, TrimPadding
from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.combinators.grads.recovery import DropNonfinite
from stepfn.combinators.grads.with_totals import WithTotals
from stepfn.combinators.steps.optimize import Optimize
from stepfn.combinators.steps.vmap import Vmap
from stepfn.core import TrainState
from stepfn.core.layer import find, is_users, layers, rules_of, sketch, stack_traits
from stepfn.errors import (
    ArgumentError,
    CompositionError,
    check_count,
    check_flag,
    check_function,
    check_number,
)
from stepfn.loop._logger import RecordSink, as_sinks
from stepfn.loop._validation import Validation

Hook = Callable[[TrainState, dict[str, Any]], object]
_EVENTS = ("epoch", "before_validation", "validation")


@attrs.frozen
class Every:
    when: int | str
    fn: Hook


def every(when: int | str, fn: Hook) -> Every:
    """A hook for `fit` that does not run after each update.

    Before a validation, `fn` gets the last step's metrics, or `{}` if there was none, and that
    validation runs even if `fn` asks to stop. No hook runs when a resumed run validates its best
    checkpoint again.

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


def call_hook(hook: Every, state: TrainState, metrics: dict[str, Any]) -> bool:
    """Call the hook. Whether it asks to stop."""
    result = hook.fn(state, dict(metrics))
    if isinstance(result, TrainState):
        raise ArgumentError(
            "A hook returned a state, but fit() would ignore it. To change the state, use "
            "wrap(step, fn)."
        )
    is_flag = str(getattr(result, "dtype", "")).endswith("bool")  # a tensor's or NumPy's
    return result is True or (is_flag and bool(result))


def _as_hooks(hooks: Hook | Every | Iterable[Hook | Every]) -> tuple[Every, ...]:
    """A plain function runs after every update."""
    found: Any = hooks if isinstance(hooks, Iterable) else [hooks]
    return tuple(hook if isinstance(hook, Every) else every(1, hook) for hook in found)


def _as_validation(given: Any) -> Validation | None:
    return given if given is None or isinstance(given, Validation) else Validation(given)


@attrs.define
class Options:
    max_updates: int | None
    max_epochs: int | None
    max_seconds: float | None
    window: int
    validation: Validation | None = attrs.field(converter=_as_validation)
    hooks: tuple[Every, ...] = attrs.field(converter=_as_hooks)
    checkpoint_dir: Path | None
    checkpoint_every: int
    keep: int | None
    background: bool
    save_frozen: bool
    log: tuple[RecordSink, ...]
    log_every: int
    progress: bool
    timing: bool
    max_skips: int | None
    redraws: int
    save_first_skip: Path | None

    def __attrs_post_init__(self) -> None:
        self.log = as_sinks("log", self.log)
        for name in ("checkpoint_dir", "save_first_skip"):
            if getattr(self, name) is not None:
                setattr(self, name, as_path(name, getattr(self, name)))
        for name, least in (("max_updates", 0), ("max_epochs", 0), ("max_skips", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least=least)
        if self.max_seconds is not None:
            check_number("max_seconds", self.max_seconds)
        for name in ("checkpoint_every", "log_every"):
            check_count(name, getattr(self, name))
        for name in ("progress", "timing", "save_frozen"):
            check_flag(name, getattr(self, name))


def check_trainable(step: object, window: int, redraws: int) -> None:
    if find(step, Optimize) is None:
        raise CompositionError(
            f"fit() takes a training step, but got {sketch(step)}.\n"
            "Make one with make_step(loss_fn, optimizer), or optimize(grads, optimizer)."
        )
    check_count("window", window)
    check_count("redraws", redraws, least=0)
    traits = stack_traits(step)
    if window > 1 and traits.loops:
        raise CompositionError("scan() takes tensors, not Microbatches.\nSet window=1.")
    if redraws and traits.composite:
        raise CompositionError(
            "A replacement would reach only one of this step's updates.\nSet redraws=0."
        )
    splits = [layer.microbatches for layer in layers(step) if isinstance(layer, Accumulate)]
    takes_parts = splits or any(is_users(x) or isinstance(x, CachedGrad) for x in layers(step))
    if window > 1 and not takes_parts:
        raise CompositionError(
            f"window={window} hands the step Microbatches, but it has no accumulate().\nAdd one."
        )
    if not redraws:
        return
    if not (splits and find(step, DropNonfinite) is not None) or (window == 1 and max(splits) > 1):
        raise CompositionError(
            "redraws replaces a dropped microbatch by the next batch of the data.\nUse "
            "accumulate(drop_nonfinite(grads)), with window=k for k microbatches."
        )
    if layer := find(step, WithTotals) or find(step, Vmap) or find(step, TrimPadding):
        raise CompositionError(
            f"{rules_of(layer).name}() cannot take a replacement in mid-step.\nSet redraws=0."
        )
