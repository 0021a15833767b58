"""What a backend is. This base class runs everything as it is written."""

import itertools
import types
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from stepfn.errors import BackendError, warn
from stepfn.tensors import prng

if TYPE_CHECKING:
    from stepfn.core.layer import Batch, Metrics, Step
    from stepfn.core.state import TrainState

T = TypeVar("T")
Stage = Callable[..., Any]
Key = tuple[Hashable, ...]


class Event(NamedTuple):
    kind: str  # "graph", "recompilation", "break" or "fallback"
    what: str

    def __str__(self) -> str:
        return self.what


LISTENERS: list[Callable[[Event], object]] = []

_MOST_STAGES = 32
_serial = itertools.count()


class Backend:
    """Runs one step on one device. It sees stages and whole steps, never a combinator.

    To plug one in, override what you need of the methods without an underscore, and register the
    class in the entry-point group `stepfn.backends`. `strict` is true when the user asked for it by
    name.
    """

    _compiles = False  # whether `_run` may use a stage that is one node to autograd

    def __init_subclass__(cls) -> None:
        cls._compiles = cls._compiles or cls.compile_stage is not Backend.compile_stage

    def __init__(self, device: torch.device, strict: bool) -> None:
        self.device = device
        self.strict = strict
        self._name = "eager"  # the one that it is registered under
        self._events: list[Event] = []
        self._warned = False
        self._stages: dict[tuple[Stage, Key], Stage] = {}

    def home(self) -> torch.device:
        """The device on which `init` puts the state of a model that is on `self.device`."""
        return self.device

    def obstacle(self) -> str | None:
        """Why this backend cannot run on the device, if it cannot."""
        return None

    def call(
        self, step: "Step", state: "TrainState", batch: "Batch"
    ) -> tuple["TrainState", "Metrics"]:
        """Run the whole step."""
        return step(state, batch)

    def compile_stage(self, stage: Stage) -> Stage:
        """A function that computes what `stage` does, gradients and writes to its inputs too."""
        return stage

    def warn_once(self, message: str) -> None:
        """Tell the user of a fallback. Later ones go only into `compile_report`."""
        self._note("fallback", message)
        if not self._warned:
            self._warned = True
            warn(message)

    def _run(self, stage: Stage, key: Key, work: Callable[[Stage], T], shapes: object = ()) -> T:
        """Return `work(stage)`, with a faster function in place of `stage` if there is one.

        `key` tells apart uses that should not share compiled code, and `shapes` are those of the
        inputs that may vary. `work` may be run again if the faster function fails.
        """
        if not self._compiles:
            return work(stage)
        if (stage, key) not in self._stages:
            if len(self._stages) >= _MOST_STAGES:
                del self._stages[next(iter(self._stages))]
            compiled = self.compile_stage(twin_of(stage))
            self._stages[stage, key] = self._checked("compile_stage()", compiled, Callable)
            self._note("graph", f"The stage {stage.__name__!r} was compiled")
        return work(self._stages[stage, key])

    def _fuse(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object,
        otherwise: Callable[[], T],
    ) -> T:
        """Like `_run`, for a stage that calls autograd and is valid only as one whole graph.

        Where it cannot be that, `otherwise()` gives the same result in another way.
        """
        return otherwise()

    def _seed_device(
        self, device: torch.device, rng: torch.Tensor, stream: prng.Stream
    ) -> AbstractContextManager[None]:
        """Lend the device's generator to a block."""
        return prng.device_generator(device, prng.derive(rng, stream))

    def _checked(self, method: str, result: T, kind: Any) -> T:
        if not isinstance(result, kind):
            raise BackendError(
                f"{method} of the backend {self._name!r} must return a {kind.__name__}, but "
                f"returned {result!r}."
            )
        return result

    def _on_host(self, reason: str) -> None:
        """Hear that the step has done something which a replay of its kernels would leave out."""

    def _fall_back(self, problem: str, instead: str) -> None:
        """Raise if this backend was asked for by name, and otherwise warn, once."""
        if self.strict:
            raise BackendError(f"{problem}. With backend='auto', {instead}.")
        self.warn_once(f"{problem}, so {instead}.")

    def _note(self, kind: str, what: str) -> None:
        """Keep something for `compile_report`."""
        event = Event(kind, what)
        if kind != "fallback" or event not in self._events:
            self._events.append(event)
        for listener in LISTENERS:
            listener(event)


def twin_of(stage: Stage) -> Stage:
    """A copy that Dynamo has never seen: it keeps and limits graphs by code object."""
    name = f"{stage.__name__}_{next(_serial)}"
    code = stage.__code__.replace(co_name=name)
    return types.FunctionType(code, stage.__globals__, name, stage.__defaults__, stage.__closure__)
