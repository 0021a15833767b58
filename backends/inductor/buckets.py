"""A loss compiled in parts, so that its gradients can leave for other ranks as they are made.

One compiled graph is one node to autograd, which gives all its gradients at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from stepfn._backend_api import graph_nodes

from . import dynamo
from .input_mutation import Compile


def compile_in_buckets(
    compile: Compile, least_bytes: int, graph: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    _detach_dead_ends(graph)
    return dynamo.split_by_parameters(graph, inputs, least_bytes, compile)


def _detach_dead_ends(graph: fx.GraphModule) -> None:
    """A part would pass zeros back from an output that the loss ignores, as if it were used."""
    outputs = map(dynamo.traced_value, graph.graph.output_node().all_input_nodes)
    reached = set(graph_nodes(*[x for x in outputs if isinstance(x, Tensor)]))
    for node in list(graph.graph.nodes):
        value = dynamo.traced_value(node)
        is_computed = node.op != "placeholder" and isinstance(value, Tensor) and value.grad_fn
        if is_computed and value.grad_fn not in reached and not dynamo.traced_is_written(node):
            with graph.graph.inserting_after(node):
                detached = graph.graph.call_method("detach", (node,))
            detached.meta.update(node.meta, example_value=value.detach())
            node.replace_all_uses_with(detached, lambda user, own=detached: user is not own)
    graph.recompile()
