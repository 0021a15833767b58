"""What training leaves alone, which may be most of a model: its copies, and its checksums."""

import hashlib
import zlib
from collections.abc import Hashable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.errors import warn
from stepfn.model.skeleton import Buffers, Skeleton
from stepfn.tensors import pytree
from stepfn.tensors.sharding import is_dtensor
from stepfn.tensors.subclasses import is_subclass, plain_parts

LARGE_BYTES = 2**30
_SLICE_BYTES = 2**26
_BLOCK_BYTES = 4096

_warned: set[tuple[str, int]] = set()
_checksums: WeakKeyDictionary[object, dict[Hashable, bytes]] = WeakKeyDictionary()  # by storage


def shared(constants: Buffers, share: bool) -> Buffers:
    """Those that a state and a module hold in common. A tensor subclass is never copied."""
    return {name: x for name, x in constants.items() if is_subclass(x) or (share and is_whole(x))}


def is_whole(tensor: Tensor) -> bool:
    return not (is_dtensor(tensor) or tensor.is_meta) and tensor.layout == torch.strided


def copied(buffers: Buffers, constants: Buffers, share: bool, caller: str) -> Buffers:
    """`buffers`, in tensors that no change to the given ones can reach, unless they are shared."""
    kept = shared(constants, share)
    others = {name: x for name, x in constants.items() if name not in kept}
    warn_if_large(others, f"{caller}() copies", "Pass share_frozen=True to hold them once.")

    def copy(name: str, tensor: Tensor) -> Tensor:
        if is_subclass(tensor) and isinstance(tensor, torch.nn.Parameter):
            return tensor
        return tensor.detach() if name in kept else tensor.detach().clone()

    return {name: copy(name, tensor) for name, tensor in buffers.items()}


def warn_if_large(constants: Buffers, action: str, remedy: str) -> None:
    """Once for each action and model."""
    parts = pytree.tensors([plain_parts(x) for x in constants.values() if is_whole(x)])
    size = sum(part.nbytes for part in parts)
    if size > LARGE_BYTES and (action, size) not in _warned:
        _warned.add((action, size))
        warn(f"{action} {size / 2**30:.1f} GiB of frozen parameters. {remedy}")


def as_in_the_model(skeleton: Skeleton, buffers: Buffers) -> dict[str, str]:
    """The checksums of the frozen parameters that another `init` of the model would give again."""
    constants, sums = skeleton.constants(buffers), skeleton.base_checksums
    for name in constants.keys() - sums.keys():
        for first in [x[name] for x in skeleton.bases if name in x and is_whole(x[name])][:1]:
            sums[name] = checksum(first)
    return {n: sums[n] for n, x in constants.items() if is_whole(x) and sums.get(n) == checksum(x)}


def unmoved(skeleton: Skeleton, buffers: Buffers) -> list[str]:
    """The non-persistent buffers that still have their first values, in each member of a stack."""
    pairs = [(name, x, buffers[name]) for name, x in skeleton.non_persistent.items()]
    pairs = [(name, a, b) for name, a, b in pairs if is_whole(a) and is_whole(b)]
    return [name for name, a, b in pairs if a is b or (a.to(b.device) == b).all()]


def checksum(tensor: Tensor) -> str:
    """SHA-256, of the forms and values of its parts. A tensor is hashed once, until it changes."""
    return hashlib.sha256(b"".join(map(_digest, pytree.leaves(plain_parts(tensor))))).hexdigest()


def _digest(tensor: Tensor) -> bytes:
    known = _checksums.setdefault(tensor.untyped_storage(), {})
    form = tensor.dtype, tuple(tensor.shape)
    flat = tensor.detach().resolve_conj().flatten()
    if flat.stride() != (1,) or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    values = flat.view(torch.uint8)
    # No counter shows a write through `.data`. Sums do, and take a fraction of a hash's time.
    whole = len(values) - len(values) % _BLOCK_BYTES
    sums = values[:whole].view(torch.int64).view(-1, _BLOCK_BYTES // 8).sum(1)
    signs = [zlib.crc32(part.cpu().numpy().data) for part in (sums, values[whole:])]
    key = form, tensor.storage_offset(), tensor.stride(), torch_private.version(tensor), *signs
    if key not in known:
        digest = hashlib.sha256(repr(form).encode())
        for part in values.split(_SLICE_BYTES):
            digest.update(part.cpu().numpy().data)
        known[key] = digest.digest()
    return known[key]
