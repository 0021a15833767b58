"""What stepfn's core must do differently on XLA's devices."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepfn import Grads
from stepfn._backend_api import (
    DeviceOps,
    Executor,
    FlatTree,
    TrainState,
    ops,
    pytree,
    torch_private,
)

from .runtime import Generators, xla_model

T = TypeVar("T")


class Lazy(Executor):
    """Operations only build a graph, which must be the same in each call."""

    concrete = False

    def add(self, sums: FlatTree | None, grads: Grads, state: TrainState) -> FlatTree:
        return grads._times(grads._factor) if sums is None else super().add(sums, grads, state)

    def unscaled(self, optimizer: Any, settings: Any, device: torch.device) -> Any:
        """So that a first `lr_scale` gives the same graph."""
        return optimizer.rescale_lr(settings, ops.number(1, torch.float64, device))

    def fusing(self, defer: Callable[..., Any], refuse: Callable[[str], None]) -> Any:
        refuse("the device compiles all of the step")
        return nullcontext()


class XlaOps(DeviceOps):
    executor = Lazy
    has_views = False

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


# They go into torch's dispatcher, where a checkpointed block finds them when it is run again.


@contextmanager
def mended() -> Iterator[None]:
    with torch_private.aten_overrides() as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("batch_norm", _batch_norm, "AutogradXLA")
            library.impl("randperm", _randperm, "XLA")
        yield


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Theirs moves `running_var` by the biased variance, and has no gradient in eval mode."""
    dims, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    wide = ops.widen(x)
    if training:
        mean = wide.mean(dims)
        variance = (wide - mean.view(shape)).square().mean(dims)
        if running_mean is not None and running_var is not None and x.numel():
            count = x.numel() // x.shape[1]
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    elif running_mean is None or running_var is None:
        raise RuntimeError("batch_norm needs running_mean and running_var in eval mode.")
    else:
        mean, variance = running_mean, ops.widen(running_var)
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    out = (wide - mean.view(shape)) * factor.view(shape)
    return (out if bias is None else out + bias.view(shape)).to(x.dtype)


def _randperm(n: int, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    """Theirs draws from a generator that no seed reaches."""
    keys = torch.randint(2**31 - 1, (n,), device=device)
    return keys.argsort().to(dtype or torch.int64)
