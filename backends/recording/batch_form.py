"""What must be equal for two batches to share a recording."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepfn import Shared
from stepfn._backend_api import Batch, pytree

from .state_form import NoForm

_CONSTANTS = (type(None), bool, int, float, str, torch.Size, torch.dtype)


def describe_batch(node: Any, device: torch.device, tensors: list[Tensor]) -> tuple[object, ...]:
    """Its form. The tensors are added to the list."""
    kind = type(node)
    if kind is Tensor:
        if node.requires_grad:
            raise NoForm("a tensor of the batch requires grad")
        if node.device != device:
            raise NoForm(f"a tensor of the batch is on {node.device}")
        if node.layout is not torch.strided or node.is_nested or node.is_conj() or node.is_neg():
            raise NoForm("a tensor of the batch is not a plain one")
        tensors.append(node)
        return node.shape, node.stride(), node.dtype
    if kind is tuple or kind is list:
        return kind, *[describe_batch(child, device, tensors) for child in node]
    if kind in _CONSTANTS:
        return kind, repr(node)  # which tells -0.0 from 0.0, and NaN from nothing
    if kind is Shared:
        return kind, describe_batch(node.value, device, tensors)
    if (items := pytree.children(node)) is None:
        raise NoForm(f"the batch holds {pytree.summary(node)}")
    return kind, *[(key, describe_batch(child, device, tensors)) for key, child in items]


def fill_batch(batch: Batch, tensors: Iterable[Any]) -> Batch:
    """The batch, with these in the places of the tensors that `describe_batch` lists."""
    remaining = iter(tensors)

    def swap(leaf: Any) -> Any:
        if isinstance(leaf, Shared):
            return Shared(fill_batch(leaf.value, remaining))
        return next(remaining) if isinstance(leaf, Tensor) else leaf

    return pytree.map_leaves(swap, batch)
