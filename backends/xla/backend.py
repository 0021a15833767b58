"""The backend for torch_xla: a step is traced lazily, and runs as one graph at one barrier."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stepfn import Backend, Step, TrainState
from stepfn._backend_api import (
    Batch,
    FlatTree,
    Metrics,
    devices,
    hold_interrupts,
    log_of,
    map_batch,
    pytree,
    rehearsal_for,
    storage,
    warn,
)

from . import runtime as xla
from .device_ops import Lazy, mended

_ONE_DEVICE = (
    "The step runs on one of XLA's devices, because SPMD cannot be turned on once XLA tensors "
    "exist. To use them all, give init() a model on the host before you make any such tensor, or "
    "start with torch_xla.runtime.use_spmd()."
)


class Xla(Backend, Lazy):
    def __init__(self, device: torch.device, strict: bool) -> None:
        super().__init__(device, strict)
        self._mesh: Mesh | None = None

    def home(self) -> torch.device:
        return xla.device()

    def obstacle(self) -> str | None:
        if xla.runtime.world_size() > 1 or (dist.is_initialized() and dist.get_world_size() > 1):
            return (
                "it would not add up the gradients of several processes. Start one process, which "
                "shares each batch among all devices"
            )
        return None

    def call(self, step: Step, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        if self._mesh is None:
            self._mesh = Mesh(self.home())
            if xla.runtime.global_runtime_device_count() > 1 and not xla.runtime.is_spmd():
                warn(_ONE_DEVICE)
        rehearsal_for(step, state).run_if_due(step, state, batch)
        state = state._to(self.home())
        with xla.undisturbed():
            xla.run_pending_work()  # which would change the step's graph
            before = xla.counts()
            with mended():
                result = step(state._within(donate=False), self._mesh.place(batch))
            traced = xla.counts()
            hold_interrupts()
            xla.barrier(_donated(state), kept=storage((result[0]._trees(), result[1])))
        self._report(before, traced, xla.counts())
        return result

    def _report(self, before: xla.Counts, traced: xla.Counts, after: xla.Counts) -> None:
        log = log_of(self)
        first = not log.events  # It counts even if an equal step has left its graph in the cache.
        if first:
            log.note("graph", "The step was compiled")
        for _ in range(after.compiled - before.compiled - first):
            log.note("recompilation", "The step was compiled again: a shape or a path is new")
        if traced.launched > before.launched and not log.has_warned:
            used = [name for name, n in traced.on_host.items() if n > before.on_host.get(name, 0)]
            cause = "it reads a value on the host, or uses an operator that XLA lacks"
            cause += f" ({', '.join(sorted(used))})" if used else ""
            log.note("break", f"The step breaks where {cause}")
            self.warn_once(f"The step is more than one graph, as {cause}. That costs speed.")


def _donated(state: TrainState) -> list[torch.Tensor]:
    """The flat buffers that this call may write over. Users see only views of them."""
    trees = pytree.leaves((state._params, state._opt_state)) if state._scope.donate else []
    return [buffer for tree in trees if isinstance(tree, FlatTree) for buffer in tree.buffers]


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
