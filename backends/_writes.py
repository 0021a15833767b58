"""Keeping a compiled backward pass from reading a tensor that the forward pass has since written.

Inductor may recompute a value from a graph's input in the backward pass, even if the graph wrote to
that input afterwards. A BatchNorm run in eval mode and then in training, or a spectral norm applied
twice, then gets a wrong gradient. So such a graph works on a copy and returns the new value.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from stepfn import _torch

Compile = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def compile_without_writes(
    compile: Compile, graph: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    nodes = list(graph.graph.find_nodes(op="placeholder"))
    sharers = Counter(map(_memory, inputs))
    written = [
        index
        for index, node in enumerate(nodes)
        if _is_written(node) and sharers[_memory(inputs[index])] == 1
    ]
    if not written or not any(map(_torch.traced_needs_grad, nodes)):
        return compile(graph, inputs)

    output, first = graph.graph.output_node(), nodes[-1].next
    results: Any = output.args[0]
    for index in written:
        with graph.graph.inserting_before(first):
            copy = graph.graph.call_method("clone", (nodes[index],))
        for user in list(nodes[index].users):
            if user is not copy and user is not output:
                user.replace_input_with(nodes[index], copy)
        results = (*results, copy)
    output.args = (results,)
    graph.recompile()
    compiled = compile(graph, inputs)

    def run(*args: Any) -> Any:
        outputs = compiled(*[x.clone() if i in written else x for i, x in enumerate(args)])
        with torch.no_grad():
            _torch.copy_all([args[index] for index in written], list(outputs[-len(written) :]))
        return outputs[: -len(written)]

    return run


def _memory(value: Any) -> int | None:
    dense = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if dense else None


def _is_written(node: fx.Node) -> bool:
    value = _torch.traced_value(node)
    if not isinstance(value, Tensor) or value.requires_grad:
        return False
    # Normalisation layers write their statistics without raising the version.
    norms = [getattr(user.target, "__name__", "") for user in node.users]
    if {"batch_norm", "instance_norm"} & set(norms):
        return len(norms) > 1
    return _torch.version(value) > 0 and (value.is_floating_point() or len(norms) > 1)
