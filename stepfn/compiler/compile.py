"""`compile`: choosing how a step runs."""

import functools
from importlib.metadata import entry_points
from typing import Any

import attrs
import torch

from stepfn.compat import devices, torch_private
from stepfn.compiler.backend import Backend
from stepfn.core.donation import Claim
from stepfn.core.layer import Batch, Metrics, Step, contains, require_step
from stepfn.core.state import TrainState
from stepfn.errors import ArgumentError, BackendError, check_flag
from stepfn.tensors.flat import FlatTree, storage
from stepfn.tensors.pytree import Tree

_GROUP = "stepfn.backends"
_FASTEST = {"cuda": "cuda_graphs", "xla": "xla"}


def compile(step: Step, backend: str = "auto", donate: bool = False) -> Step:
    """Run a step on a backend: `"eager"`, `"inductor"`, `"cuda_graphs"`, `"xla"`, or a plug-in.

    `"auto"` takes the fastest that is right for the state's device, and warns once if it has to
    fall back. A named backend raises instead.

    With `donate=True` the update is written over the state that is passed in. That state, and any
    that shares its trained tensors, raises `DonatedStateError` if it is used again.
    """
    require_step(step, "compile")
    check_flag("donate", donate)
    if not isinstance(backend, str) or (backend != "auto" and backend not in _installed()):
        names = ", ".join(map(repr, ["auto", *sorted(_installed())]))
        raise ArgumentError(f"backend must be one of {names}, not {backend!r}.")
    if backend != "auto":
        _load(backend)  # which raises if it lacks a package
    return Compiled(step, backend, donate and not contains(step, "eval_step"))


def with_barrier(step: Step, state: TrainState) -> Step:
    """For a loop: on a lazy device, steps that are not compiled would pile up in one graph."""
    return (
        compile(step) if devices.is_lazy(state.device) and not contains(step, "compile") else step
    )


@attrs.frozen(repr=False, eq=False)
class Compiled(Step):
    inner: Step
    backend: str
    donate: bool
    _chosen: dict[torch.device, Backend] = attrs.field(init=False, factory=dict)

    _name = "compile"

    def init(self, model: Any, seed: int = 0, carry: Tree = None) -> TrainState:
        return self._placed(self.inner.init(model, seed, carry))

    def _placed(self, state: TrainState) -> TrainState:
        if self.backend == "auto":
            return state
        backend = self._backend(state.device)
        home = backend._checked("home()", backend.home(), torch.device)
        self._chosen.setdefault(home, backend)
        with torch.inference_mode(False):
            return state if home == state.device else state.to_device(home)

    def _backend(self, device: torch.device) -> Backend:
        if (backend := self._chosen.get(device)) is None:
            backend = self._chosen[device] = _choose(self.backend, device)
        return backend

    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        if torch_private.tracing():  # the caller's compiler or transform is in charge
            return self.inner(state, batch)
        backend = self._backend(state.device)
        given = state.within(backend=backend, donated=self.donate)
        if not self.donate:
            new, metrics = _call(backend, self.inner, given, batch)
            return new.evolve(scope=state.scope), metrics

        trained, versions = (state.flat_params, state.flat_opt_state), _versions(state)
        try:
            new, metrics = _call(backend, self.inner, given, batch)
        except BaseException:
            if _versions(state) != versions:  # interrupted after the update was written
                state.claim.spend(trained)
            raise
        state.claim.spend(trained)
        claim = Claim() if new.claim.spent else new.claim  # A wrap may hand the tensors back.
        return new.evolve(scope=state.scope, claim=claim), metrics

    def _arguments(self) -> list[str]:
        backend = [] if self.backend == "auto" else [f"backend={self.backend!r}"]
        return backend + ["donate=True"] * self.donate


def _call(
    backend: Backend, step: Step, state: TrainState, batch: Batch
) -> tuple[TrainState, Metrics]:
    return backend._checked("call()", backend.call(step, state, batch), tuple)


def _versions(state: TrainState) -> list[int]:
    packed = isinstance(state.flat_params, FlatTree)
    return (
        [torch_private.version(buffer) for buffer in storage(state.flat_params)] if packed else []
    )


def _installed() -> set[str]:
    return entry_points(group=_GROUP).names


def _load(name: str) -> type[Backend]:
    if name not in _installed():
        raise BackendError(
            f"The backend {name!r} is not registered. Install stepfn with pip; putting its "
            "folder on the path is not enough."
        )
    try:
        factory: type[Backend] = entry_points(group=_GROUP)[name].load()
    except (ImportError, AttributeError) as error:
        raise BackendError(f"The backend {name!r} cannot be loaded: {error}") from error
    if not (isinstance(factory, type) and issubclass(factory, Backend)):
        raise BackendError(f"The backend {name!r} is {factory!r}, no subclass of stepfn.Backend.")
    return factory


def _choose(name: str, device: torch.device) -> Backend:
    strict = name != "auto"
    if device.type == "cpu":
        _keep_freed_memory()
    if not strict:
        name = _FASTEST.get(device.type, "inductor")
    backend = _load(name)(device, strict)
    backend._name = name
    if (obstacle := backend.obstacle()) is None:
        return backend
    problem = f"The {name} backend cannot run on {device}: {obstacle}"
    if name == "xla" or devices.is_lazy(device):  # where there is nothing to fall back to
        raise BackendError(f"{problem}.")
    if strict:
        raise BackendError(f"{problem}. Use backend='auto' or backend='eager'.")
    backend = _load("eager")(device, strict)
    backend.warn_once(f"{problem}. The step runs on the eager backend.")
    return backend


@functools.cache
def _keep_freed_memory() -> None:
    """glibc keeps free memory up to twice the largest block it has seen freed, of at most 32 MiB.

    A step frees all that it took, and to fault that in again can cost a quarter of the next one.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")  # never touched, and freed at once
