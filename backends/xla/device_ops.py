"""What stepfn's core must do differently on XLA's devices."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepfn._backend_api import DeviceOps, pytree

from .runtime import Generators, xla_model

T = TypeVar("T")


class XlaOps(DeviceOps):
    lazy = True

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        """As data: XLA would take a 0 or a 1 for a constant of the graph."""
        if tensor.is_cpu and not tensor.requires_grad:
            data: Tensor = xla_model.send_cpu_data_to_device([tensor.contiguous()], device)[0]
            return data
        return tensor.to(device)

    def workplace(self, device: torch.device) -> torch.device:
        return torch.device("cpu")

    def clone(self, tensor: Tensor) -> Tensor:
        """A plain clone may keep sharing memory, which a donation takes from both."""
        return tensor[None][0].clone()

    def scalar(self, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.send(torch.tensor(value, dtype=dtype, device="cpu"), device)

    def constants(self, build: Callable[[torch.device], T], device: torch.device) -> T:
        """From the host, or the first step's graph would differ from the others."""
        sent: dict[object, Tensor] = {}

        def send_once(tensor: Tensor) -> Tensor:  # Each is an input of the graph.
            key = tensor.shape, tensor.dtype, tuple(tensor.flatten().tolist())
            if key not in sent:
                sent[key] = self.send(tensor.clone(), device)
            return sent[key]

        on_device: T = pytree.map_tensors(send_once, build(torch.device("cpu")))
        return on_device

    def addmm(self, first: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1) -> Tensor:
        """Rounded once, as torch's is. XLA has it only without factors."""
        return (beta * first.float() + alpha * (a.float() @ b.float())).to(first.dtype)

    def generators(self, device: torch.device) -> Any:
        return Generators

    def peak_bytes(self, device: torch.device) -> int | None:
        try:
            peak: int | None = xla_model.get_memory_info(device).get("peak_bytes_used")
        except RuntimeError:  # Not every device keeps count; the CPU's does not.
            return None
        return peak

    def wait(self) -> None:
        xla_model.wait_device_ops()
