"""Making an `nn.Linear` return lazy logits.

Under Dynamo it leaves a mark in the graph, and a backend puts the lazy head in its place. Lazy
logits cannot leave a graph. So in a loss with graph breaks the head stays outside the graphs, and
so does each call on its logits.
"""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from stepfn.compat import torch_private
from stepfn.errors import warn
from stepfn.logits.lazy import Watch, hides_recipes, lazy_linear, values_of

_MOST_DECODED = 1024
_watches: ContextVar[tuple[Watch, ...]] = ContextVar("watches", default=())

# It is `F.linear`, unless a backend rewrites the graph.
torch.library.define(
    "stepfn::head", "(Tensor hidden, Tensor weight, Tensor? bias, str name) -> Tensor"
)
torch.library.impl("stepfn::head", "CompositeImplicitAutograd", lambda *args: F.linear(*args[:3]))


def forward_slot(layer: nn.Linear) -> str | None:
    """The attribute through which `nn.Linear.forward` is reached, or `None` if it is not.

    A hook of Accelerate's takes the place of `forward`, and keeps the old one under another name.
    """
    for name, value in vars(layer).items():
        if getattr(value, "__func__", None) in (nn.Linear.forward, _forward):
            return name
    is_plain = "forward" not in vars(layer) and type(layer).forward is nn.Linear.forward
    return "forward" if is_plain else None


@contextmanager
def deferring(layers: Sequence[nn.Linear], watch: Watch) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_watches.reset, _watches.set((*_watches.get(), watch)))
        for layer in layers:
            table, slot = vars(layer), forward_slot(layer) or "forward"
            if "fused_watch" in table:
                watch.was_called = True  # An outer call, or another thread's, has it in hand.
                continue
            old = table.get(slot)
            undo.callback(table.pop if old is None else table.__setitem__, slot, old)
            undo.callback(table.pop, "fused_watch")
            # Of a `partial`, Dynamo would guard the identity.
            table.update({slot: types.MethodType(_forward, layer), "fused_watch": watch})
        yield
    watch.close()


def has_fused_head() -> bool:
    return bool(_watches.get())


@torch_private.never_compiled_alone
def _forward(layer: Any, input: Tensor) -> Tensor:
    watch = layer.fused_watch
    if torch_private.is_compiling():
        if not torch_private.from_graph(_stays_out):
            logits: Tensor = torch.ops.stepfn.head(input, layer.weight, layer.bias, watch.name)
            return logits
        torch_private.graph_break()
    return _head(watch, input, layer.weight, layer.bias)


def _head(watch: Watch, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    watch.was_called, hidden = True, values_of(hidden, "another fused layer")
    # `generate` reads the logits of one position, which are few.
    is_decoding = not torch.is_grad_enabled() and hidden.ndim == 3 and hidden.shape[1] == 1
    if hidden.ndim == 1 or (is_decoding and hidden.shape[0] <= _MOST_DECODED):
        return F.linear(hidden, weight, bias)
    if hides_recipes():
        watch.note("the head runs in a transform or a custom autograd function. Call it outside")
    elif hidden.is_nested or not all(map(_is_plain, (hidden, weight))):
        watch.note("the head's weight or input is quantized, sharded or nested. Keep it plain")
    else:
        return lazy_linear(*_operands(hidden, weight, bias), watch)
    return F.linear(hidden, weight, bias)


def _is_plain(tensor: Tensor) -> bool:
    return torch_private.is_stand_in(tensor) or type(tensor.detach()) is Tensor


def _operands(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    """As the layer would take them now."""
    kind, operands = hidden.device.type, [hidden.clone(), weight, bias]
    if torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
        operands = [x if x is None else x.to(torch.get_autocast_dtype(kind)) for x in operands]
    if not torch.is_grad_enabled():
        operands = [x if x is None else x.detach() for x in operands]
    return tuple(operands)  # type: ignore[return-value]


# In a traced graph


_is_traced: ContextVar[Callable[[], bool]] = ContextVar("is_traced")


@contextmanager
def heads_traced_if(condition: Callable[[], bool]) -> Iterator[None]:
    """For a backend. Dynamo asks at each head, and breaks its graph if the answer is no."""
    token = _is_traced.set(condition)
    try:
        yield
    finally:
        _is_traced.reset(token)


def _stays_out(_: fx.Graph) -> list[Any]:
    return [] if _is_traced.get(lambda: True)() else [True]


def warn_in_users_graph(_: fx.Graph) -> list[Any]:
    """While Dynamo traces a `fuse_head`. In a graph of ours, its trial gives the warning."""
    if _is_traced.get(None) is None:
        warn("No head is fused inside your own torch.compile. Use stepfn.compile on the step.")
    return []


def heads_in(graph: fx.Graph) -> list[fx.Node]:
    """The marks, in order, or the lazy heads that have taken their place."""
    return [x for x in graph.nodes if x.target in (torch.ops.stepfn.head, _traced_head)]


def make_heads_lazy(graph: fx.Graph) -> None:
    lazy = set(heads_in(graph))
    for node in list(graph.nodes):
        if node.target is torch.ops.stepfn.head:
            node.target = _traced_head
        elif node.op != "output" and lazy.intersection(node.all_input_nodes):
            lazy.add(node)
    output = graph.output_node()
    for node in [x for x in output.all_input_nodes if x in lazy]:
        with graph.inserting_after(node):
            values = graph.call_function(values_of, (node, "code after the loss"))
        values.meta.update(node.meta)
        output.replace_input_with(node, values)


def _traced_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
    watch = next((x for x in _watches.get() if x.name == name), None) or Watch(name, 0, False)
    return _head(watch, hidden, weight, bias)
