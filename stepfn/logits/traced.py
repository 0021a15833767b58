"""`per_token` in a graph of Dynamo's, which has the count of rows baked in.

The function is traced twice, between three marks: on all the tokens, which is right for any
backend, and on one slice. Ours keep only the second, and run it in chunks.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from stepfn.logits.chunked import slice_rows
from stepfn.logits.deferred import constant
from stepfn.logits.head import heads_in, make_heads_lazy
from stepfn.logits.users_function import on_slices, with_a_row_each
from stepfn.tensors import pytree
from stepfn.tensors.pytree import Tree

torch.library.define("stepfn::mark", "(Tensor[] tensors) -> ()")
torch.library.impl("stepfn::mark", "CompositeImplicitAutograd", lambda tensors: None)


def _marks_in(graph: fx.Graph) -> list[fx.Node]:
    return [x for x in graph.nodes if x.target is torch.ops.stepfn.mark]


def wants_marks(graph: fx.Graph) -> list[Any]:
    return [True] if heads_in(graph) and len(_marks_in(graph)) % 3 == 0 else []


def marked(fn: Callable[..., Tree], rows: list[Tensor]) -> Tree:
    size = slice_rows(rows[0].shape[-1], rows[0].device)
    torch.ops.stepfn.mark(rows)
    result = with_a_row_each(fn, rows)
    sample = [x.new_zeros(size, *x.shape[1:]) for x in rows]
    torch.ops.stepfn.mark(sample)
    torch.ops.stepfn.mark([*pytree.tensors(fn(*sample)), *pytree.tensors(result)])
    return result


def fuse_heads(graph: fx.GraphModule) -> None:
    """For a backend: have the heads in a graph of Dynamo's give lazy logits."""
    for module in graph.modules():
        if isinstance(module, fx.GraphModule) and heads_in(module.graph):
            for index in range(len(_marks_in(module.graph)) // 3)[::-1]:
                _replace_marked(module, *_marks_in(module.graph)[3 * index :][:3])
            make_heads_lazy(module.graph)
            module.recompile()


def _replace_marked(module: fx.GraphModule, start: Any, middle: Any, end: Any) -> None:
    """By one call of `_traced`, unless a side effect takes a tensor out of the function."""
    graph, ends = module.graph, end.args[0]
    sample_outputs, outputs = ends[: len(ends) // 2], ends[len(ends) // 2 :]
    inside = [x for x in graph.nodes if start <= x <= end and x.op.startswith("call")]
    for node in set(inside) - set(outputs):
        if torch.is_tensor(node.meta.get("example_value")) and any(x > end for x in node.users):
            return
    body, outside = fx.Graph(), list[fx.Node]()
    copies = {node: body.placeholder(node.name) for node in middle.args[0]}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies and node.op == "get_attr":
            copies[node] = body.get_attr(node.target)  # type: ignore[arg-type]
        elif node not in copies:
            outside.append(node)
            copies[node] = body.placeholder(node.name)
        return copies[node]

    for node in [x for x in inside if middle < x < end]:
        copies[node] = body.node_copy(node, copy_of)
        copies[node].meta = {}
    body.output([*map(copy_of, sample_outputs)])
    size = len(middle.args[0][0].meta["example_value"])
    function = functools.partial(_traced, fx.GraphModule(module, body).forward, size)
    function.__name__ = "per_token"  # type: ignore[attr-defined]
    with graph.inserting_before(end.next):
        call = graph.call_function(function, (start.args[0], outside))
        call.meta["stack_trace"] = start.meta.get("stack_trace")
        for index, old in enumerate(outputs):
            new = graph.call_function(operator.getitem, (call, index))
            new.meta.update(old.meta)
            old.replace_all_uses_with(new, lambda user: user > call)
    for node in reversed(inside):
        if not node.users:
            graph.erase_node(node)


def _traced(body: Callable[..., Any], size: int, rows: list[Tensor], outside: list[Any]) -> Tree:
    """`body` takes exactly `size` rows."""
    return on_slices(body, size, rows, [*map(constant, outside)], least=size)
