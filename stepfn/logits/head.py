"""Making an `nn.Linear` defer its output."""

import types
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepfn.compat import torch_private
from stepfn.logits.deferred import Deferred
from stepfn.logits.lazy import LazyLogits, Report
from stepfn.trial.compare import is_running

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
    if torch.compiler.is_compiling():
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
        return LazyLogits.of_head(Deferred(hidden, weight, bias, weight.dtype), current.report)
    return F.linear(input, weight, bias)


def _operands(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """As the layer would take them now: autocast and the grad mode may end before the loss."""
    kind, operands = hidden.device.type, [hidden.clone(), weight, bias]
    if torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
        operands = [x if x is None else x.to(torch.get_autocast_dtype(kind)) for x in operands]
    return (
        operands if torch.is_grad_enabled() else [x if x is None else x.detach() for x in operands]
    )
