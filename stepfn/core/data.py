"""Looking into a user's data: the parts of a loader, and checksums that tell two apart."""

import zlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from stepfn.core.batch import Batch
from stepfn.tensors import prng, pytree
from stepfn.tensors.sharding import local_tensor

_ROWS = 4  # how many examples of a dataset are looked at


def parts_of(data: object) -> Iterator[Any]:
    """A loader, and the samplers and the dataset inside it, each once."""
    seen, waiting = set(), [data]
    for part in waiting:
        if part is not None and id(part) not in seen and not isinstance(part, Mapping | Tensor):
            seen.add(id(part))
            waiting += [getattr(part, x, None) for x in ("batch_sampler", "sampler", "dataset")]
            yield part


def dataset_length(data: Any) -> int | None:
    """Of the dataset of a `DataLoader` that reads it by index."""
    indexed = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
    return len(data.dataset) if indexed and isinstance(data.dataset, Sized) else None


def sampler_of(data: Any) -> Any:
    """What gives a `DataLoader` its order, or else the data itself."""
    if not (isinstance(data, DataLoader) and type(data).__iter__.__module__.startswith("torch")):
        return data
    return data.sampler if data.batch_sampler is None else data.batch_sampler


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
    if type(data) not in (list, tuple, Tensor, np.ndarray) or getattr(data, "ndim", 1) == 0:
        return 0
    if isinstance(data, Tensor) and (data.is_nested or data.layout != torch.strided):
        return 0
    rows = [data[i * (len(data) - 1) // (_ROWS - 1)] for i in range(_ROWS * bool(len(data)))]
    numbers = [str(row) for row in rows if isinstance(row, int | float | np.number)]
    return of_contents([str(len(data)), rows, numbers])


def of_attributes(data: Any) -> dict[str, int]:
    """Of the lists and arrays that another dataset holds. A list with gaps is taken for a cache."""
    found = {}
    for depth, part in enumerate(x for x in parts_of(data) if hasattr(x, "__getitem__")):
        if type(part).__module__ == "datasets.arrow_dataset" and len(part):  # Hugging Face's
            untransformed = part.with_format("arrow")
            rows = untransformed[[0, len(part) // 2, len(part) - 1]]
            found[f"{depth}"] = zlib.crc32(ascii(rows.to_pydict()).encode())
        for name, x in getattr(part, "__dict__", {}).items():
            is_cache = isinstance(x, list) and (not x or any(row is None for row in x[:1] + x[-1:]))
            if not (is_cache or name.startswith("_")) and (checksum := of_dataset(x)):
                found[f"{depth}.{name}"] = checksum
    return found


def of_first_examples(data: DataLoader[Any], seed: int, order: int = 1) -> int:
    """As a loader like this one makes them under a seed. The loader itself is left as it is."""
    examples = Subset(data.dataset, range(min(dataset_length(data) or 0, 8))[::order])
    try:
        probe = DataLoader(
            examples,
            batch_size=None if data.batch_sampler is None else len(examples),
            num_workers=min(data.num_workers, 1),
            collate_fn=data.collate_fn,
            worker_init_fn=data.worker_init_fn,
            multiprocessing_context=data.multiprocessing_context,
        )
        with prng.host_generators(seed):
            return of_contents(list(probe))
    except Exception:  # such as for a dataset whose keys are no indices
        return 0
