"""`compile`: choosing how a step runs."""

from collections.abc import Callable
from importlib.metadata import entry_points

import attrs
import torch

from . import _torch
from ._backend import Backend
from ._donation import Claim
from ._errors import ArgumentError, BackendError, check_flag
from ._packed import Packed, storage
from ._stack import Batch, Metrics, Step, contains, require_step
from ._state import TrainState

_GROUP = "stepfn.backends"


def compile(step: Step, backend: str = "auto", donate: bool = False) -> Step:
    """Run a step on a backend: `"eager"`, `"inductor"`, `"cuda_graphs"` or `"auto"`.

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
    return Compiled(step, backend, donate and not contains(step, "eval_step"))


@attrs.frozen(repr=False, eq=False)
class Compiled(Step):
    inner: Step
    backend: str
    donate: bool
    _chosen: dict[torch.device, Backend] = attrs.field(init=False, factory=dict)

    _name = "compile"

    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        if _torch.tracing():  # the caller's compiler or transform is in charge
            return self.inner(state, batch)
        if (backend := self._chosen.get(state._device)) is None:
            backend = self._chosen[state._device] = _choose(self.backend, state._device)
        given = state._under(backend=backend, donated=self.donate)
        if not self.donate:
            new, metrics = backend.call(self.inner, given, batch)
            return new._with(plan=state._plan), metrics

        trained, versions = (state._params, state._opt_state), _versions(state)
        try:
            new, metrics = backend.call(self.inner, given, batch)
        except BaseException:
            if _versions(state) != versions:  # interrupted after the update was written
                state._claim.spend(trained)
            raise
        state._claim.spend(trained)
        claim = Claim() if new._claim.spent else new._claim  # A wrap may hand the tensors back.
        return new._with(plan=state._plan, claim=claim), metrics

    def _arguments(self) -> list[str]:
        backend = [] if self.backend == "auto" else [f"backend={self.backend!r}"]
        return backend + ["donate=True"] * self.donate


def _versions(state: TrainState) -> list[int]:
    packed = isinstance(state._params, Packed)
    return [_torch.version(buffer) for buffer in storage(state._params)] if packed else []


def _installed() -> set[str]:
    return entry_points(group=_GROUP).names


def _load(name: str) -> Callable[[torch.device, bool], Backend]:
    if name not in _installed():
        raise BackendError(
            f"The backend {name!r} is not registered. Install stepfn with pip; putting its "
            "folder on the path is not enough."
        )
    factory: Callable[[torch.device, bool], Backend] = entry_points(group=_GROUP)[name].load()
    return factory


def _choose(name: str, device: torch.device) -> Backend:
    strict = name != "auto"
    if not strict:
        name = "cuda_graphs" if device.type == "cuda" else "inductor"
    backend = _load(name)(device, strict)
    backend.name = name
    if (obstacle := backend.obstacle()) is None:
        return backend
    problem = f"The {name} backend cannot run on {device}: {obstacle}"
    if strict:
        raise BackendError(f"{problem}. Use backend='auto' or backend='eager'.")
    backend = _load("eager")(device, strict)
    backend.warn_once(f"{problem}. The step runs on the eager backend.")
    return backend
