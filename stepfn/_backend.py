"""What a backend is. This base class runs everything as it is written."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from . import _random
from ._errors import BackendError, warn

if TYPE_CHECKING:
    from ._stack import Batch, Metrics, Step
    from ._state import TrainState

T = TypeVar("T")
Stage = Callable[..., Any]
Key = tuple[Hashable, ...]


class Event(NamedTuple):
    kind: str  # "graph", "recompilation", "break" or "fallback"
    what: str

    def __str__(self) -> str:
        return self.what


LISTENERS: list[Callable[[Event], object]] = []


class Backend:
    """Runs one step on one device. It sees stages and whole steps, never a combinator.

    `strict` is true when the user asked for this backend by name.
    """

    compiles = False  # whether `run` may return a stage that is one node to autograd

    def __init__(self, device: torch.device, strict: bool) -> None:
        self.device = device
        self.strict = strict
        self.name = "eager"  # the one that it is registered under
        self.events: list[Event] = []
        self._warned = False

    def obstacle(self) -> str | None:
        """Why this backend cannot run on the device, if it cannot."""
        return None

    def call(
        self, step: "Step", state: "TrainState", batch: "Batch"
    ) -> tuple["TrainState", "Metrics"]:
        """Run the whole step."""
        return step(state, batch)

    def run(self, stage: Stage, key: Key, work: Callable[[Stage], T], shapes: object = ()) -> T:
        """Return `work(stage)`, with a faster function in place of `stage` if there is one.

        `key` tells apart uses that should not share compiled code, and `shapes` are those of the
        inputs that may vary. `work` may be run again if the faster function fails.
        """
        return work(stage)

    def fuse(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object,
        otherwise: Callable[[], T],
    ) -> T:
        """Like `run`, for a stage that calls autograd and is valid only as one whole graph.

        Where it cannot be that, `otherwise()` gives the same result in another way.
        """
        return otherwise()

    def seed_device(
        self, device: torch.device, rng: torch.Tensor, stream: _random.Stream
    ) -> AbstractContextManager[None]:
        """Lend the device's generator to a block."""
        return _random.device_generator(device, _random.derive(rng, stream))

    def on_host(self, reason: str) -> None:
        """Hear that the step has done something which a replay of its kernels would leave out."""

    def fall_back(self, problem: str, instead: str) -> None:
        """Raise if this backend was asked for by name, and otherwise warn, once."""
        if self.strict:
            raise BackendError(f"{problem}. With backend='auto', {instead}.")
        self.warn_once(f"{problem}, so {instead}.")

    def note(self, kind: str, what: str) -> None:
        """Keep something for `compile_report`."""
        event = Event(kind, what)
        if kind != "fallback" or event not in self.events:
            self.events.append(event)
        for listener in LISTENERS:
            listener(event)

    def warn_once(self, message: str) -> None:
        self.note("fallback", message)
        if not self._warned:
            self._warned = True
            warn(message)
