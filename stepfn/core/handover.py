"""Keeping Ctrl-C from losing a donated state.

From the first write to the end of the call, the interrupt is put off. When it is raised, the caller
gets no result, so the state that was passed in takes the result's place.
"""

import _signal  # type: ignore[import-not-found]  # The wrappers in `signal` would cost 20 us a step.
import sys
import threading
import weakref
from types import FrameType
from typing import Any

_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGPROF"
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_CTRL_C, _INTERRUPT = _signal.SIGINT, _signal.default_int_handler


class Handover:
    """One donated call. Only the main thread is ever interrupted."""

    current: "Handover | None" = None
    # The next call replaces it, so a loop runs no callback, which would swallow an interrupt.
    _last: object = None

    def __init__(self, state: object) -> None:
        self.holds = False
        self._state = state
        self._result: dict[str, Any] | None = None
        self._handlers: dict[int, Any] = {}
        self._pending: int | None = None
        self._outer = Handover.current

    def begin(self) -> None:
        if threading.current_thread() is threading.main_thread():
            Handover.current = self
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                # Another signal, such as a timer's, may have been made to act as Ctrl-C.
                if handler is _INTERRUPT or (number == _CTRL_C and callable(handler)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._receive)

    def finish(self, new: object, caller: FrameType | None) -> None:
        self._result = result = vars(new)
        old, place = weakref.ref(self._state), _place(caller)

        # Python may raise the interrupt after the return, and before the result is assigned. The
        # result then dies while the caller is still at the call.
        def lost(_: object) -> None:
            Handover._last, state = None, old()
            if state and _place(sys._getframe().f_back) == place and not result["_trained"].spent:  # noqa: SLF001
                _become(state, result)

        if Handover.current is self:
            Handover._last = weakref.ref(new, lost)
        self._end()
        if self._pending is not None:
            self._handlers[self._pending](self._pending, None)

    def abandon(self) -> None:
        if self._result is not None:
            _become(self._state, self._result)
        self._end()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        """One that is raised stays pending too, since Dynamo's guards swallow any exception."""
        is_second, self._pending = self._pending is not None, number
        if is_second or not self.holds:
            self._handlers[number](number, frame)
            self._pending = None

    def _end(self) -> None:
        if Handover.current is self:
            Handover.current = self._outer
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)


def hold_interrupts(holds: bool = True) -> None:
    """Before a donated state is written over."""
    if Handover.current is not None:
        Handover.current.holds = holds


def _place(frame: FrameType | None) -> object:
    return frame and (id(frame), frame.f_code, frame.f_lasti)


def _become(state: object, result: dict[str, Any]) -> None:
    object.__setattr__(state, "__dict__", dict(result))
