"""From a function to a graph, and from a graph to kernels."""

import itertools
import math
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from stepfn import _torch

# Dynamo's guards have checked the inputs already; these would check every buffer on every call.
_OPTIONS = {"size_asserts": False, "alignment_asserts": False}


# Guards on what cannot change: stepfn's own code, and the tables that a stage's key has fixed.
# They would be most of the guards, and a tenth of a small step.
_FIXED = re.compile(
    r"G\['__import_stepfn_dot_(_|optim)"
    r"|(model\.(params|skeleton)|params|opt_state.*|summed\.\w+|settings.*)\.layout\b"
    r"|model\.skeleton\._(param|buffer)_sites"
)

_serial = itertools.count()


def compile_anew(stage: Any, backend: Callable[..., Any], fullgraph: bool = False) -> Any:
    """Compile a copy that Dynamo has never seen: it keeps and limits graphs by code object."""
    name = f"{stage.__name__}_{next(_serial)}"
    code = stage.__code__.replace(co_name=name)
    twin = types.FunctionType(code, stage.__globals__, name, stage.__defaults__, stage.__closure__)
    options: dict[str, Any] = {
        "guard_filter_fn": lambda guards: [not _FIXED.match(guard.name) for guard in guards]
    }
    return torch.compile(twin, backend=backend, fullgraph=fullgraph, options=options)


def lower(compiler: str, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    _gelu_by_sigmoid(graph)
    return _torch.compile_graph(compiler, graph, inputs, _OPTIONS)


def _gelu_by_sigmoid(graph: fx.GraphModule) -> None:
    """Use (1 + tanh(u)) / 2 = sigmoid(2u). On a CPU a sigmoid costs a third of a tanh."""
    for node in graph.graph.find_nodes(op="call_function", target=F.gelu):
        value = _torch.traced_value(node)
        if node.kwargs.get("approximate") != "tanh" or not node.args:
            continue
        if value.device.type == "cpu" and value.dtype == torch.float32:
            with graph.graph.inserting_before(node):
                x: Any = fx.Proxy(node.args[0])
                inner = 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))
                result = (x * inner.sigmoid()).node
            result.meta.update(node.meta)
            node.replace_all_uses_with(result)
            graph.graph.erase_node(node)
            graph.recompile()
