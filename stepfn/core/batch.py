"""Batches: their markers, and how one is handed to a loss function."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import attrs
import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core.batch_types import batch_type, tensor_attributes
from stepfn.errors import ArgumentError, BatchError
from stepfn.tensors import pytree

Batch: TypeAlias = Any


@attrs.frozen(init=False, eq=False)
class Microbatches:
    """A batch that is split already. `accumulate` takes its parts as they come.

    Args:
        parts: Batches of any sizes and shapes. `None` is an empty one.

    Examples:
        >>> grads = sf.accumulate(sf.grad(lambda w, x: (w * x).mean()))
        >>> parts = sf.Microbatches([torch.tensor([4.0]), torch.zeros(3)])
        >>> grads(grads.init(torch.zeros(())), parts).mean()
        tensor(1.)
    """

    parts: tuple[Batch, ...]

    def __init__(self, parts: Iterable[Batch]) -> None:
        if isinstance(parts, (Tensor, Mapping, str)) or not hasattr(parts, "__iter__"):
            raise ArgumentError(
                f"Microbatches takes a list of batches, not {pytree.summary(parts)}. To split "
                "one batch into n, use accumulate(grads, n)."
            )
        object.__setattr__(self, "parts", tuple(parts))


torch_private.register_pytree(
    Microbatches,
    lambda batch: ({"parts": batch.parts}, None),
    lambda children, _: Microbatches(children["parts"]),
)


@attrs.frozen(init=False, eq=False)
class Shared:
    """Marks a part of a batch, such as a causal mask, that every microbatch gets whole.

    Args:
        value: Anything. The loss function sees the value itself.

    Examples:
        >>> sf.split((torch.arange(2), sf.Shared(torch.ones(3))), 2)[0]
        (tensor([0]), Shared(value=tensor([1., 1., 1.])))
    """

    value: Any

    def __init__(self, value: Any) -> None:
        object.__setattr__(self, "value", value)


def unmark(batch: Batch) -> Batch:
    """The batch without its `Shared` markers."""
    if not any(isinstance(leaf, Shared) for leaf in pytree.leaves(batch)):
        return batch
    return pytree.map_leaves(lambda x: unmark(x.value) if isinstance(x, Shared) else x, batch)


def map_batch(batch: Batch, move: Callable[[Tensor], Tensor]) -> Batch:
    """A new batch with `move` applied to each tensor that belongs on the device."""
    if isinstance(batch, Tensor):
        return move(batch)
    if isinstance(batch, Shared):
        return Shared(map_batch(batch.value, move))
    if (kind := batch_type(batch)) is not None:
        return kind.map_tensors(batch, move)
    if (items := pytree.children(batch)) is not None:
        return pytree.rebuild(batch, [map_batch(child, move) for _, child in items])
    if batch is None or isinstance(batch, (str, int, float)):
        return batch
    if not (attributes := tensor_attributes(batch)):
        return batch
    twin = copy.copy(batch)
    for name, value in attributes.items():
        object.__setattr__(twin, name, map_batch(value, move))
    return twin


def batch_tensors(batch: Batch) -> list[Tensor]:
    """Those that `moved` would move."""
    found: list[Tensor] = []
    for leaf in pytree.leaves(batch):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        else:
            map_batch(leaf, lambda tensor: (found.append(tensor), tensor)[1])  # type: ignore[func-returns-value]
    return found


def batch_shapes(batch: Batch) -> list[object]:
    return [x.size(0) if x.is_nested else x.shape for x in batch_tensors(batch)]


def check_devices(batch: Batch, device: torch.device, *, host_allowed: bool = True) -> None:
    """Refuse a tensor that is not with the state. Some models want lengths on the host."""
    if all(leaf.device == device for leaf in pytree.tensors(batch)):
        return
    for path, leaf in pytree.walk(batch):
        if not isinstance(leaf, Tensor) or leaf.device == device:
            continue
        if not (leaf.device.type == "cpu" and host_allowed):
            raise BatchError(
                f"{pytree.describe('batch', path)} is on {leaf.device}, but the state is on "
                f"{device}. Move it with .to({str(device)!r})."
            )


def check_batches(name: str, data: object) -> None:
    if isinstance(data, Tensor | Mapping | str) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise BatchError(
            f"{name} is {pytree.summary(data)}, not an iterable of batches. For one batch, pass "
            "[batch]."
        )
