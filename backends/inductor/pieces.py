"""The right gradient through a compiled piece of a loss that has graph breaks.

A piece is a single node to autograd, which is wrong in two cases, and in silence. It passes zeros
back from an output that the loss ignores, so that unused parameters seem used and decay. And it
cannot be differentiated twice, as a gradient penalty needs. A hook on the node corrects both, by
running the piece's graph again, uncompiled. A graph holds no Python, so no side effect is repeated.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction

from stepfn._backend_api import CannotCompile, torch_private

from ..tracing import dynamo
from .input_mutation import copy_saved_tensors
from .lowering import Reporter

Gradients = tuple[Tensor | None, ...]

_SMALL = 4096  # elements: counters and running statistics, which are often written, are copied


class Piece:
    def __init__(
        self, graph: fx.GraphModule, compiled: Callable[..., Any], report: Reporter
    ) -> None:
        self._graph, self._compiled, self._report = graph, compiled, report
        nodes = graph.graph.find_nodes(op="placeholder")
        self._is_parameter = [dynamo.is_module_parameter(node) for node in nodes]
        self._reached: dict[frozenset[int], list[bool]] = {}  # the inputs, by the outputs in use

    def __call__(self, *args: Any) -> Any:
        is_parameter = [
            known or (isinstance(x, Tensor) and x.requires_grad and x.is_leaf)
            for known, x in zip(self._is_parameter, args, strict=True)
        ]
        rerun = _Rerun(self._graph, args, is_parameter)
        outputs = self._compiled(*args)
        if (node := rerun.connect(outputs)) is not None:
            parameters = [x for x, known in zip(args, is_parameter, strict=True) if known]
            copy_saved_tensors(node, shared_with=[*args, *outputs], but=parameters)
            node.register_hook(partial(self._correct, rerun))
        return outputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _correct(self, rerun: "_Rerun", gradients: Gradients, incoming: Gradients) -> Gradients:
        used = frozenset(index for index in rerun.outputs if incoming[index] is not None)
        if torch.is_grad_enabled():  # create_graph=True
            if rerun.is_stale():
                raise CannotCompile(
                    "a gradient is taken inside it, through a tensor that it has changed"
                )
            if dynamo.has_custom_function(self._graph):
                raise CannotCompile("a gradient is taken inside it, through a custom function")
            self._report.slower(
                "takes a gradient across a graph break, so parts of it run again uncompiled. "
                "Remove the break that compile_report(step) names, or use backend='eager'"
            )
            return _keeping_none(gradients, rerun.gradients(incoming))
        if len(used) == len(rerun.outputs):
            return gradients
        if used not in self._reached:
            self._reached[used] = [g is not None for g in rerun.gradients(incoming)]
        gradients = tuple(
            g if reached else None
            for g, reached in zip(gradients, self._reached[used], strict=True)
        )
        # The zeros from an unused output are NaN where its derivative is infinite.
        if _all_finite(gradients) or rerun.is_stale():
            return gradients
        return _keeping_none(gradients, rerun.gradients(incoming))


class _Rerun:
    """What it takes to repeat one call of a piece. It must not hold the node, which holds it."""

    def __init__(
        self, graph: fx.GraphModule, args: Sequence[Any], is_parameter: list[bool]
    ) -> None:
        self._graph = graph
        self._args = list(args)
        self._versions: dict[int, int] = {}
        for index, x in enumerate(args):
            if isinstance(x, Tensor) and not is_parameter[index]:
                if not x.requires_grad and x.numel() <= _SMALL:
                    self._args[index] = x.clone()
                self._versions[index] = torch_private.version(self._args[index])
        devices = {x.device for x in args if isinstance(x, Tensor)}
        self._device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self._generators = _generator_states(self._device)
        kind = self._device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # For each output of the node, the graph's output that it is, or is the base of.
        self.outputs: dict[int, tuple[int, bool]] = {}
        self._inputs: list[int | None] = []  # and for each input, the argument

    def connect(self, outputs: Sequence[Any]) -> Any:
        """Find the call's node in the autograd graph, if it has one, and match up its edges."""
        earlier = {x.grad_fn for arg in self._args for x in _with_base(arg)}
        node: Any = None
        for index, output in enumerate(outputs):
            for x in _with_base(output):
                if isinstance(x.grad_fn, BackwardCFunction) and x.grad_fn not in earlier:
                    node = x.grad_fn
                    self.outputs.setdefault(x.output_nr, (index, x is not output))
        if node is not None:
            places = {
                (id(x), 0) if x.is_leaf else (x.grad_fn, x.output_nr): index
                for index, x in enumerate(self._args)
                if isinstance(x, Tensor) and x.requires_grad
            }
            self._inputs = [
                places.get((id(parent.variable) if hasattr(parent, "variable") else parent, slot))
                for parent, slot in node.next_functions
            ]
        return node

    def is_stale(self) -> bool:
        return any(torch_private.version(self._args[i]) != old for i, old in self._versions.items())

    def gradients(self, incoming: Gradients) -> Gradients:
        """What plain autograd gives for the node's inputs."""
        with (
            torch.enable_grad(),
            torch.autocast(self._device.type, *self._autocast, cache_enabled=False),
            _generators_at(self._device, self._generators),
        ):
            args = [self._alias(index) for index in range(len(self._args))]
            results = self._graph(*args)
        seeds = [
            (_with_base(results[index])[-1 if is_base else 0], incoming[slot])
            for slot, (index, is_base) in self.outputs.items()
            if incoming[slot] is not None
        ]
        if not (seeds := [(x, g) for x, g in seeds if x.requires_grad]):
            return (None,) * len(self._inputs)
        roots, vectors = zip(*seeds, strict=True)
        inputs = [args[index] for index in self._inputs if index is not None]
        again = torch.is_grad_enabled()
        found = iter(
            torch.autograd.grad(roots, inputs, vectors, create_graph=again, allow_unused=True)
        )
        return tuple(None if index is None else next(found) for index in self._inputs)

    def _alias(self, index: int) -> Any:
        """A node of its own, since one argument may stem from another, or a copy to write to."""
        x = self._args[index]
        if isinstance(x, Tensor) and x.requires_grad:
            return x.view_as(x)
        return x.clone() if index in self._versions else x


def _with_base(value: object) -> list[Tensor]:
    if not isinstance(value, Tensor):
        return []
    return [value] if (base := dynamo.view_base(value)) is None else [value, base]


def _keeping_none(old: Gradients, new: Gradients) -> Gradients:
    """A hook may not give a gradient that autograd has not asked for."""
    return tuple(None if a is None else b for a, b in zip(old, new, strict=True))


def _all_finite(gradients: Gradients) -> bool:
    sums = [
        g.sum(dtype=torch.promote_types(g.dtype, torch.float32)) for g in gradients if g is not None
    ]
    return not sums or bool(sum(sums[1:], sums[0]).isfinite())


def _generator_states(device: torch.device) -> list[Tensor]:
    if device.type == "cpu":
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


@contextmanager
def _generators_at(device: torch.device, states: list[Tensor]) -> Iterator[None]:
    with torch.random.fork_rng([device] * len(states[1:]), device_type=device.type):
        torch.set_rng_state(states[0])
        for state in states[1:]:
            torch.get_device_module(device).set_rng_state(state, device)
        yield
