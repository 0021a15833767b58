"""Moving a batch to the device."""

import functools

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfn.compat import devices, torch_private
from stepfn.core.batch import Batch, batch_tensors, map_batch

_sources = WeakIdKeyDictionary()


def for_step(batch: Batch, device: torch.device) -> Batch:
    """The backend of a lazy device moves a batch itself, in a part for each device."""
    if devices.is_lazy(device):
        return batch
    moved = to_device(batch, device)
    if device != devices.HOST:
        for source, sent in zip(batch_tensors(batch), batch_tensors(moved), strict=True):
            if type(source) is Tensor and source.is_cpu and source.ndim == 2:  # such as a mask
                _sources[sent] = source, _versions(source, sent)
    return moved


def on_host(tensor: Tensor) -> Tensor:
    """Its values, with no wait for the device if it is a matrix that `for_step` has moved."""
    source, versions = _sources.get(tensor, (None, None))
    return source if source is not None and versions == _versions(source, tensor) else tensor.cpu()


def _versions(*tensors: Tensor) -> list[int]:
    return [torch_private.version(tensor) for tensor in tensors]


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
