"""The backward pass, for models that run backward passes of their own inside it too.

Reversible layers and reentrant checkpoints call `backward()` in a custom `autograd.Function`, and
cached losses in a hook. Their gradients arrive in `.grad`, and `torch.autograd.grad` may not visit
them at all.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.errors import ModelError
from stepfn.tensors.ops import graph_nodes


def differentiate(
    objective: Tensor, leaves: list[Tensor], attached: bool, reentrant: bool = False
) -> list[Tensor | None]:
    """The gradient of each leaf. With `reentrant`, the graph may hold custom functions."""
    live = [leaf for leaf in leaves if leaf.requires_grad]  # a loss may freeze some as it goes
    if not (live and objective.requires_grad):
        return [None] * len(leaves)
    with devices.no_autocast(objective.device):
        if reentrant and not attached:
            found = iter(_by_backward(objective, live))
        elif reentrant:
            with _refusing_backward(live):
                found = iter(_by_grad(objective, live, attached))
        else:
            found = iter(_by_grad(objective, live, attached))
    gradients = (
        found
        if len(live) == len(leaves)
        else [next(found) if leaf.requires_grad else None for leaf in leaves]
    )
    return [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]


def may_reenter(objective: Tensor, leaves: list[Tensor]) -> bool:
    """Whether the graph has a custom function, or a hook that `autograd.grad` would pass over."""
    nodes, own = graph_nodes(objective), set(map(id, leaves))
    others = [x.variable for x in nodes if hasattr(x, "variable") and id(x.variable) not in own]
    custom = [x for x in nodes if isinstance(x, torch.autograd.function.BackwardCFunction)]
    hooked = any(map(torch_private.gradient_hooks, others))
    return hooked or any(map(torch_private.is_custom_function, custom))


def _by_grad(objective: Tensor, leaves: list[Tensor], attached: bool) -> Sequence[Tensor | None]:
    return torch.autograd.grad(objective, leaves, allow_unused=True, create_graph=attached)


def _by_backward(objective: Tensor, leaves: list[Tensor]) -> list[Tensor | None]:
    """Other leaves, such as a teacher's weights, keep the `.grad` that they had."""
    reached = [node.variable for node in graph_nodes(objective) if hasattr(node, "variable")]
    before = [(leaf, leaf.grad) for leaf in (*leaves, *reached)]
    for leaf, _ in before:
        leaf.grad = None
    try:
        objective.backward()
        return [leaf.grad for leaf in leaves]
    finally:
        for leaf, gradient in before:
            leaf.grad = gradient


@contextmanager
def _refusing_backward(leaves: list[Tensor]) -> Iterator[None]:
    """Only a `backward()` accumulates into the tensors that the leaves stem from."""
    refusal = ModelError(
        "The model calls backward() inside its backward pass, as reversible layers and reentrant "
        "checkpointing do, so this step cannot be differentiated. Pass use_reentrant=False to "
        "checkpoint(), or detach the tensors of the state and the batch."
    )

    def refuse(_: object) -> None:
        raise refusal

    with ExitStack() as hooks:
        for node in graph_nodes(*[leaf.view_as(leaf) for leaf in leaves]):
            if hasattr(node, "variable"):
                hooks.enter_context(node.register_prehook(refuse))
        try:
            yield
        except RuntimeError as error:
            if "use_reentrant" in str(error):
                raise refusal from error
            raise
