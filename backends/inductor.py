"""The backend that compiles each stage with `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import fx

from stepfn import _torch
from stepfn._backend import Backend, Key, Stage
from stepfn._errors import BackendError

from ._fused import FusedStage
from ._stage import CompiledStage, Unfit

T = TypeVar("T")

_MOST_FAMILIES = 32
_NAMES = {"forward": "The loss", "mapped": "The mapped function", "block": "A block"}


class _Family:
    """The compiled forms of one stage.

    The first shapes keep a graph to themselves. Dynamo prefers its newest graph, so a short last
    batch would otherwise move all later batches onto slower code for dynamic shapes.
    """

    def __init__(self, key: Key, shapes: object) -> None:
        self.key = key
        self.first_shapes = shapes
        self.forms: dict[bool, Any] = {}
        self.given_up = False

    def form(self, shapes: object, build: Callable[[], T]) -> T:
        usual = shapes == self.first_shapes
        if usual not in self.forms:
            self.forms[usual] = build()
        form: T = self.forms[usual]
        return form

    def forget(self, shapes: object) -> None:
        del self.forms[shapes == self.first_shapes]


class Inductor(Backend):
    compiler = "inductor"
    _compiles = True

    def __init__(self, device: torch.device, strict: bool) -> None:
        super().__init__(device, strict)
        self._families: dict[tuple[Stage, Key], _Family] = {}
        # On a GPU a CUDA graph hides the same overhead, and a separate backward graph lets
        # inductor recompute activations to save memory.
        self.fuses = device.type == "cpu" and _torch.CAN_TRACE_AUTOGRAD

    def obstacle(self) -> str | None:
        if self.device.type == "xla":
            return "its compiler is XLA's own. Use backend='xla'"
        return _torch.missing_compiler(self.device)

    def _fuse(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object,
        otherwise: Callable[[], T],
    ) -> T:
        if not self.fuses or (family := self._family(stage, key, shapes)).given_up:
            return otherwise()
        try:
            return work(
                family.form(
                    shapes,
                    lambda: FusedStage(stage, self.compiler, self._teller(family, "The loss")),
                )
            )
        except Exception as error:
            if not _torch.is_compiler_error(error):
                raise
        result = otherwise()  # which raises, if the fault was the user's own
        family.given_up = True
        return result

    def _run(self, stage: Stage, key: Key, work: Callable[[Stage], T], shapes: object = ()) -> T:
        family = self._family(stage, key, shapes)
        if family.given_up:
            return work(stage)
        name = _NAMES.get(stage.__name__, "The update")
        compiled = family.form(
            shapes, lambda: CompiledStage(stage, self.compiler, self._teller(family, name))
        )
        try:
            result = work(compiled)
        except Unfit as unfit:
            problem = f"{name} cannot be compiled, as {unfit}"
        except Exception as error:
            if compiled.raised and not isinstance(error, torch.OutOfMemoryError):
                family.forget(shapes)  # Dynamo may have given up on it for good.
            if not _torch.is_compiler_error(error):
                raise
            problem = f"{name} could not be compiled ({_first_line(error)})"
            if self.strict and _torch.is_backend_failure(error):
                raise BackendError(f"{problem}. With backend='auto' it runs uncompiled.") from error
        else:
            if compiled.left_over:
                self._on_host(f"{name.lower()} is more than its kernels: {compiled.left_over}")
            return result
        self._on_host(f"{name.lower()} runs uncompiled")
        result = work(stage)  # An error in the user's own code shows here, as itself.
        family.given_up = True
        self.warn_once(f"{problem}. It runs uncompiled.")
        return result

    def _teller(self, family: _Family, name: str) -> Callable[[fx.GraphModule], None]:
        """For a new form of a stage: tell of each graph as it is compiled."""
        causes = ["the shapes of its inputs are new"] * bool(family.forms)

        def tell(graph: fx.GraphModule) -> None:
            if cause := _torch.recompilation_cause() or (causes.pop() if causes else None):
                self._note("recompilation", f"{name} was compiled again: {cause}")
            else:
                self._note("graph", f"{name} was compiled")
            if cause := _torch.graph_break_cause(graph):
                self._note("break", f"{name} breaks at {cause}")

        return tell

    def _family(self, stage: Stage, key: Key, shapes: object) -> _Family:
        family = self._families.pop((stage, key), None) or _Family(key, shapes)
        if any(
            a is not b and not isinstance(a, tuple) for a, b in zip(key, family.key, strict=True)
        ):
            # An equal model shares the graphs if Dynamo's guards allow. If they do not, a series
            # of such models must not run into the limit on recompilations.
            family.key = key
            family.forms = {usual: form for usual, form in family.forms.items() if form.graphs < 4}
        self._families[stage, key] = family
        if len(self._families) > _MOST_FAMILIES:
            del self._families[next(iter(self._families))]
        return family


def _first_line(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {cause}".partition("\n")[0]
