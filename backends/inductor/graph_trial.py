"""The trial of a graph whose Python must not run twice, as it has side effects or graph breaks.

The kernels are compared with the graph that they were made from, on copies of its real inputs.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from stepfn._backend_api import (
    LATER,
    Attempt,
    Sandbox,
    Schedule,
    Summary,
    Verdict,
    compare,
    passes_trial,
)

from ..tracing import dynamo
from .input_mutation import Run


def tried_alone(graph: fx.GraphModule, compiled: Run, repeatable: bool) -> Run:
    """The backward pass of a `repeatable` graph must be one from its first run on."""
    schedule, nodes = Schedule([LATER]), graph.graph.find_nodes(op="placeholder")
    names, shared = [x.name for x in nodes], [dynamo.is_module_parameter(x) for x in nodes]

    def run(*args: Any) -> Any:
        is_real = all(type(x) in (Tensor, torch.nn.Parameter) for x in args if torch.is_tensor(x))
        trial = _Trial(names, shared, args, repeatable)
        if is_real and not passes_trial(schedule, lambda: trial(graph.forward, compiled)):
            return graph.forward(*args)
        return compiled(*args)

    return run


@attrs.frozen
class _Trial:
    _names: list[str]
    _shared: list[bool]  # whether an input is a weight
    _args: Sequence[Any]
    _repeatable: bool

    def __call__(self, plain: Run, compiled: Run) -> Verdict:
        found = [x.device for x in self._args if isinstance(x, Tensor) and not x.is_cpu]
        device, sandbox = found[0] if found else torch.device("cpu"), Sandbox()
        autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

        def summarise(function: Run, attempt: Attempt) -> Summary:
            inputs = [self._copy(index, attempt) for index in range(len(self._args))]
            # A checkpoint around the graph must not count what the trial saves.
            with saved_tensors_hooks(Tensor.detach, lambda x: x):
                with torch.autocast(device.type, *autocast, cache_enabled=False):
                    outputs = function(*inputs)
                return self._summary(inputs, outputs)

        def uncompiled(attempt: Attempt) -> Summary:
            with sandbox.watching():
                return summarise(plain, attempt)

        return compare(uncompiled, lambda attempt: summarise(compiled, attempt), sandbox, device)

    def _copy(self, index: int, attempt: Attempt) -> Any:
        """With the same strides, which the kernels take for granted. A weight is only read."""
        x = self._args[index]
        if not isinstance(x, Tensor) or x.layout != torch.strided or not x.numel():
            return x
        own, nudges = x.detach(), attempt.nudge and x.requires_grad
        if nudges or not self._shared[index]:
            span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
            memory = own.as_strided((span,), (1,))
            memory = attempt.nudged(memory) if nudges else memory.clone()
            own = memory.as_strided(x.shape, x.stride())
        return own.requires_grad_(x.requires_grad)

    def _summary(self, inputs: list[Any], outputs: Sequence[Any]) -> Summary:
        summary, named = Summary(), dict(zip(self._names, inputs, strict=True))
        summary.add_tree("results", list(outputs))
        real = dict(zip(self._names, self._args, strict=True))
        pairs = zip(named.items(), self._shared, strict=True)
        copies = {n: x for (n, x), shared in pairs if torch.is_tensor(x) and not shared}
        summary.add_tree("inputs", {n: x for n, x in copies.items() if not x.requires_grad}, real)
        roots = [x for x in outputs if isinstance(x, Tensor) and x.requires_grad]
        leaves = {n: x for n, x in named.items() if isinstance(x, Tensor) and x.requires_grad}
        if roots and leaves:
            # Not ones, under which the gradient of a softmax or a norm would vanish.
            slopes = [torch.arange(x.numel()).cos().view(x.shape).to(x) for x in roots]
            found = torch.autograd.grad(
                roots, [*leaves.values()], slopes, self._repeatable, allow_unused=True
            )
            summary.add_tree("the gradient of inputs", dict(zip(leaves, found, strict=True)))
        return summary.judge("the gradient of inputs")
