"""What the stub driver has counted, and what stands in for cuDNN. Import it only under the stub."""

import contextlib
import ctypes
import gc
import warnings
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

_DRIVER = ctypes.CDLL("libcuda.so.1")
_DRIVER.stub_count.restype = ctypes.c_long
# A launch is a kernel or a copy outside a capture. A dangling replay has an operand in memory that
# is freed. `gathered` are the bytes that this rank has sent in all-gathers.
_NAMES = "launches", "waits", "captures", "replays", "dangling", "products", "gathered"
CUDNN_SHAPES = set()  # for each of which cuDNN would have planned its attention


@contextlib.contextmanager
def counted():
    """When the block ends, the result has what was counted in it."""
    before, found = [_DRIVER.stub_count(i) for i in range(len(_NAMES))], SimpleNamespace()
    yield found
    vars(found).update({name: _DRIVER.stub_count(i) - before[i] for i, name in enumerate(_NAMES)})


@contextlib.contextmanager
def free_memory(mib):
    """A block in which the device has only so much to give."""
    torch.cuda.empty_cache()
    _DRIVER.stub_limit_memory(ctypes.c_size_t(mib << 20))
    try:
        yield
    finally:
        _DRIVER.stub_limit_memory(ctypes.c_size_t(0))


def allocated():
    """The bytes in use, once the device's autograd thread has let go of its last task."""
    empty = torch.empty(0, device="cuda", requires_grad=True)
    empty.backward(empty.detach())
    gc.collect()
    return torch.cuda.memory_allocated()


def peak_during(work):
    """The most bytes that were held at once, beyond those held before."""
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


def _without_cudnn(operator):
    def on(device):
        return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    def kernel(*args, **kwargs):
        CUDNN_SHAPES.add(args[0].shape)
        hollow_args, hollow_kwargs = tree_map_only(torch.Tensor, on("meta"), (args, kwargs))
        results = operator(*hollow_args, **hollow_kwargs)
        return tree_map_only(torch.Tensor, on(args[0].device), results)

    return kernel


_ATEN = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about replacing torch's kernels
    for _suffix in ("", "_backward"):
        _operator = getattr(torch.ops.aten, f"_scaled_dot_product_cudnn_attention{_suffix}").default
        _ATEN.impl(_operator, _without_cudnn(_operator), "CUDA")
torch.backends.cudnn.enabled = False  # for convolutions, norms and RNNs
