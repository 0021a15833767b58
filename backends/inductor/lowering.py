"""From a function to a graph, and from a graph to kernels."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from stepfn._backend_api import CompileLog, Stage, kind_of

from ..tracing import dynamo

OPTIONS = {
    # Dynamo's guards have checked the inputs already; these would check every buffer on every call.
    "size_asserts": False,
    "alignment_asserts": False,
    # It would put off all weight gradients to the end, and keep every activation until then.
    "reorder_for_locality": False,
}


class Compiler(NamedTuple):
    name: str  # of a backend of Dynamo's
    options: Mapping[str, Any]  # the user's

    def lower(
        self, graph: fx.GraphModule, inputs: Sequence[Any], repeatable: bool = False
    ) -> Callable[..., Any]:
        """If `repeatable`, it has the plain graph's random numbers, and allows `retain_graph`."""
        options = {**OPTIONS, **self.options}
        if repeatable:  # On a GPU, dropout's mask depends on the memory format too.
            options["fallback_random"] = True
            if any("dropout" in str(node.target) for node in graph.graph.nodes):
                options["layout_optimization"] = False
        with dynamo.keeping_saved_tensors() if repeatable else nullcontext():
            return dynamo.compile_graph(self.name, graph, inputs, options, REWRITES)


# GELU's tanh form, by (1 + tanh(u)) / 2 = sigmoid(2u). On a CPU a sigmoid is much the cheaper.

_SLOPE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _gate(x: Tensor, approximate: str) -> Tensor | None:
    if approximate == "tanh" and x.is_cpu and x.dtype == torch.float32:
        return torch.sigmoid(_SLOPE * x * (1 + _CUBIC * x * x))
    return None


def _gelu(x: Tensor, approximate: str = "none") -> Tensor | None:
    gate = _gate(x, approximate)
    return None if gate is None else x * gate


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor | None:
    if (gate := _gate(x, approximate)) is None:
        return None
    return grad * (gate + x * gate * (1 - gate) * _SLOPE * (1 + 3 * _CUBIC * x * x))


REWRITES: dict[Any, Any] = {
    torch.ops.aten.gelu.default: _gelu,
    torch.ops.aten.gelu_backward.default: _gelu_backward,
}


class Reporter:
    """For one compiled form of a stage. `again` says that it has a form for other shapes."""

    def __init__(self, log: CompileLog, stage: Stage, again: bool) -> None:
        self.strict = log.strict
        self._log, self._name = log, kind_of(stage).value
        self._cause = "the shapes of its inputs are new" if again else None

    def compiled(self, graph: fx.GraphModule) -> None:
        if cause := self._cause or dynamo.recompilation_cause():
            self._log.note("recompilation", f"{self._name} was compiled again: {cause}")
        else:
            self._log.note("graph", f"{self._name} was compiled")
        self._cause = None
        if cause := dynamo.graph_break_cause(graph):
            self._log.note("break", f"{self._name} breaks at {cause}")

    def slower(self, how: str, warn: bool = True) -> None:
        if warn:
            self._log.warn_once(f"{self._name} {how}.")
        else:
            self._log.note("fallback", f"{self._name} {how}.")


def first_line(error: Exception) -> str:
    cause = dynamo.compiler_cause(error)
    return f"{type(cause).__name__}: {cause}".partition("\n")[0]
