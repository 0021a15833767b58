"""`per_token`: any function of each token's logits."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from stepfn.compat import torch_private
from stepfn.errors import ArgumentError, LossError, check_function
from stepfn.logits.chunked import in_chunks, slice_rows
from stepfn.logits.deferred import ByRow, Deferred
from stepfn.logits.head import heads_in, make_heads_lazy
from stepfn.logits.lazy import LazyLogits, can_defer, recipe_or_values, unread, values_of
from stepfn.tensors import pytree
from stepfn.tensors.pytree import Tree

T = TypeVar("T")


@torch_private.never_compiled_alone
def per_token(fn: Callable[..., T], logits: Tensor, *others: Tensor) -> T:
    """Apply a function to each token's logits. Under `fuse_head` they are never all held.

    It equals `fn` on all the tokens, with their dimensions flattened into one and then restored,
    and so do its gradients. Under `fuse_head`, `fn` is called on a few tokens at a time, and again
    in the backward pass. So it must treat each token by itself, and draw no random numbers.

    Args:
        fn: Takes logits of shape `(tokens, classes)` and the same rows of `others`. It returns a
            tensor with a row for each token, or a tuple or dict of those.
        logits: Of shape `(..., classes)`.
        *others: Tensors whose shapes begin with the same `...`, such as labels or the logits of a
            second head.

    Raises:
        ArgumentError: If the shapes do not agree.
        LossError: If `fn` does not give a row for each token, or is found to mix the tokens.

    Examples:
        >>> def scores(logits, labels):
        ...     log_probs = logits.log_softmax(-1)
        ...     entropy = -(log_probs.exp() * log_probs).sum(-1)
        ...     return log_probs.gather(-1, labels[:, None])[:, 0], entropy
        >>> log_probs, entropy = sf.per_token(scores, torch.zeros(2, 3, 4), torch.ones(2, 3).long())
        >>> entropy.shape, round(entropy[0, 0].exp().item())
        (torch.Size([2, 3]), 4)
    """
    check_function("per_token", "fn", fn)
    tensors = (logits, *others)
    if torch_private.is_compiling() and any(isinstance(x, LazyLogits) for x in tensors):
        torch_private.graph_break()
    if not all(isinstance(x, Tensor) for x in tensors) or logits.ndim < 2:
        raise ArgumentError(
            "per_token() takes logits of shape (..., classes), and then other tensors. Give fn "
            "anything else with functools.partial."
        )
    tokens = logits.shape[:-1]
    for x in others:
        if x.shape[: len(tokens)] != tokens:
            raise ArgumentError(
                f"per_token() got logits for tokens of shape {tuple(tokens)}, and a tensor of "
                f"shape {tuple(x.shape)}. Slice or expand it so that it has a row for each token."
            )
    if not torch_private.is_compiling() and (lazies := unread(tensors)) and can_defer():
        size = slice_rows(logits.shape[-1], logits.device)
        checked = _checked_once(fn) if lazies[0].watch.is_first else fn
        return _chunked(checked, size, tensors)  # type: ignore[no-any-return]
    rows = [x.flatten(0, len(tokens) - 1) for x in tensors]
    is_marked = torch_private.is_compiling() and torch_private.from_graph(_wants_marks)
    result = _marked(fn, rows) if is_marked else _with_a_row_each(fn, *rows)
    return pytree.map_tensors(lambda x: x.unflatten(0, tokens), result)  # type: ignore[no-any-return]


def _with_a_row_each(fn: Callable[..., Tree], *rows: Tensor) -> Tree:
    result = fn(*rows)
    for x in pytree.tensors(result):
        if x.shape[:1] != rows[0].shape[:1]:
            raise LossError(
                f"The function of per_token() got {len(rows[0])} tokens, and returned a tensor of "
                f"shape {tuple(x.shape)}. Return a row for each token, and sum or average after."
            )
    return result


def _chunked(fn: Callable[..., Tree], size: int, tensors: Any, outside: Any = ()) -> Tree:
    """`fn` gets the rows of `tensors`, and then all of `outside`."""
    tokens, count = tensors[0].shape[:-1], len(tensors)

    def argument(x: Tensor) -> Deferred | ByRow:
        found = recipe_or_values(x)
        if isinstance(found, Deferred) and not found.transposed and found.tokens == tokens:
            return found
        return ByRow(values_of(x, "per_token, along another dimension than the last,"))

    def on_rows(*args: Any) -> Tree:
        # It may write to its arguments, and must leave the block of logits as it is.
        own = [x.clone() for x in args[:count]]
        return _with_a_row_each(lambda *rows: fn(*rows, *args[count:]), *own)

    args = [*map(argument, tensors), *values_of(outside, "the function of per_token")]
    return in_chunks(on_rows, args, {}, tensors[0], size, is_users=True)


def _checked_once(fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """On its first slice, raise if half of the rows give other results by themselves."""
    is_due = True

    def floats(rows: Any, count: int) -> list[Tensor]:
        device = rows[0].device
        devices = [] if device.type == "cpu" else [device]
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
            found = pytree.tensors(_with_a_row_each(fn, *[x[:count].clone() for x in rows]))
        return [x.float().nan_to_num(0, 0, 0) for x in found if x.is_floating_point()]

    def checked(*rows: Tensor) -> Tree:
        nonlocal is_due
        if is_due and (half := len(rows[0]) // 2) > 1:
            is_due = False
            for among_all, alone in zip(floats(rows, 2 * half), floats(rows, half), strict=True):
                if (among_all[:half] - alone).norm() > 0.05 * alone.norm() + 1e-3:
                    raise LossError(
                        "The function of per_token() gives a token another result among fewer "
                        "tokens, so it cannot run in chunks. Take a mean, a count or a deviation "
                        "over the tokens outside of it, and draw any noise there too."
                    )
        return fn(*rows)

    return checked


# Dynamo bakes the count of rows into a graph. So the function is traced twice between three marks:
# on all the tokens, which is right for any backend, and on one slice. Ours keep only the second.

torch.library.define("stepfn::mark", "(Tensor[] tensors) -> ()")
torch.library.impl("stepfn::mark", "CompositeImplicitAutograd", lambda tensors: None)


def _marks_in(graph: fx.Graph) -> list[fx.Node]:
    return [x for x in graph.nodes if x.target is torch.ops.stepfn.mark]


def _wants_marks(graph: fx.Graph) -> list[Any]:
    return [True] if heads_in(graph) and len(_marks_in(graph)) % 3 == 0 else []


def _marked(fn: Callable[..., Tree], rows: list[Tensor]) -> Tree:
    size = slice_rows(rows[0].shape[-1], rows[0].device)
    torch.ops.stepfn.mark(rows)
    result = _with_a_row_each(fn, *rows)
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
            new = graph.call_function(_item, (call, index))
            new.meta.update(old.meta)
            old.replace_all_uses_with(new, lambda user: user > call)
    for node in reversed(inside):
        if not node.users:
            graph.erase_node(node)


def _item(results: list[Tensor], index: int) -> Tensor:
    return results[index]


def _traced(body: Callable[..., Any], size: int, rows: list[Tensor], outside: list[Any]) -> Tree:
    """`body` takes exactly `size` rows, so a last slice is filled up with its own."""
    count = len(rows)

    def on_slice(*args: Any) -> list[Tensor]:
        if (given := len(args[0])) < size:
            again = torch.arange(size, device=args[0].device) % given
            args = (*[x[again] for x in args[:count]], *args[count:])
        return [x[:given] for x in body(*args)]

    kinds: dict[type, Any] = {torch.SymInt: int, torch.SymFloat: float}  # to outlive the trace
    numbers = [kinds[type(x)](x) if type(x) in kinds else x for x in outside]
    return _chunked(on_slice, size, rows, numbers)
