"""Telling `compile_report`, and the user, what has become of a stage."""

from torch import fx

from stepfn.autodiff.autograd import forward_and_backward
from stepfn.autodiff.forward import forward
from stepfn.autodiff.vmap import mapped
from stepfn.compat import torch_private
from stepfn.compiler.backend import Backend, Stage
from stepfn.distributed.sharded_backprop import block

_NAMES: dict[Stage, str] = {
    forward: "The loss",
    forward_and_backward: "The loss",
    mapped: "The mapped function",
    block: "A block",
}


def name_of(stage: Stage) -> str:
    return _NAMES.get(stage, "The update")


class Reporter:
    """For one compiled form of a stage. `again` says that it has a form for other shapes."""

    def __init__(self, backend: Backend, stage: Stage, again: bool) -> None:
        self.strict = backend.strict
        self._backend, self._name = backend, name_of(stage)
        self._cause = "the shapes of its inputs are new" if again else None

    def compiled(self, graph: fx.GraphModule) -> None:
        if cause := torch_private.recompilation_cause() or self._cause:
            self._backend._note("recompilation", f"{self._name} was compiled again: {cause}")
        else:
            self._backend._note("graph", f"{self._name} was compiled")
        self._cause = None
        if cause := torch_private.graph_break_cause(graph):
            self._backend._note("break", f"{self._name} breaks at {cause}")

    def slower(self, how: str, warn: bool = True) -> None:
        if warn:
            self._backend.warn_once(f"{self._name} {how}.")
        else:
            self._backend._note("fallback", f"{self._name} {how}.")


def first_line(error: Exception) -> str:
    cause = torch_private.compiler_cause(error)
    return f"{type(cause).__name__}: {cause}".partition("\n")[0]
