"""What a backend is: the class that plug-ins extend, its log, and how its stages are run."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from stepfn.compat import torch_private
from stepfn.core import Batch, Metrics, Step, TrainState
from stepfn.errors import ArgumentError, BackendError, warn
from stepfn.execution.executor import Executor, uncompiled_on
from stepfn.execution.stage import Key, Stage
from stepfn.execution.staged import Staged, tried_first

Kind = Literal["graph", "recompilation", "break", "fallback", "staged"]


class Event(NamedTuple):
    kind: Kind
    what: str


LISTENERS: list[Callable[[Event], object]] = []


class CompileLog:
    def __init__(self, strict: bool) -> None:
        self.name = "eager"  # the one that the backend is registered under
        self.strict = strict
        self.events: list[Event] = []
        self.has_warned = self._has_mismatched = False

    def note(self, kind: Kind, what: str) -> None:
        """Keep something for `compile_report`."""
        event = Event(kind, what)
        if kind not in ("fallback", "staged") or event not in self.events:
            self.events.append(event)
        for listener in LISTENERS:
            listener(event)

    def warn_once(self, message: str) -> None:
        self.note("fallback", message)
        if not self.has_warned:
            self.has_warned = True
            warn(message)

    def mismatch(self, problem: str) -> None:
        """A graph has failed its trial. That is told even after another warning."""
        if self.strict:
            raise BackendError(f"{problem}. With backend='auto' it runs without that graph.")
        self.has_warned, self._has_mismatched = self._has_mismatched, True
        self.warn_once(f"{problem}. It runs without that graph, which costs speed.")

    def fall_back(self, problem: str, instead: str) -> None:
        """Raise if the backend was asked for by name, and otherwise warn, once."""
        if self.strict:
            raise BackendError(f"{problem}. With backend='auto', {instead}.")
        self.warn_once(f"{problem}, so {instead}.")


T = TypeVar("T")

MOST_STAGES = 32


class Backend:
    """Runs one step on one device. It sees stages and whole steps, and no single combinator.

    To plug one in, override what you need of its methods, and register the class in the entry-point
    group `stepfn.backends`.

    The defaults are the eager backend. A compiled step makes one instance for each device that it
    finds a model or a state on, and uses it for that device's `home()` too. A plug-in is always
    `strict`. `compile_report` counts one graph per stage, and does not see your compiler's
    recompilations.

    Args:
        device: The device of the state.
        strict: Whether the user asked for this backend by name, so that it must not fall back.

    Examples:
        >>> class Traced(sf.Backend):
        ...     def compile_stage(self, stage):
        ...         return torch.compile(stage, backend="aot_eager", fullgraph=True)
    """

    def __init__(self, device: torch.device, strict: bool) -> None:
        self.device = device
        self.strict = strict
        self._compile_log = CompileLog(strict)

    def home(self) -> torch.device:
        """The device on which `init` puts the state of a model that is on `self.device`."""
        return self.device

    def obstacle(self) -> str | None:
        """Why this backend cannot run on the device, if it cannot."""
        return None

    def configure(self, options: Mapping[str, Any]) -> None:
        """Take the `options` of `compile`, if it was given any."""
        raise ArgumentError(
            f"The {self._compile_log.name} backend takes no options, but got {list(options)}."
        )

    def call(self, step: Step, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """Run the whole step. Override it to add a barrier, or to move the batch to the device."""
        return step(state, batch)

    def compile_stage(self, stage: Stage) -> Stage:
        """A function that computes what `stage` does, gradients and writes to its inputs too.

        This is called once for each stage, so the function must cope with changing shapes.
        """
        return stage

    def warn_once(self, message: str) -> None:
        """Tell the user of a fallback. Later ones go only into `compile_report`."""
        self._compile_log.warn_once(message)


def log_of(backend: Backend) -> CompileLog:
    return backend._compile_log  # noqa: SLF001  # A plug-in may use any other name.


def executor_for(backend: Backend, verify: bool) -> Executor:
    """Our own backends are executors themselves. A plug-in has only `compile_stage`."""
    if isinstance(backend, Executor):
        executor: Executor = backend
    elif type(backend).compile_stage is not Backend.compile_stage:
        executor = _PlugIn(backend)
    else:
        executor = type(uncompiled_on(backend.device))()
    if not isinstance(backend, Executor):
        vars(executor)["call"] = backend.call
    vars(executor)["report"] = functools.partial(log_of(backend).note, "fallback")
    if isinstance(executor, Staged):
        vars(executor)["on_mismatch"] = log_of(backend).mismatch
        executor.shortcuts = {} if verify else None
    return executor


def check_result(backend: Backend, method: str, result: T, kind: Any) -> T:
    if not isinstance(result, kind):
        raise BackendError(
            f"{method} of the backend {log_of(backend).name!r} must return a {kind.__name__}, but "
            f"returned {result!r}."
        )
    return result


class Cache(dict[Hashable, T]):
    """What a backend has made, by key. The entry that was used least lately makes room."""

    def __init__(self, most: int) -> None:
        self._most = most

    def use(self, key: Hashable, make: Callable[[], T]) -> T:
        made = self[key] = self.pop(key) if key in self else make()
        if len(self) > self._most:
            del self[next(iter(self))]
        return made


class _PlugIn(Staged):
    def __init__(self, backend: Backend) -> None:
        self._backend, self._stages = backend, Cache[Stage](MOST_STAGES)

    def run(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object = (),
        bucket_bytes: int = 0,
    ) -> T:
        return work(self._stages.use((stage, key), lambda: self._compile(stage)))

    def _compile(self, stage: Stage) -> Stage:
        compiled = self._backend.compile_stage(torch_private.twin_of(stage))
        log_of(self._backend).note("graph", f"The stage {stage.__name__!r} was compiled")
        return tried_first(check_result(self._backend, "compile_stage()", compiled, Callable))
