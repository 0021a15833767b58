"""Batches: their markers and types, and how one is copied and moved."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from stepfn.compat import devices, records, torch_private
from stepfn.errors import ArgumentError, BatchError, check_function
from stepfn.tensors import mirrors, pytree

T = TypeVar("T")
TensorFn = Callable[[Tensor], Tensor]

_PLAIN = (tuple, list, dict, bool, int, float, str, type(None))
_NO_TENSORS = (str, bytes, int, float, type(None), np.ndarray, np.generic)


class BatchType(NamedTuple):
    count: Callable[[Any], int]
    select: Callable[[Any, list[int]], Any] | None
    map_tensors: Callable[[Any, TensorFn], Any]
    elements: Callable[[Any], int] | None = None  # nodes or tokens, if examples differ in size


def register_batch(
    cls: type[T],
    *,
    count: Callable[[T], int],
    map_tensors: Callable[[T, TensorFn], T],
    select: Callable[[T, list[int]], T] | None = None,
) -> None:
    """Teach stepfn to count, copy, move and split batches of a class and its subclasses.

    Built in are torch_geometric's batches, which count their graphs, `PackedSequence`, which counts
    its sequences, and `TensorDict` and nested tensors, which count their first batch dimension. A
    single `Data` is one example. Other objects with tensors are not counted until they are
    registered.

    Args:
        cls: The class, which may be the whole batch or lie anywhere in it.
        count: `count(batch)` is its number of examples, by which a scalar loss is weighted.
        map_tensors: `map_tensors(batch, fn)` is a new batch with `fn(tensor)` in place of each
            tensor. It must leave `batch` as it is. stepfn copies and moves batches with it.
        select: `select(batch, indices)` is the batch of those examples. Without it, splitting
            raises `BatchError`.

    Examples:
        >>> class Bags:
        ...     def __init__(self, bags):
        ...         self.bags = bags
        >>> sf.register_batch(
        ...     Bags,
        ...     count=lambda batch: len(batch.bags),
        ...     map_tensors=lambda batch, fn: Bags([fn(bag) for bag in batch.bags]),
        ...     select=lambda batch, indices: Bags([batch.bags[i] for i in indices]),
        ... )
        >>> [len(part.bags) for part in sf.split(Bags([torch.ones(n) for n in (1, 2, 6)]), 2)]
        [2, 1]
    """
    if not isinstance(cls, type) or cls in (object, dict, list, tuple, Tensor):
        raise ArgumentError(f"cls must be the class of your own batches, not {cls!r}.")
    check_function("register_batch", "count", count)
    check_function("register_batch", "map_tensors", map_tensors)
    if select is not None:
        check_function("register_batch", "select", select)
    _TYPES[cls] = BatchType(count, select, map_tensors)


def batch_type(node: object) -> BatchType | None:
    if isinstance(node, Tensor):
        return _NESTED if node.is_nested else None
    if type(node) in _PLAIN or isinstance(node, (bytes, np.ndarray, np.generic)):
        return None
    container = isinstance(node, (tuple, list, dict))  # of whose bases Dynamo cannot read the names
    for cls in type(node).__mro__:
        if (found := _TYPES.get(cls) or (None if container else _third_party(cls))) is not None:
            return found
    return _TENSORDICT if getattr(type(node), "_is_tensorclass", False) else None


def _third_party(cls: type) -> BatchType | None:
    return _THIRD_PARTY.get((cls.__module__.split(".")[0], cls.__name__))


def tensor_attributes(node: object) -> dict[str, Any]:
    """The attributes that hold tensors, of an object whose class nobody has registered."""
    if isinstance(node, Tensor | nn.Module | type) or callable(node):
        return {}
    slots = [name for cls in type(node).__mro__ for name in getattr(cls, "__slots__", ())]
    names = [name for name in (*getattr(node, "__dict__", ()), *slots) if name != "__dict__"]
    values = {name: getattr(node, name, None) for name in names}
    return {name: value for name, value in values.items() if pytree.tensors(value)}


def _map_packed(packed: PackedSequence, fn: TensorFn) -> PackedSequence:
    data, sizes, *indices = packed  # The sizes stay on the host.
    return PackedSequence(fn(data), sizes, *pytree.map_tensors(fn, indices))


def _select_nested(nested: Tensor, indices: list[int]) -> Tensor:
    rows = nested.unbind()
    return torch.nested.as_nested_tensor([rows[i] for i in indices], layout=nested.layout)


def _map_graph(graph: Any, fn: TensorFn) -> Any:
    return copy.copy(graph).apply(fn)


def _select_graphs(graphs: Any, indices: list[int]) -> Any:
    """Only what was collated can be taken apart again."""
    keys, examples = graphs.keys(), graphs.to_data_list()
    followed = [key for key in keys if f"{key}_batch" in keys]
    collate = type(graphs).from_data_list
    if fault := pytree.mismatch("batch", graphs.to_dict(), collate(examples, followed).to_dict()):
        raise BatchError(
            f"The graphs cannot be split, as they were changed after collation: {fault}. Collate "
            "smaller batches and pass Microbatches([...]), or use register_batch()."
        )
    return collate([examples[i] for i in indices], followed)


def _with_batch_dim(data: Any) -> Any:
    return data if data.batch_dims else data.copy().auto_batch_size_(1)


_TENSORDICT = BatchType(
    count=lambda data: (*_with_batch_dim(data).batch_size, 1)[0],
    select=lambda data, indices: _with_batch_dim(data)[indices],
    map_tensors=lambda data, fn: data.apply(fn, device=None),
)

_NESTED = BatchType(
    count=lambda nested: nested.size(0),
    select=_select_nested,
    map_tensors=lambda nested, fn: fn(nested),
    elements=lambda nested: nested.values().numel(),
)

_TYPES: dict[type, BatchType] = {
    PackedSequence: BatchType(
        count=lambda packed: int(packed.batch_sizes[0]),
        select=None,
        map_tensors=_map_packed,
        elements=lambda packed: len(packed.data),
    )
}

# By package and class name, so that nothing has to be imported.
_THIRD_PARTY = {
    ("tensordict", "TensorDictBase"): _TENSORDICT,
    ("torch_geometric", "Batch"): BatchType(
        count=lambda graphs: graphs.num_graphs,
        select=_select_graphs,
        map_tensors=_map_graph,
        elements=lambda graphs: graphs.num_nodes,
    ),
    ("torch_geometric", "BaseData"): BatchType(
        count=lambda graph: 1, select=None, map_tensors=_map_graph, elements=lambda g: g.num_nodes
    ),
}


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
        records.fill(self, parts=tuple(parts))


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
        records.fill(self, value=value)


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
    if isinstance(batch, _NO_TENSORS):  # For an `is None`, Dynamo would guard its value.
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


def for_step(batch: Batch, device: torch.device) -> Batch:
    """The backend of a lazy device moves a batch itself, in a part for each device."""
    if device == devices.HOST and type(batch) in (tuple, list, dict):
        leaves = batch.values() if type(batch) is dict else batch
        if all(type(x) is Tensor and x.is_cpu for x in leaves):  # which is the usual case
            return type(batch)(batch)
    if devices.workplace(device) != device:
        return batch
    moved = to_device(batch, device)
    if device != devices.HOST:
        for source, sent in zip(batch_tensors(batch), batch_tensors(moved), strict=True):
            if type(source) is Tensor and source.is_cpu and source.ndim == 2:  # such as a mask
                # A loader may fill its buffer again. Floats are mostly features, too large to copy.
                mirrors.note_copy(sent, source if source.is_floating_point() else source.clone())
    return moved


def to_device(batch: Batch, device: torch.device | str) -> Batch:
    """The batch with `.to(device)` applied to each of its tensors.

    To a GPU they are sent from pinned memory on a stream of their own, beside the step before.

    Args:
        batch: Any batch.
        device: Where to.

    Examples:
        >>> loop.to_device({"x": torch.ones(2), "name": "first"}, "meta")["x"].device
        device(type='meta')
    """
    device = torch.device(device)
    if device.type != "cuda":
        return map_batch(batch, lambda x: x if x.device == device else x.to(device))
    main, side = torch.cuda.current_stream(device), _side_stream(device)

    def send(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
            return tensor.to(device)
        if not tensor.is_pinned():  # in its own memory format, such as channels_last
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(side):
            sent = tensor.to(device, non_blocking=True)
        sent.record_stream(main)
        return sent

    batch = map_batch(batch, send)
    main.wait_stream(side)
    return batch


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
