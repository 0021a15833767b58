"""Batch types that are more than a container of tensors: ours, and those that users register."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from stepfn.errors import ArgumentError, BatchError, check_function
from stepfn.tensors import pytree

T = TypeVar("T")
TensorFn = Callable[[Tensor], Tensor]

_PLAIN = (tuple, list, dict, bool, int, float, str, type(None))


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

    Args:
        cls: The class, which may be the whole batch or lie anywhere in it.
        count: `count(batch)` is its number of examples, by which a bare mean is weighted.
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
    if type(node) in _PLAIN:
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
