"""The tensors that a donation consumes, and the ledger of who else holds their memory.

States that share their trained tensors share one `Donatable`. Before anyone outside sees those
tensors, it is filed under their storages, so that a donation also reaches the states that were
built from views of them. A plain training loop never looks, and so files nothing.
"""

import _signal  # type: ignore[import-not-found]  # The wrappers in `signal` would cost 20 us a step.
import sys
import threading
import weakref
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage, strided

from stepfn.compat import torch_private
from stepfn.errors import DonatedStateError
from stepfn.tensors import pytree
from stepfn.tensors.flat import storage
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import local_tensor

_ledger: WeakKeyDictionary[UntypedStorage, WeakSet["Donatable"]] = WeakKeyDictionary()


class Donatable:
    """A state's parameters and optimizer state. As an array of JAX does, they know when spent."""

    def __init__(self, params: Tree, opt_state: Tree) -> None:
        self.params, self.opt_state = params, opt_state
        self.spent = self.filed = False
        self.maker: object = None  # the step that made them, until someone else may have seen them

    def check(self) -> None:
        if self.spent:
            raise DonatedStateError(
                "This state, or one that shares its trained tensors, was given to a step compiled "
                "with donate=True, which writes over them. Go on with the state that the step "
                "returned, or keep a copy with state.clone() before the call."
            )

    def expose(self) -> None:
        """Before the tensors, or views of them, get anywhere that this object does not."""
        self.check()
        if (memories := _storages(() if self.filed else (self.params, self.opt_state))) is not None:
            self.filed, self.maker = True, None
            for memory in memories:
                _ledger.setdefault(memory, WeakSet()).add(self)

    def spend(self, tensors: Tree) -> None:
        """`tensors` are the same memory, which a packed state holds in another form."""
        self.spent = True
        if self.filed or _ledger:
            for memory in _storages(tensors) or ():
                for other in _ledger.pop(memory, ()):
                    other.spent = True


def unshare(tree: Tree) -> Tree:
    """The tree, with a copy of each leaf that a donation could write over."""

    def protect(leaf: Tensor) -> Tensor:
        return leaf.clone() if True in [x in _ledger for x in _storages(leaf) or ()] else leaf

    return pytree.map_tensors(protect, tree)


def _storages(tree: Tree) -> list[UntypedStorage] | None:
    if torch_private.tracing():  # where tensors may have no memory
        return None
    return [local_tensor(x).untyped_storage() for x in storage(tree) if x.layout == strided]


# From the first write to the end of the call, the interrupt is put off. When it is raised, the
# caller gets no result, so the state that was passed in takes the result's place.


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
        def lost(_: object, is_exiting: Any = sys.is_finalizing) -> None:
            if is_exiting():  # when this module's names may be gone
                return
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
