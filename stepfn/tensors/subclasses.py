"""Frozen weights of a tensor subclass, such as quantized ones, which a copy may alter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import is_dtensor


def is_subclass(tensor: Tensor) -> bool:
    """DTensors, and the stand-ins that torch traces with, count as plain."""
    kind = type(tensor)
    if kind is Tensor or kind is nn.Parameter or is_dtensor(tensor):
        return False
    if kind.__module__.startswith("torch."):
        return False
    return _has_parts(tensor) or kind.__torch_function__ is not _PLAIN


_PLAIN = nn.Parameter.__torch_function__


def plain_parts(tensor: Any) -> Tree:
    """The tensor itself, or a dict of the tensors that it is made of."""
    if not is_subclass(tensor):
        return tensor
    if not _has_parts(tensor):
        return torch.Tensor.as_subclass(tensor, Tensor)
    return {name: plain_parts(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]}


def map_parts(fn: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """A tensor of the same class, made of `fn(part)` for each of its parts."""
    if not (is_subclass(tensor) and _has_parts(tensor)):
        return fn(tensor)
    names, settings = tensor.__tensor_flatten__()
    parts = {name: map_parts(fn, getattr(tensor, name)) for name in names}
    new: Tensor = type(tensor).__tensor_unflatten__(parts, settings, tensor.shape, tensor.stride())
    vars(new).update({key: value for key, value in vars(tensor).items() if key not in vars(new)})
    return new


def _has_parts(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")
