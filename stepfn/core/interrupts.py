"""Putting off Ctrl-C during a call, until it can do no harm.

Python raises an interrupt anywhere, even in the `finally` or `__exit__` that takes a model out of
`eval()` or puts back a generator. So it is kept, and raised only where an ordinary error might be.
"""

import _signal  # type: ignore[import-not-found]  # The wrappers in `signal` would cost 20 us a step.
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from stepfn.compat import torch_private

T = TypeVar("T")

_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGPROF"
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_CTRL_C, _INTERRUPT = _signal.SIGINT, _signal.default_int_handler


class _Thread(threading.local):
    shield: "Shield | None" = None


_thread = _Thread()


class Shield:
    """One call. An interrupt ends it at its next pass or update, unless it `holds`."""

    holds = False
    waits = True  # for the first signal, and until the end
    error: BaseException | None = None  # that a handler has raised
    _held: Callable[[], object] | None = None  # a handler that has yet to run

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self.outer = _thread.shield

    def begin(self) -> None:
        _thread.shield = self
        if threading.current_thread() is threading.main_thread():  # No other is ever interrupted.
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                # Another signal, such as a timer's, may have been made to act as Ctrl-C.
                if handler is _INTERRUPT or (number == _CTRL_C and callable(handler)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._receive)

    def end(self) -> None:
        """It may be interrupted itself, and is then called again."""
        self.restore()
        self.run_held()
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def restore(self) -> None:
        _thread.shield, self.waits = self.outer, False
        for number, handler in self._handlers.items():
            if (found := _signal.signal(number, handler)) != self._receive:
                _signal.signal(number, found)  # which the loss has installed

    def run_held(self) -> None:
        handle, self._held = self._held, None
        if handle is not None:
            handle()

    @torch_private.never_compiled_alone
    def _receive(self, number: int, frame: FrameType | None) -> None:
        handle = partial(self._handlers[number], number, frame)
        if _at_a_debuggers_prompt(frame):  # where Ctrl-C only clears the line
            handle()
        elif self.holds and self.waits:  # A user's handler may save the half-written state.
            self._held, self.waits = handle, False
        else:
            try:
                self.run_held()
                handle()
            except BaseException as error:
                self.error = error  # even if it is raised, since Dynamo's guards swallow any error
                # A compiler may take minutes, and would take its killed helpers for a failure.
                if not self.waits or torch_private.in_compiler(frame):
                    raise
            finally:
                self.waits = False


def _at_a_debuggers_prompt(frame: FrameType | None) -> bool:
    frames = (x for x, _ in traceback.walk_stack(frame) if x.f_globals.get("__name__") == "pdb")
    return any(x.f_code.co_name == "interaction" for x in frames)


def _restore_in_child() -> None:
    """A process that is forked during a call never comes to its end."""
    while _thread.shield is not None:
        _thread.shield.restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)


def shielded(function: Callable[..., T], *args: Any) -> T:
    if torch_private.is_compiling() or _thread.shield is not None:
        return function(*args)
    shield = Shield()
    try:
        shield.begin()
        result = function(*args)
        shield.end()
    except BaseException:
        shield.end()
        raise
    return result


def allow_interrupt() -> None:
    """Where a long call may stop."""
    shield = _thread.shield
    while shield is not None and not shield.holds:
        shield.run_held()
        if shield.error is not None:
            raise shield.error
        shield = shield.outer


def stop_waiting() -> None:
    """For a handler that knows its signal to be a second one."""
    shield = _thread.shield
    while shield is not None:
        shield.waits, shield = False, shield.outer


def hold_interrupts(holds: bool = True) -> None:
    """Before a donated state is written over."""
    allow_interrupt()
    if isinstance(shield := _thread.shield, Handover):
        shield.holds = holds


class Handover(Shield):
    """One donated call, which holds from its first write on.

    When the interrupt is raised, the caller gets no result, so the state that was passed in takes
    the result's place.
    """

    # The next call replaces it, so a loop runs no callback, which would swallow an interrupt.
    _last: object = None
    _result: dict[str, Any] | None = None

    def __init__(self, state: object) -> None:
        super().__init__()
        self._state = state

    def finish(self, new: object, caller: FrameType | None) -> None:
        self._result = result = vars(new)
        old, place = weakref.ref(self._state), _place(caller)

        # Python may raise the interrupt after the return, and before the result is assigned. The
        # result then dies while the caller is still at the call.
        def lost(_: object, is_exiting: Any = sys.is_finalizing) -> None:
            if is_exiting():  # when this module's names may be gone
                return
            Handover._last, state = None, old()
            if state and _place(sys._getframe().f_back) == place and not result["_trained"].spent:  # noqa: SLF001
                _become(state, result)

        if threading.current_thread() is threading.main_thread():
            Handover._last = weakref.ref(new, lost)
        if self._held is not None:
            _become(self._state, result)
        self.end()

    def abandon(self) -> None:
        if self._result is not None:
            _become(self._state, self._result)
        self.end()


def _place(frame: FrameType | None) -> object:
    return frame and (id(frame), frame.f_code, frame.f_lasti)


def _become(state: object, result: dict[str, Any]) -> None:
    object.__setattr__(state, "__dict__", dict(result))
