"""Fusing each head with its cross-entropies, in a graph that Dynamo has traced."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from stepfn.compat import torch_private
from stepfn.logits.cross_entropy import CrossEntropy
from stepfn.logits.deferred import Deferred
from stepfn.logits.head import report_whole

Call = tuple[str, Sequence[Any], dict[str, Any]]  # a tensor method's name and arguments


class _NeedsValues(Exception):
    pass


def fuse_heads(graph: fx.GraphModule) -> None:
    """Only a head whose output nothing else reads is changed."""
    for head in [node for node in graph.graph.nodes if node.target is torch.ops.stepfn.head]:
        try:
            losses = _losses_of(head, _recipe(head), [])
        except _NeedsValues as reason:
            report_whole(str(reason))
            continue
        for node, calls in losses:
            node.target, node.args, node.kwargs = _fused, (head.args, calls), {}
        _prune(head)
        graph.recompile()


def _recipe(head: fx.Node) -> Deferred:
    hidden, weight, bias = _examples(head.args)
    if not all(map(torch_private.stands_for_plain_tensor, (hidden, weight))):
        raise _NeedsValues("the head's input or weight is no plain tensor")
    return Deferred(hidden, weight, bias, weight.dtype)


def _losses_of(node: fx.Node, logits: Deferred, calls: list[Call]) -> list[tuple[fx.Node, Any]]:
    """Each cross-entropy that the node leads to, with the calls from the head up to and with it."""
    found = []
    for user in node.users:
        name = str(getattr(user.target, "__name__", user.target))
        value = _examples(user)
        if user.op == "output":
            raise _NeedsValues("they leave the graph, as at a graph break")
        if name in ("size", "dim", "getattr") and not isinstance(value, Tensor):
            continue
        first, *rest = user.args[::-1] if name == "mul" and user.args[0] is not node else user.args
        call, given = (name, rest, dict(user.kwargs)), _examples((rest, user.kwargs))
        if first is node and getattr(value, "requires_grad", None) == _examples(node).requires_grad:
            if user.target is F.cross_entropy and CrossEntropy.of(logits, *given) is not None:
                found.append((user, [*calls, call]))
                continue
            if (later := logits.after(name, *given)) is not None:
                found += _losses_of(user, later, [*calls, call])
                continue
        raise _NeedsValues(f"{name} reads them")
    return found


def _examples(arguments: Any) -> Any:
    return fx.node.map_arg(arguments, lambda node: node.meta.get("example_value"))


def _prune(node: fx.Node) -> None:
    """What is left for the sake of its shape is dropped by the compiler."""
    for user in list(node.users):
        if isinstance(_examples(user), Tensor):
            _prune(user)
    if not node.users:
        node.graph.erase_node(node)


def _fused(operands: Sequence[Any], calls: Sequence[Call]) -> Tensor:
    hidden, weight, bias = operands
    first: Any = Deferred(hidden, weight, bias, weight.dtype)
    logits = functools.reduce(lambda x, call: x.after(*call), calls[:-1], first)
    loss = CrossEntropy.of(logits, *calls[-1][1:])
    assert loss is not None
    return loss(logits)
