"""Making an `nn.Linear` defer its output.

Run as written, it returns a `LazyLogits`. Traced by Dynamo, it leaves a mark in the graph, which
`fuse_heads` joins with its cross-entropies.
"""

import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from stepfn.compat import devices, torch_private
from stepfn.errors import users_line
from stepfn.logits.chunked import CrossEntropy
from stepfn.logits.deferred import Deferred
from stepfn.tensors import pytree
from stepfn.trial.compare import is_running

Report = Callable[[str], None]
Call = tuple[str, Sequence[Any], dict[str, Any]]  # a tensor method's name and arguments

_OF_FORM = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "__hash__", "dtype", "device", "layout"),
    *("requires_grad", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse"),
    *("is_floating_point", "is_complex"),
}


class LazyLogits(Tensor):
    """Stands for deferred logits, and computes them when something needs their values.

    All that stem from the same head then get theirs, by the calls that made them. So views and
    writes in place behave as with plain tensors.
    """

    _recipe: Deferred
    _make: Callable[[], Tensor]
    _family: list[weakref.ref["LazyLogits"]]  # in the order in which they were made
    _report: Report
    _differentiable: bool
    _real: Tensor | None

    @staticmethod
    def of(recipe: Deferred, make: Callable[[], Tensor], family: Any, report: Report) -> Tensor:
        lazy: Tensor = _Placeholder.apply(recipe, *recipe.operands)  # type: ignore[no-untyped-call]
        vars(lazy).update(_recipe=recipe, _make=make, _family=family, _report=report, _real=None)
        vars(lazy)["_differentiable"] = torch.is_grad_enabled()
        family.append(weakref.ref(lazy))
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if args and isinstance(self := args[0], LazyLogits) and self._real is None:
            if name in _OF_FORM:
                with torch_private.as_plain_tensors():
                    return func(*args, **kwargs)
            if (result := self._without_values(func, name, args[1:], kwargs)) is not None:
                return result
        args, kwargs = pytree.map_tensors(lambda x: _values(x, name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that goes past `__torch_function__`. Autograd has seen the placeholder."""

        def values(x: Tensor) -> Tensor:
            return _values(x, str(func)).detach() if isinstance(x, cls) else x

        args, kwargs = pytree.map_tensors(values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _without_values(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
        has_others = any(isinstance(x, LazyLogits) for x in pytree.leaves((args, kwargs)))
        if has_others or self._differentiable != torch.is_grad_enabled() or torch_private.tracing():
            return None
        if func is F.cross_entropy:
            loss = CrossEntropy.of(self._recipe, args, kwargs)
            return None if loss is None else loss(self._recipe)
        if (recipe := self._recipe.after(name, args, kwargs)) is None:
            return None
        return self.of(
            recipe, lambda: func(self._real, *args, **kwargs), self._family, self._report
        )

    def computed(self, reader: str) -> Tensor:
        if self._real is None:
            self._report(f"{reader} reads them{users_line()}")
            device = self._recipe.hidden.device
            with torch_private.with_autograd(self._differentiable), devices.no_autocast(device):
                for member in self._family:
                    if (lazy := member()) is not None:
                        vars(lazy)["_real"] = vars(lazy)["_make"]()
        assert self._real is not None
        return self._real


def _values(tensor: Tensor, reader: str) -> Tensor:
    return tensor.computed(reader) if isinstance(tensor, LazyLogits) else tensor


def _name_of(func: Any) -> str:
    """For a property, its own."""
    name = getattr(func, "__name__", "")
    return str(getattr(func.__self__, "__name__", name) if name == "__get__" else name)


class _Placeholder(torch.autograd.Function):
    """Ties a `LazyLogits` to its operands, for a custom function that gets it as an input."""

    calls_backward = False

    @staticmethod
    def forward(ctx: Any, recipe: Deferred, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.form = recipe[3:]
        return torch_private.without_memory(
            LazyLogits, recipe.shape, recipe.dtype, recipe.hidden.device
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        recipe = Deferred._make([*ctx.saved_tensors, *ctx.form])
        return None, *recipe.gradients(lambda logits: logits, upstream)


# In a traced graph this marks the head. It is `F.linear`, unless a backend rewrites the graph.
torch.library.define("stepfn::head", "(Tensor hidden, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("stepfn::head", "CompositeImplicitAutograd", F.linear)


class _Pass(NamedTuple):
    report: Report  # hears why the logits are made whole
    compiled: bool


_current: ContextVar[_Pass | None] = ContextVar("pass", default=None)


@contextmanager
def deferring(layer: nn.Linear, report: Report, compiled: bool) -> Iterator[None]:
    token, table = _current.set(_Pass(report, compiled)), vars(layer)
    is_first = "forward" not in table
    table.setdefault("forward", types.MethodType(_forward, layer))
    try:
        yield
    finally:
        _current.reset(token)
        if is_first:
            del table["forward"]


def report_whole(reason: str) -> None:
    if (current := _current.get()) is not None:
        current.report(reason)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if torch_private.is_compiling():
        logits: Tensor = torch.ops.stepfn.head(*_operands(input, weight, bias))
        return logits
    current = _current.get()
    # Dynamo may take over again at any call, but not in the plain run of a trial.
    if current is None or (current.compiled and not is_running()):
        report_whole("the head runs outside the compiled graph")
    elif torch_private.transforming() or torch_private.in_custom_function():
        report_whole("the head runs inside a transform or a custom autograd function")
    elif type(input) is not Tensor or input.is_nested or type(weight.detach()) is not Tensor:
        report_whole("the head's input or weight is no plain tensor")
    else:
        hidden, weight, bias = _operands(input, weight, bias)
        recipe = Deferred(hidden, weight, bias, weight.dtype)
        return LazyLogits.of(recipe, lambda: F.linear(*recipe.operands), [], current.report)
    return F.linear(input, weight, bias)


def _operands(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """As the layer would take them now: autocast and the grad mode may end before the loss."""
    kind, operands = hidden.device.type, [hidden.clone(), weight, bias]
    if torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
        operands = [x if x is None else x.to(torch.get_autocast_dtype(kind)) for x in operands]
    return (
        operands if torch.is_grad_enabled() else [x if x is None else x.detach() for x in operands]
    )


class _NeedsValues(Exception):
    pass


def fuse_heads(graph: fx.GraphModule) -> None:
    """Fuse each head with its cross-entropies, unless something else reads its output."""
    for head in [node for node in graph.graph.nodes if node.target is torch.ops.stepfn.head]:
        hidden, weight, bias = _examples(head.args)
        try:
            if not all(map(torch_private.stands_for_plain_tensor, (hidden, weight))):
                raise _NeedsValues("the head's input or weight is no plain tensor")
            losses = _losses_of(head, Deferred(hidden, weight, bias, weight.dtype), [])
        except _NeedsValues as reason:
            report_whole(str(reason))
            continue
        for node, calls in losses:
            node.target, node.args, node.kwargs = _fused, (head.args, calls), {}
        _prune(head)
        graph.recompile()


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
