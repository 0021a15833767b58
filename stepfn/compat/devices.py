"""What differs between kinds of device. A backend registers what its own device needs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.metadata import entry_points
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepfn.compat import torch_private

T = TypeVar("T")

HOST = torch.device("cpu")
BACKENDS = "stepfn.backends"  # the group of entry points


class DeviceOps:
    """For devices that run each operation as it comes, as the CPU and CUDA do."""

    executor: Any = None  # the class that runs a step there, if not the usual one
    # Whether strides mean anything. A lazy view that was kept would be computed, as a copy.
    has_views = True

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)

    def workplace(self, device: torch.device) -> torch.device:
        """Where its tensors can be worked on outside a step.

        A lazy device computes only at a barrier. There each operation outside a step, even a view,
        compiles a graph, so whatever only reads a state or its metrics takes them to the host.
        """
        return device

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def scalar(self, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        """One that may change from step to step."""
        return torch.full((), value, dtype=dtype, device=device)

    def constants(self, build: Callable[[torch.device], T], device: torch.device) -> T:
        """Lists of tensors that are made once, and that later steps read."""
        return build(device)

    def addmm(self, first: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1) -> Tensor:
        return first.addmm(a, b, beta=beta, alpha=alpha)

    def has_fused_adam(self, device: torch.device) -> bool:
        """Whether torch's kernel runs there, and skips by a flag on the device."""
        return device.type in ("cpu", "cuda")

    def generators(self, device: torch.device) -> Any:
        """What has `get_rng_state`, `set_rng_state` and `manual_seed`, as `torch.cuda` has."""
        return torch.get_device_module(device)

    def peak_bytes(self, device: torch.device) -> int | None:
        """The most that this process has held on the device, if that is known."""
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None

    def held_bytes(self, device: torch.device) -> int | None:
        """What tensors hold on the device now, if that is known."""
        return torch.cuda.memory_allocated(device) if device.type == "cuda" else None

    def wait(self) -> None:
        """On a lazy device, until it has run what it was given."""


_USUAL = DeviceOps()
_OPS = dict.fromkeys(("cpu", "cuda", "mps", "xpu", "meta"), _USUAL)


def register_device_ops(kind: str, ops: DeviceOps) -> None:
    _OPS[kind] = ops


def device_ops(device: torch.device) -> DeviceOps:
    """For a new kind of device, the backend of that name is loaded first, so that it registers."""
    if (kind := device.type) not in _OPS:
        for backend in entry_points(group=BACKENDS, name=kind):
            backend.load()
        _OPS.setdefault(kind, _USUAL)
    return _OPS[kind]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    return device_ops(device).send(tensor, device)


def workplace(device: torch.device) -> torch.device:
    return device_ops(device).workplace(device)


def fetch(value: T) -> T | Tensor:
    return value.to(workplace(value.device)) if isinstance(value, Tensor) else value


def clone(tensor: Tensor) -> Tensor:
    return device_ops(tensor.device).clone(tensor)


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Keep out an autocast that the caller has entered."""
    kind = device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def autocast_as_now(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """What makes a context with the present autocast, or with none, for work that runs later."""
    kind = device.type
    now = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, kind, *now, cache_enabled=False)


def kernel_settings(device: torch.device) -> tuple[object, ...]:
    """The global switches that choose among a GPU's kernels, and that Dynamo has no guard on."""
    if device.type != "cuda":
        return ()
    cudnn: Any = torch.backends.cudnn
    of_cudnn = cudnn.enabled, cudnn.deterministic, cudnn.conv.fp32_precision
    return *of_cudnn, *[is_enabled() for is_enabled in _ATTENTIONS]


_ATTENTIONS = [
    getattr(torch.backends.cuda, f"{name}_sdp_enabled")
    for name in ("cudnn", "flash", "mem_efficient", "math")
]


@contextmanager
def for_changing_shapes(device: torch.device) -> Iterator[None]:
    """Keep attention from cuDNN by default, since that builds a plan for each new shape."""
    is_plain = device.type == "cuda" and not torch_private.is_compiling()
    if not (is_plain and all(is_enabled() for is_enabled in _ATTENTIONS)):  # or the user's choice
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def in_inference_mode() -> bool:
    return not torch_private.is_compiling() and torch.is_inference_mode_enabled()


@contextmanager
def trainable_results() -> Iterator[None]:
    """Keep out the caller's inference mode, whose tensors could never be trained on."""
    if in_inference_mode():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


@functools.cache
def keep_freed_memory() -> None:
    """glibc keeps free memory up to twice the largest block it has seen freed, of at most 32 MiB.

    A step frees all that it took, and to fault that in again can cost a quarter of the next one.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")  # never touched, and freed at once
