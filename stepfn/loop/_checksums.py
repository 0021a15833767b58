"""Numbers that tell whether two batches, or two datasets, are the same."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from stepfn.core import Batch
from stepfn.tensors import pytree
from stepfn.tensors.sharding import local_tensor

_ROWS = 4  # how many examples of a dataset are looked at


def of_tensors(batches: list[Batch]) -> int | None:
    total = 0
    for tensor in map(local_tensor, pytree.tensors(batches)):
        dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if dense and tensor.numel():
            flat = tensor.detach().cpu().resolve_conj().flatten()
            data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            total = zlib.crc32(data.numpy().data, total)
    return total if batches else None


def of_contents(batches: list[Batch]) -> int:
    """Of tensors, arrays and strings. It is 0 if there are none."""
    total = of_tensors(batches) or 0
    for leaf in pytree.leaves(batches):
        if isinstance(leaf, str):
            total = zlib.crc32(leaf.encode(errors="replace"), total)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            total = zlib.crc32(leaf.tobytes(), total)
    return total


def of_dataset(data: Any) -> int:
    """Of the length and a few examples. It is 0 if reading them would run the user's code."""
    if isinstance(data, DataLoader):
        return of_dataset(data.dataset)
    if isinstance(data, TensorDataset | Subset):
        parts = data.tensors if isinstance(data, TensorDataset) else (data.dataset, data.indices)
        return zlib.crc32(repr(list(map(of_dataset, parts))).encode())
    if type(data) not in (list, tuple, Tensor, np.ndarray):
        return 0
    rows = [
        data[index * (len(data) - 1) // (_ROWS - 1)] for index in range(_ROWS * bool(len(data)))
    ]
    numbers = [str(row) for row in rows if isinstance(row, int | float | np.number)]
    return of_contents([str(len(data)), rows, numbers])
