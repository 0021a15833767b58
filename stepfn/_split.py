"""Cutting a batch into microbatches.

Tensors and arrays are cut along their first dimension. A list is either a record (`[x, y]`) or a
sequence with an entry per example (texts, detection targets). Where its length and contents do
not tell which, the batch is refused: a wrong guess would train on the wrong targets in silence.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _pytree
from ._batch import Shared
from ._errors import BatchError
from ._stack import Batch

Path = tuple[Any, ...]

_OR_PRESPLIT = "or split the batch yourself and pass Microbatches([...])"


class Size(NamedTuple):
    """A batch's count of examples, and where it was read: from a tensor's rows or from a list."""

    examples: int
    path: Path
    has_rows: bool


def split(batch: Batch, count: int) -> list[tuple[Batch, int]]:
    """At most `count` non-empty microbatches with their sizes, which differ by one at most."""
    source = _size(batch)
    size, parts, start = source.examples, [], 0
    for index in range(count):
        if index >= size:
            break
        length = size // count + (1 if index < size % count else 0)
        parts.append((_cut(batch, (), start, start + length, source), length))
        start += length
    if not parts:
        _cut(batch, (), 0, 0, source)  # an empty batch is checked all the same
    return parts


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim > 0


def _rows(node: Any) -> list[int]:
    return [leaf.shape[0] for leaf in _pytree.leaves(node) if _has_rows(leaf)]


def _may_list_examples(node: Any, path: Path) -> bool:
    if not isinstance(node, (list, tuple)) or hasattr(node, "_fields"):
        return False
    if path:
        return True
    # The outermost one is a record, as a DataLoader makes it, unless it looks uncollated.
    if all(isinstance(entry, Mapping) for entry in node):
        return len(node) > 1 and all(entry.keys() == node[0].keys() for entry in node)
    return all(_pytree.children(entry) is None for entry in node) and not _rows(node)


def _is_record(node: Any) -> bool:
    """A tuple of tensors with equally many rows, such as `(h, c)`."""
    return isinstance(node, tuple) and all(map(_has_rows, node)) and len(set(_rows(node))) == 1


def _outline(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The leaves with rows, and the lists, that lie in no list of possible examples."""
    if _has_rows(node) or _may_list_examples(node, path):
        yield path, node
    else:
        for key, child in _pytree.children(node) or ():
            yield from _outline(child, (*path, key))


def _size(batch: Batch) -> Size:
    outline = list(_outline(batch, ()))
    for path, node in outline:
        if _has_rows(node):
            return Size(node.shape[0], path, True)
    for path, node in outline:
        if _is_record(node):
            return Size(node[0].shape[0], (*path, 0), True)
    for path, node in outline:
        if len(node) > 1 and len(set(_rows(batch))) == 1:
            raise _ambiguous(node, path)
        return Size(len(node), path, False)
    raise BatchError(
        f"The batch ({_pytree.summary(batch)}) holds no tensor or list to split. Use dicts, "
        f"tuples or dataclasses of tensors, {_OR_PRESPLIT}."
    )


def _cut(node: Any, path: Path, start: int, stop: int, source: Size) -> Any:
    size = source.examples
    if _has_rows(node):
        if node.shape[0] != size:
            raise BatchError(
                f"{_pytree.describe('batch', path)} has {node.shape[0]} rows, but "
                f"{_pytree.describe('batch', source.path)} has {size}, so the batch cannot be "
                "split. Mark a value that all microbatches need whole as Shared(value), "
                f"{_OR_PRESPLIT}."
            )
        return node[start:stop]
    if _may_list_examples(node, path) and len(node) == size and not _is_tuple_of_rows(node, size):
        if size > 1 and set(_rows(node)) == {size} and source.has_rows:
            raise _ambiguous(node, path)
        return node[start:stop]
    items = _pytree.children(node)
    if items is None:
        _check_opaque(node, path)
        return node
    cuts = [_cut(child, (*path, key), start, stop, source) for key, child in items]
    part = _pytree.rebuild(node, cuts)
    if getattr(node, "_encodings", None) is not None:  # a BatchEncoding keeps one per example
        part._encodings = node._encodings[start:stop]
    return part


def _is_tuple_of_rows(node: Any, size: int) -> bool:
    return _is_record(node) and node[0].shape[0] == size


def _ambiguous(node: Any, path: Path) -> BatchError:
    return BatchError(
        f"{_pytree.describe('batch', path)} could be {len(node)} examples, or {len(node)} fields "
        f"that each have a row per example. Put fields in a dict, stack examples in a tensor, "
        f"{_OR_PRESPLIT}."
    )


def _check_opaque(leaf: Any, path: Path) -> None:
    if isinstance(leaf, (Shared, Tensor, str, int, float)) or leaf is None:
        return
    if isinstance(leaf, PackedSequence) or _rows(getattr(leaf, "__dict__", None)):
        raise BatchError(
            f"{_pytree.describe('batch', path)} is {_pytree.summary(leaf)}, which holds tensors "
            f"but cannot be split. Mark it as Shared(value), {_OR_PRESPLIT}."
        )
