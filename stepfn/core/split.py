"""Counting a batch's examples, and cutting it into microbatches.

Tensors and arrays are cut along their first dimension. A list is either a record (`[x, y]`) or a
sequence with an entry per example (texts, detection targets). Where its length and contents do
not tell which, the batch is refused: a wrong guess would train on the wrong targets in silence.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepfn.core.batch import Batch, Microbatches, Shared, batch_type, tensor_attributes
from stepfn.errors import BatchError, check_count
from stepfn.tensors import mirrors, pytree

Path = tuple[Any, ...]
Rows = slice | list[int]
Parts = list[tuple[Batch, int | None]]  # microbatches, each with its size if that is known

_OR_PRESPLIT = "or split the batch yourself and pass Microbatches([...])"


class Size(NamedTuple):
    """A batch's count of examples, and where it was read."""

    examples: int
    path: Path
    ambiguous: bool = False
    listed: bool = False  # whether a list of this length is known to have an entry per example


def count_examples(batch: Batch) -> int:
    """The weight of a bare mean. It is zero only for a batch without data."""
    if batch is None:
        return 0
    if type(batch) is tuple and batch and _has_rows(batch[0]) and (usual := _length(batch[0])):
        return usual
    size = _size(batch)
    if size is not None and size.examples > 0 and not size.ambiguous:
        return size.examples
    rows = _rows(batch)
    fallback = 0 if rows else 1 if size is None else size.examples
    return next((count for count in rows if count > 0), fallback)


def count_all_examples(batch: Batch) -> int:
    parts = batch.parts if isinstance(batch, Microbatches) else (batch,)
    return sum(map(count_examples, parts))


def count_elements(node: Batch) -> int:
    """The rows, nodes or tokens of all its parts. Ragged batches differ in these per example."""
    if type(node) is Tensor and not node.is_nested:
        return node.shape[0] if node.ndim else 0
    if (kind := batch_type(node)) is not None:
        return (kind.elements or kind.count)(node)
    if _has_rows(node):
        return len(node)
    if isinstance(node, Shared):
        return 0
    items = pytree.children(node) or tensor_attributes(node).items()
    return sum(count_elements(child) for _, child in items)


def split(batch: Batch, parts: int) -> list[Batch]:
    """The microbatches that `accumulate` would make, as `tensor_split` does for one tensor.

    Args:
        batch: Any batch. `Microbatches` are taken as they come.
        parts: How many. Their sizes differ by one at most, and none is empty unless the batch is.

    Raises:
        BatchError: If the batch's tensors differ in their counts of rows.

    Examples:
        >>> sf.split({"x": torch.arange(5)}, 2)
        [{'x': tensor([0, 1, 2])}, {'x': tensor([3, 4])}]
    """
    check_count("parts", parts)
    return [part for part, _ in sized_parts(batch, int(parts))]


def sized_parts(batch: Batch, count: int) -> Parts:
    """`split`, with the size of each part that it has cut."""
    if isinstance(batch, Microbatches):
        return [(part, None) for part in batch.parts or [None]]
    if batch is None or count == 1:
        return [(batch, None)]
    return list(split_evenly(batch, count))


def split_evenly(batch: Batch, count: int) -> list[tuple[Batch, int]]:
    """At most `count` microbatches with their sizes, which differ by one at most."""
    size, parts, start = _sure_size(batch), [], 0
    for index in range(count):
        if index >= max(size.examples, 1):
            break
        length = size.examples // count + (1 if index < size.examples % count else 0)
        parts.append((_cut(batch, (), slice(start, start + length), size), length))
        start += length
    return parts


def take(batch: Batch, rows: Rows) -> Batch:
    """The batch of these examples."""
    return _cut(batch, (), rows, _sure_size(batch))


def _sure_size(batch: Batch) -> Size:
    if (size := _size(batch)) is None:
        raise BatchError(
            f"The batch ({pytree.summary(batch)}) holds no tensor or list to split. Use dicts, "
            f"tuples or dataclasses of tensors, use register_batch(), {_OR_PRESPLIT}."
        )
    if size.ambiguous:
        raise _ambiguous(size.examples, size.path)
    lists = [(path, x) for path, x in _outline(batch, ()) if _is_list(x)]
    named = [_names_examples(path, x) for path, x in lists if len(x) == size.examples]
    return size._replace(listed=size.listed or True in named)


def _pick(node: Any, rows: Rows) -> Any:
    if (kind := batch_type(node)) is not None and kind.select is not None:
        indices = list(range(kind.count(node))[rows]) if isinstance(rows, slice) else rows
        return kind.select(node, indices) if indices else node
    if type(node) is Tensor and not node.is_cpu:
        return mirrors.mapped(lambda tensor: _rows_on_device(tensor, rows), node)
    if isinstance(rows, slice) or _has_rows(node):
        return node[rows]
    return type(node)(node[row] for row in rows)


def _rows_on_device(tensor: Tensor, rows: Rows) -> Tensor:
    if isinstance(rows, slice) or not rows:
        return tensor[rows]
    return torch.stack([tensor[row] for row in rows])  # To send an index would wait.


def _has_rows(leaf: Any) -> bool:
    if isinstance(leaf, (Tensor, np.ndarray)):
        return leaf.ndim > 0
    return batch_type(leaf) is not None


def _length(leaf: Any) -> int:
    kind = batch_type(leaf)
    return leaf.shape[0] if kind is None else kind.count(leaf)


def _rows(node: Any) -> list[int]:
    if _has_rows(node):
        return [_length(node)]
    return [count for _, child in pytree.items(node) for count in _rows(child)]


def _is_list(node: Any) -> bool:
    return isinstance(node, (list, tuple)) and not hasattr(node, "_fields")


def _is_flat(node: Any) -> bool:
    """A list of strings, numbers or scalars: it has no other reading than one per example."""
    return _is_list(node) and all(pytree.children(x) is None and not _has_rows(x) for x in node)


def _may_list_examples(node: Any, path: Path) -> bool:
    if not _is_list(node) or path:
        return _is_list(node)
    # The outermost one is a record, as a DataLoader makes it, unless it looks uncollated.
    if len(node) > 1 and all(isinstance(entry, Mapping) for entry in node):
        return all(entry.keys() == node[0].keys() for entry in node)
    return _is_flat(node) or all(_is_one_example(entry) for entry in node)


def _is_one_example(node: Any) -> bool:
    """Such as a single graph. A list of them is a batch that was not collated."""
    return (kind := batch_type(node)) is not None and kind.select is None and kind.count(node) == 1


def _inner_sizes(node: Any) -> set[int]:
    """The counts of examples that a list's entries would have, if they were fields."""
    sizes: set[int] = set()
    for _, child in pytree.items(node):
        if _has_rows(child) or _is_flat(child):
            sizes.add(_length(child) if _has_rows(child) else len(child))
        else:
            sizes |= _inner_sizes(child)
    return sizes


def _outline(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The leaves with rows, and the lists, that lie in no list of possible examples."""
    if _has_rows(node) or _may_list_examples(node, path):
        yield path, node
    else:
        for key, child in pytree.items(node):
            yield from _outline(child, (*path, key))


def _size(batch: Batch) -> Size | None:
    lists = []
    for path, node in _outline(batch, ()):
        if _has_rows(node):
            return Size(_length(node), path)
        lists.append((path, node))
    for path, node in lists:
        if _is_flat(node) or all(map(_is_one_example, node)):
            return Size(len(node), path, listed=any(_holds_images(x) for _, x in lists))
    for path, node in lists:
        inner = {size for _, other in lists for size in _inner_sizes(other)}
        listed = any(_holds_images(x) or _names_examples(at, x) for at, x in lists)
        return Size(len(node), path, len(inner) == 1 and len(node) > 1 and not listed, listed)
    return None


def _cut(node: Any, path: Path, rows: Rows, size: Size) -> Any:
    if _has_rows(node):
        if (kind := batch_type(node)) is not None and kind.select is None:
            raise _cannot_split(node, path)
        if _length(node) != size.examples:
            raise BatchError(
                f"{pytree.describe('batch', path)} has {_length(node)} rows, but "
                f"{pytree.describe('batch', size.path)} has {size.examples}, so the batch cannot "
                "be split. Mark a value that all microbatches need whole as Shared(value), "
                f"{_OR_PRESPLIT}."
            )
        return _pick(node, rows)
    if _may_list_examples(node, path) and len(node) == size.examples:
        if size.examples == 1 or _inner_sizes(node) != {size.examples} or size.listed:
            return _pick(node, rows)
        if not _is_pair_of_tensors(node):
            raise _ambiguous(len(node), path)
    items = pytree.children(node)
    if items is None:
        if not isinstance(node, (Shared, str, bytes, int, float)) and _rows(
            tensor_attributes(node)
        ):
            raise _cannot_split(node, path)
        return node
    cuts = [_cut(child, (*path, key), rows, size) for key, child in items]
    part = pytree.rebuild(node, cuts)
    if getattr(node, "_encodings", None) is not None:  # a BatchEncoding keeps one per example
        part._encodings = _pick(node._encodings, rows)  # noqa: SLF001
    return part


def _names_examples(path: Path, node: Any) -> bool:
    """Whether the list is one of images or of their annotations, whatever its sizes.

    Views or tasks of a collated batch have the same shapes at times, so names must tell.
    """
    name, tensors = str(path[-1]).lower() if path else "", pytree.tensors(node)
    if not tensors:
        return False
    if all(isinstance(entry, Mapping) for entry in node):
        keys = " ".join(map(str, node[0])).lower()
        return bool(re.search("box|masks|keypoints", keys) or re.search("target|label|annot", name))
    if all(x.ndim == 3 for x in tensors):
        uneven = _holds_images(node) and len({x.shape for x in tensors}) > 1
        return uneven or bool(re.search("image|img|pixel|mask_label|masks", name))
    return "box" in name and all(x.ndim == 2 for x in tensors)


def _holds_images(node: Any) -> bool:
    """Whether each entry is one grey or RGB image."""
    return all(isinstance(x, Tensor) and x.ndim == 3 and x.shape[0] in (1, 3) for x in node)


def _is_pair_of_tensors(node: Any) -> bool:
    """Such as `(h, c)`, which must not stop being a record when a batch has two examples."""
    return isinstance(node, tuple) and len(node) == 2 and all(map(_has_rows, node))


def _ambiguous(length: int, path: Path) -> BatchError:
    return BatchError(
        f"{pytree.describe('batch', path)} could be {length} examples, or {length} fields that "
        "each have an entry per example. Put fields in a dict, stack examples in a tensor, "
        f"{_OR_PRESPLIT}."
    )


def _cannot_split(leaf: Any, path: Path) -> BatchError:
    return BatchError(
        f"{pytree.describe('batch', path)} is {pytree.summary(leaf)}, which holds tensors but "
        "cannot be split. Mark it as Shared(value), say how with register_batch(..., select=), "
        f"{_OR_PRESPLIT}."
    )
