"""Putting a batch on XLA's devices. Each gets some of the examples, and all of the state."""

import numpy as np
import torch
from torch import Tensor

from stepfn._backend_api import Batch, devices, map_batch, pytree

from . import runtime as xla


class Mesh:
    def __init__(self, device: torch.device) -> None:
        self._device, self._mesh = device, None
        if xla.runtime.is_spmd() and (size := xla.runtime.global_runtime_device_count()) > 1:
            self._mesh = xla.spmd.Mesh(np.arange(size), (size,), ("data",))

    def place(self, batch: Batch) -> Batch:
        """How a tensor is cut changes where the work is done, and never the result."""

        def leaf(value: Batch) -> Batch:
            return self._cut(value) if isinstance(value, Tensor) else map_batch(value, self._whole)

        return pytree.map_leaves(leaf, batch)

    def _whole(self, tensor: Tensor) -> Tensor:
        return devices.send(tensor, self._device)

    def _cut(self, tensor: Tensor) -> Tensor:
        mesh = self._mesh
        if mesh is None or not tensor.ndim or not tensor.numel() or len(tensor) < mesh.size():
            return self._whole(tensor)
        rows = ("data", *[None] * (tensor.ndim - 1))
        if tensor.is_cpu and not tensor.requires_grad:
            sharding = xla.spmd.ShardingSpec(mesh, rows)
            tensor = xla.xla_model.send_cpu_data_to_device(
                tensor.contiguous(), self._device, sharding
            )[0]
        elif not xla.is_sharded(tensor := self._whole(tensor)):
            # Marking a plain clone would take it to the host and back.
            xla.spmd.mark_sharding(tensor := devices.clone(tensor), mesh, rows)
        return tensor
