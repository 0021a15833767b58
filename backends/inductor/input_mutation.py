"""Keeping a compiled backward pass from reading a tensor that the forward pass has since written.

Inductor may recompute a value from a graph's input in the backward pass, even if the graph wrote to
that input afterwards. A BatchNorm run in eval mode and then in training, or a spectral norm applied
twice, then gets a wrong gradient. So such a graph works on a copy and returns the new value.

After a graph break the write may come from any later code, as with a queue of negatives. So a piece
keeps copies of those saved tensors that such code can reach.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from stepfn._backend_api import torch_private

from ..tracing import dynamo

Run = Callable[..., Any]  # a graph, compiled or not
Compile = Callable[[fx.GraphModule, Sequence[Any]], Run]


def compile_without_writes(
    compile: Compile, graph: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    nodes = list(graph.graph.find_nodes(op="placeholder"))
    sharers = Counter(map(_memory, inputs))
    replaced = dynamo.inputs_with_new_data(graph)
    through_data = dynamo.inputs_written_through_data(graph) | replaced
    written = [
        index
        for index, node in enumerate(nodes)
        if _is_written(node, through_data) and sharers[_memory(inputs[index])] == 1
    ]
    if not written or not any(map(dynamo.carries_gradient, nodes)):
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
    copied = [index for index in written if nodes[index] not in replaced]

    def run(*args: Any) -> Any:
        outputs = compiled(*[x.clone() if i in written else x for i, x in enumerate(args)])
        new = dict(zip(written, outputs[-len(written) :], strict=True))
        if copied:
            with torch.no_grad():
                torch_private.copy_all([args[i] for i in copied], [new.pop(i) for i in copied])
        for index, value in new.items():
            args[index].data = value
        return outputs[: -len(written)]

    return run


def copy_saved_tensors(node: Any, shared_with: Sequence[Any], but: Sequence[Any]) -> None:
    """Have an autograd node keep copies of the saved tensors that share memory with these."""
    exposed = set(map(_memory, shared_with)) - set(map(_memory, but)) - {None}
    dynamo.copy_saved_tensors(node, lambda saved: _memory(saved) in exposed)


def _memory(value: Any) -> torch.UntypedStorage | None:
    dense = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage() if dense else None


def _is_written(node: fx.Node, through_data: set[fx.Node]) -> bool:
    value = dynamo.traced_value(node)
    if not isinstance(value, Tensor) or value.requires_grad:
        return False
    if node in through_data:
        return True
    # Normalisation layers write their statistics without raising the version.
    norms = [getattr(user.target, "__name__", "") for user in node.users]
    if {"batch_norm", "instance_norm"} & set(norms):
        return len(norms) > 1
    return dynamo.traced_is_written(node) and (value.is_floating_point() or len(norms) > 1)
