"""Following one pass through a model: which module runs, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from stepfn.core.loss import Loss, Terms
from stepfn.debug.value_tracker import badness
from stepfn.tensors import pytree


class Origin(NamedTuple):
    module: str | None
    what: str


class ModuleTracker:
    def __init__(self) -> None:
        self.backward: Origin | None = None  # of the first gradient that is not finite
        self._running: list[tuple[str, nn.Module]] = []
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
        self._running.append((name, module))

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._claim(output)
        self._running.pop()

    def place(self) -> tuple[str | None, str]:
        if not self._running:
            return None, "the loss function's own code"
        name, module = self._running[-1]
        return name, f"{repr(name) if name else 'the model itself'} ({type(module).__name__})"

    def _claim(self, tree: Any) -> None:
        """Autograd nodes behind these tensors that have no owner are the running module's."""
        waiting = [tensor.grad_fn for tensor in pytree.tensors(tree)]
        for node in waiting:
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                node.register_hook(partial(self._passed, node.name(), *self.place()))
                waiting += [parent for parent, _ in node.next_functions]

    def _passed(
        self, node: str, name: str | None, place: str, made: tuple[Tensor, ...], _: Any
    ) -> None:
        if self.backward is None and badness(made):
            what = f"the first value that is not finite arose in the backward pass of {place}"
            self.backward = Origin(name, f"{what}, in {node}")
