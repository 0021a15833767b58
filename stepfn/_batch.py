"""Batches: their markers, and how one is handed to a loss function."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _pytree, _torch
from ._errors import ArgumentError, BatchError
from ._stack import Batch


@attrs.frozen(init=False, eq=False)
class Microbatches:
    """A batch that is split already. `accumulate` takes its parts as they come."""

    parts: tuple[Batch, ...]

    def __init__(self, parts: Iterable[Batch]) -> None:
        if isinstance(parts, (Tensor, Mapping, str)) or not hasattr(parts, "__iter__"):
            raise ArgumentError(
                f"Microbatches takes a list of batches, not {_pytree.summary(parts)}. To split "
                "one batch into n, use accumulate(grads, n)."
            )
        object.__setattr__(self, "parts", tuple(parts))


_torch.register_pytree(
    Microbatches,
    lambda batch: ({"parts": batch.parts}, None),
    lambda children, _: Microbatches(children["parts"]),
)


@attrs.frozen(init=False, eq=False)
class Shared:
    """Marks a part of a batch, such as a causal mask, that every microbatch gets whole.

    The loss function sees the value itself.
    """

    value: Any

    def __init__(self, value: Any) -> None:
        object.__setattr__(self, "value", value)


def unmark(batch: Batch) -> Batch:
    """The batch without its `Shared` markers."""
    if not any(isinstance(leaf, Shared) for leaf in _pytree.leaves(batch)):
        return batch
    return _pytree.map_leaves(lambda x: unmark(x.value) if isinstance(x, Shared) else x, batch)


def moved(batch: Batch, move: Callable[[Tensor], Tensor]) -> Batch:
    """The batch with `move` applied to each tensor that belongs on the device."""

    def leaf(value: Any) -> Any:
        if isinstance(value, Shared):
            return Shared(moved(value.value, move))
        if isinstance(value, PackedSequence):  # whose batch_sizes stay on the host
            data, sizes, *indices = value
            return PackedSequence(move(data), sizes, *moved(indices, move))
        return move(value) if isinstance(value, Tensor) else value

    return _pytree.map_leaves(leaf, batch)


def check_devices(batch: Batch, device: torch.device, *, host_allowed: bool = True) -> None:
    """Refuse a tensor that is not with the state. Some models want lengths on the host."""
    if all(leaf.device == device for leaf in _pytree.tensors(batch)):
        return
    for path, leaf in _pytree.walk(batch):
        if not isinstance(leaf, Tensor) or leaf.device == device:
            continue
        if not (leaf.device.type == "cpu" and host_allowed):
            raise BatchError(
                f"{_pytree.describe('batch', path)} is on {leaf.device}, but the state is on "
                f"{device}. Move it with .to({str(device)!r})."
            )


def check_batches(name: str, data: object) -> None:
    if isinstance(data, Tensor | Mapping | str) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise BatchError(
            f"{name} is {_pytree.summary(data)}, not an iterable of batches. For one batch, pass "
            "[batch]."
        )
