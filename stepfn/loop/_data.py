"""Grouping batches, and moving them to the device."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepfn.compat import devices
from stepfn.core import Batch
from stepfn.core.batch import Microbatches, map_batch
from stepfn.errors import check_count


def for_step(batch: Batch, device: torch.device) -> Batch:
    """The backend of a lazy device moves a batch itself, in a part for each device."""
    return batch if devices.is_lazy(device) else to_device(batch, device)


def windows(batches: Iterable[Batch], size: int) -> Iterator[Microbatches]:
    """So many batches at a time, as the microbatches of one step. The last window may be short."""
    check_count("size", size)
    remaining = iter(batches)
    return map(Microbatches, iter(lambda: list(itertools.islice(remaining, size)), []))


def to_device(batch: Batch, device: torch.device | str) -> Batch:
    """The batch with its tensors on the device.

    To a GPU they travel from pinned memory on a stream of their own, beside the step before.
    """
    device = torch.device(device)
    if device.type != "cuda":
        return map_batch(batch, lambda x: x.to(device))
    main, side = torch.cuda.current_stream(device), _side_stream(device)

    def send(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor.to(device)
        with torch.cuda.stream(side):
            sent = tensor.contiguous().pin_memory().to(device, non_blocking=True)
        sent.record_stream(main)
        return sent

    batch = map_batch(batch, send)
    main.wait_stream(side)
    return batch


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def parts_of(data: object) -> Iterator[Any]:
    """A loader, and the samplers and the dataset inside it, each once."""
    seen, waiting = set(), [data]
    for part in waiting:
        if part is not None and id(part) not in seen and not isinstance(part, Mapping | Tensor):
            seen.add(id(part))
            waiting += [
                getattr(part, name, None) for name in ("batch_sampler", "sampler", "dataset")
            ]
            yield part
