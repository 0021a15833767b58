"""From a function to a graph, and from a graph to kernels."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from stepfn import _torch
from stepfn._backend import twin_of
from stepfn._guess import note_graph

_OPTIONS = {
    # Dynamo's guards have checked the inputs already; these would check every buffer on every call.
    "size_asserts": False,
    "alignment_asserts": False,
    # It would put off all weight gradients to the end, and keep every activation until then.
    "reorder_for_locality": False,
}


# Guards on what cannot change: stepfn's own code, and the tables that a stage's key has fixed.
# They would be most of the guards, and a tenth of a small step.
_FIXED = re.compile(
    r"G\['__import_stepfn_dot_(_|optim)"
    r"|(model\.(params|skeleton)|params|opt_state.*|summed\.\w+|settings.*)\.layout\b"
    r"|model\.skeleton\._(param|buffer)_sites"
)


def compile_anew(stage: Any, backend: Callable[..., Any], fullgraph: bool = False) -> Any:
    options: dict[str, Any] = {
        "guard_filter_fn": lambda guards: [not _FIXED.match(guard.name) for guard in guards]
    }
    return torch.compile(twin_of(stage), backend=backend, fullgraph=fullgraph, options=options)


def lower(compiler: str, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    note_graph(graph)
    aten = torch.ops.aten
    rewrites: dict[Any, Any] = {
        aten.gelu.default: _gelu,
        aten.gelu_backward.default: _gelu_backward,
    }
    return _torch.compile_graph(compiler, graph, inputs, _OPTIONS, rewrites)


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
