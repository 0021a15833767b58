"""XLA's devices, whose tensors are computed only at a barrier.

There each operation outside a step, even a view, compiles a graph of its own. So whatever only
reads a state or its metrics first takes them to the host, whole.
"""

import sys
from typing import Any

import torch
from torch import Tensor

HOST = torch.device("cpu")


def is_lazy(device: torch.device) -> bool:
    return device.type == "xla"


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device, as data: XLA would take a 0 or a 1 for a constant of the graph."""
    if is_lazy(device) and tensor.is_cpu and not tensor.requires_grad:
        data: Tensor = _xla_model().send_cpu_data_to_device([tensor.contiguous()], device)[0]
        return data
    return tensor.to(device)


def fetched(tensor: Tensor) -> Tensor:
    return tensor.cpu() if isinstance(tensor, Tensor) and is_lazy(tensor.device) else tensor


def copied(tensor: Tensor) -> Tensor:
    """A clone. On XLA a plain one may keep sharing memory, which a donation takes from both."""
    return (tensor[None][0] if is_lazy(tensor.device) else tensor).clone()


def addmm(first: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1) -> Tensor:
    """Rounded once, as torch's is. XLA has it only without factors."""
    if is_lazy(first.device):
        return (beta * first.float() + alpha * (a.float() @ b.float())).to(first.dtype)
    return first.addmm(a, b, beta=beta, alpha=alpha)


class Generators:
    """What `torch.cuda` offers for random numbers, and torch_xla has under other names."""

    @staticmethod
    def get_rng_state(device: object = None) -> Tensor:
        seed = _xla_model().get_rng_state()
        return torch.tensor(list(seed.to_bytes(8, "little")), dtype=torch.uint8, device=HOST)

    @staticmethod
    def set_rng_state(state: Tensor, device: object = None) -> None:
        _xla_model().set_rng_state(int.from_bytes(bytes(state.tolist()), "little"))

    @staticmethod
    def manual_seed(seed: int) -> None:
        _xla_model().set_rng_state(seed)


def device_module(device: torch.device) -> Any:
    return Generators if is_lazy(device) else torch.get_device_module(device)


def wait() -> None:
    """Until the device has run what it was given."""
    _xla_model().wait_device_ops()


def _xla_model() -> Any:
    return sys.modules["torch_xla.core.xla_model"]  # A tensor on the device shows that it is there.
