"""A device named "sim", with real values in the host's memory and the rules of a GPU.

Its tensors do not mix with the host's, its backward passes run on another thread, and it has a
generator of its own. `LEDGER` notes where the host waits for it. Importing this changes the whole
process.

It has no streams, caching allocator, Triton or LSTM cells: tests/stub counts kernels and memory.
An exception in a backward pass on it aborts the process.
"""

import contextlib
import functools
import threading
import traceback
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

from stepfn.errors import users_line

aten = torch.ops.aten
NAME = "sim"
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The size of their result, or the result itself, has to reach the host.
_READ_BACK = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique2", "unique_consecutive", "unique_dim"),
}


class Launch(NamedTuple):
    """A kernel on the host's views of its tensors."""

    operator: Any
    args: Any
    kwargs: dict
    result: Any = None
    overwritten: tuple = ()  # pairs of a tensor and its earlier value

    def run(self):
        if torch.Tag.nondeterministic_seeded not in self.operator.tags:
            return self.operator(*self.args, **self.kwargs)
        with LEDGER.lock:
            of_host = torch.get_rng_state()
            torch.set_rng_state(GENERATOR.get_state())
            try:
                return self.operator(*self.args, **self.kwargs)
            finally:
                GENERATOR.set_state(torch.get_rng_state())
                torch.set_rng_state(of_host)


class Ledger:
    def __init__(self):
        self.waits = []
        self.capture = None  # a list of launches, while a graph is being recorded
        self.lock = threading.RLock()

    def wait(self, cause):
        if self.capture is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
        self.waits.append(
            (cause, users_line(x for x in traceback.extract_stack() if x.filename != __file__))
        )

    @contextlib.contextmanager
    def no_waits(self):
        start = len(self.waits)
        yield
        assert self.waits[start:] == [], self.waits[start:]


LEDGER, GENERATOR = Ledger(), torch.Generator()


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)

    def manual_seed(self, seed):
        GENERATOR.manual_seed(seed)

    manual_seed_all = manual_seed

    def device(self, index):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        LEDGER.wait("synchronize")


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
DEVICE = torch.device(NAME, 0)


def _mapped(function, value):
    """For an operator's arguments and results, on which pytree is several times slower."""
    if isinstance(value, dict):
        return {key: _mapped(function, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(function, x) for x in value]
    return function(value)


def tensors_in(value):
    leaves = []
    _mapped(leaves.append, value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def to_device(tree):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), tree)


def to_host(tree):
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


def host_view(tensor):
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = tensor.untyped_storage().host_memory
    view = torch.empty(0, dtype=tensor.dtype)
    return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _device_view(tensor, target=None):
    memory = tensor.untyped_storage()
    size = memory.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, size)
    storage.host_memory = memory
    if target is None:
        target = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KEYS, target, storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _obey_the_rules(name, args, kwargs):
    given = tensors_in((args, kwargs))
    if name == "copy_" and args[0].device != args[1].device:
        non_blocking = len(args) > 2 and args[2]
        if args[0].numel() and not non_blocking:
            LEDGER.wait("a copy between the host and the device")
    elif name in ("index", "index_put", "index_put_", "_index_put_impl_") and any(
        index.is_cpu or index.dtype == torch.bool for index in tensors_in(args[1])
    ):
        LEDGER.wait("indexing by a mask, or from the host")
    elif any(x.is_cpu and x.ndim for x in given) or (name.endswith("_") and given[0].is_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got two")
    elif name in _READ_BACK:
        LEDGER.wait(name)


@torch.compiler.disable
def _kernel(operator, *args, **kwargs):
    name, schema = operator._opname, operator._schema.arguments
    if operator.is_view or name == "set_":
        return operator.redispatch(_CPU_KEYS, *args, **kwargs)
    if name == "_to_copy":
        non_blocking = kwargs.pop("non_blocking", False)
        kwargs.setdefault("device", args[0].device)
        return torch.empty_like(args[0], **kwargs).copy_(args[0], non_blocking)
    _obey_the_rules(name, args, kwargs)
    if not torch._C._should_allow_numbers_as_tensors(name):  # The dispatcher has unwrapped them.
        args = [
            torch.as_tensor(x) if str(slot.type) == "Tensor" and x is not None else x
            for slot, x in zip(schema, args, strict=False)
        ]
    by_name = dict(zip([slot.name for slot in schema], args, strict=False)) | kwargs
    written = tensors_in([by_name.get(x.name) for x in schema if x.is_write or "running" in x.name])
    views = {id(x): (x, host_view(x)) for x in tensors_in((args, kwargs))}

    def on_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return views[id(value)][1] if isinstance(value, torch.Tensor) else value

    launch = Launch(operator, *_mapped(on_host, (args, kwargs)))
    kept = [(on_host(x), on_host(x).clone()) for x in written if LEDGER.capture is not None]
    result = launch.run()
    for tensor in written:
        if tensor.shape != on_host(tensor).shape:
            _device_view(on_host(tensor), tensor)
    if LEDGER.capture is not None and not name.startswith(("empty", "resize")):
        kept = [(tensor, old) for tensor, old in kept if old.numel()]
        LEDGER.capture.append(launch._replace(result=result, overwritten=kept))
    originals = {id(view): tensor for tensor, view in views.values()}
    return pytree.tree_map_only(
        torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else _device_view(x), result
    )


@torch.compiler.disable
def _autocast(operator, narrow, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if narrow else torch.float32
    args = pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args
    )
    with torch.autocast(NAME, enabled=False):
        return operator(*args, **kwargs)


_FALLBACKS, _ATEN = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_FALLBACKS.fallback(_kernel, "PrivateUse1")
_FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_ATEN.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")  # for tied weights
for _operator in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default),
    *(aten._to_copy.default, aten.mse_loss.default),
    *(aten.convolution.default, aten.convolution_backward.default),
):  # These have kernels for all devices, which a fallback would not replace.
    _ATEN.impl(_operator, functools.partial(_kernel, _operator), "PrivateUse1")
for _narrow, _packets in (
    (True, (aten.linear, aten.matmul, aten.conv1d, aten.conv2d)),
    (False, (aten.cross_entropy_loss, aten.mse_loss, aten.layer_norm)),
):
    for _packet in _packets:
        _cast = functools.partial(_autocast, _packet.default, _narrow)
        _ATEN.impl(_packet.default, _cast, "AutocastPrivateUse1")


def _deepcopy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    """torch's own allocates a bare storage, which only a device written in C++ can."""
    if tensor.device != DEVICE:
        return usual(tensor, memo)
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


torch.Tensor.__deepcopy__ = _deepcopy
