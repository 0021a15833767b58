"""What stepfn raises and warns with, and the checks of plain arguments."""

import contextlib
import math
import numbers
import os
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

_OURS = Path(__file__).parent
_NOT_USERS = (
    *[f"{_OURS.parent / name}{os.sep}" for name in ("stepfn", "stepfn_backends", "backends")],
    f"{Path(torch.__file__).parent}{os.sep}",
    contextlib.__file__,
    warnings.__file__,
    "<",
)

# The remedy for a state that does not fit a step. A new one from `init` would start over.
CONVERT = (
    "To keep its weights and continue training, convert it: transfer(state, like=step.init(model))."
)


class StepfnError(Exception):
    """The base of every error that stepfn raises."""


class ArgumentError(StepfnError, ValueError):
    """An argument has the wrong type or lies outside its range."""


class CompositionError(StepfnError):
    """A combinator is at the wrong level, or in an order that would give a wrong result."""


class ModelError(StepfnError):
    """The model cannot be trained as a function of its tensors."""


class BatchError(StepfnError):
    """The batch cannot be split, or does not suit the state."""


class LossError(StepfnError):
    """The loss function returned something that cannot be trained on."""


class StateError(StepfnError):
    """The state belongs to another step or another model."""


class DonatedStateError(StateError):
    """The state was consumed by a step compiled with `donate=True`."""


class BackendError(StepfnError):
    """The backend cannot run this step here."""


class RankError(StepfnError):
    """The ranks cannot be reduced: one has failed, or they disagree."""


class CheckpointError(StepfnError):
    """A checkpoint cannot be written, is damaged, or does not fit the state."""


class SkipError(StepfnError):
    """`fit` has met too many skipped steps in a row."""


class CannotCompile(Exception):
    """Why some work runs in a slower way. It is caught, and never reaches a user as it is.

    Unless it is `permanent`, it holds only for this call, and the next may be compiled.
    """

    def __init__(self, reason: str, *, permanent: bool = True) -> None:
        self.permanent = permanent  # `args` has the reason. Dynamo cannot trace `super().__init__`.


class StepfnWarning(UserWarning):
    """The step runs, but not in the way that you may expect."""


def warn(message: str) -> None:
    warnings.warn(message, StepfnWarning, stacklevel=3)


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_number(
    name: str, value: object, *, above: float | None = None, below: float = math.inf
) -> None:
    """Require a number that is at least 0 (or more than `above`) and less than `below`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if (number >= 0 if above is None else number > above) and number < below:
            return
    lower = "at least 0" if above is None else f"above {above}"
    upper = "" if below == math.inf else f" and below {below}"
    raise ArgumentError(f"{name} must be a finite number, {lower}{upper}, not {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be True or False, not {value!r}.")


def check_function(caller: str, name: str, value: object) -> None:
    if not callable(value):
        raise ArgumentError(f"{caller}() takes a function as {name}, not a {type(value).__name__}.")


def users_line(frames: Iterable[traceback.FrameSummary] | None = None) -> str:
    """` at file:line`, for the innermost frame that is neither stepfn's nor torch's, if any.

    Without frames, those of the running code are taken.
    """
    stack = traceback.extract_stack() if frames is None else frames
    found = [frame for frame in stack if not frame.filename.startswith(_NOT_USERS)]
    return f" at {found[-1].filename}:{found[-1].lineno}" if found else ""
