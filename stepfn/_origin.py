"""Following one pass through a model, to the module in which a value stops being finite."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _cut, _pytree
from ._loss import Loss
from ._terms import Terms


class Origin(NamedTuple):
    module: str | None
    what: str


def badness(tree: Any) -> int:
    """2 for NaN or infinity, 1 for nothing worse than -inf, and else 0."""
    tensors = [_cut.local(x).detach().to_dense() for x in _pytree.tensors(tree)]
    spoilt = [x[~x.isfinite()] for x in tensors if x.is_floating_point()]
    return max((int(len(x) > 0) + int((x != -torch.inf).any()) for x in spoilt), default=0)


class Tracker:
    def __init__(self) -> None:
        self.forward: dict[int, Origin] = {}  # the first for each badness
        self.backward: Origin | None = None
        self._running: list[tuple[str, nn.Module, int]] = []
        self._nodes: set[Any] = set()

    def watching(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        def watched(model: Any, *rest: Any) -> Any:
            hooks = []
            for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
                hooks.append(
                    module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
                )
                hooks.append(module.register_forward_hook(self._leave))
            try:
                result = loss_fn(model, *rest)
            finally:
                for hook in hooks:
                    hook.remove()
            totals = (
                [t.total for t in result.terms.values()] if isinstance(result, Terms) else result
            )
            self._claim(result.total if isinstance(result, Loss) else totals)
            return result

        return watched

    def _enter(self, name: str, module: nn.Module, *inputs: Any) -> None:
        self._claim(inputs)
        self._running.append((name, module, badness(inputs)))

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._claim(output)
        if (level := badness(output)) > self._running[-1][2]:
            name, place = self._place()
            what = f"the first value that is not finite arose in the forward pass of {place}"
            self.forward.setdefault(level, Origin(name, what))
        self._running.pop()

    def _place(self) -> tuple[str | None, str]:
        if not self._running:
            return None, "the loss function's own code"
        name, module, _ = self._running[-1]
        return name, f"{repr(name) if name else 'the model itself'} ({type(module).__name__})"

    def _claim(self, tree: Any) -> None:
        """Autograd nodes behind these tensors that have no owner are the running module's."""
        waiting = [tensor.grad_fn for tensor in _pytree.tensors(tree)]
        for node in waiting:
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                node.register_hook(partial(self._passed, node.name(), *self._place()))
                waiting += [parent for parent, _ in node.next_functions]

    def _passed(
        self, node: str, name: str | None, place: str, made: tuple[Tensor, ...], _: Any
    ) -> None:
        if self.backward is None and badness(made):
            what = f"the first value that is not finite arose in the backward pass of {place}"
            self.backward = Origin(name, f"{what}, in {node}")
