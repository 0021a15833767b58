"""Arithmetic on trees of tensors, packed or not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.compat.devices import device_ops
from stepfn.tensors import pytree
from stepfn.tensors.flat import ROW, FlatTree, storage, unpack
from stepfn.tensors.pytree import Tree
from stepfn.tensors.subclasses import is_subclass

# Devices whose values Python can read without waiting for anything.
HOST_DEVICES = {"cpu"}


def readable(tensor: Tensor) -> bool:
    """Whether branching on the value is free. Elsewhere code must select on the device."""
    return not torch_private.tracing() and tensor.device.type in HOST_DEVICES


def is_concrete(tensor: Tensor) -> bool:
    """Whether each operation runs as it comes, so that one in place saves memory."""
    return not (torch_private.tracing() or devices.is_lazy(tensor.device))


def peek(flag: Tensor) -> bool | None:
    """The value, even if that means waiting for the device; `None` under `vmap` or a compiler."""
    if torch.compiler.is_compiling() or torch_private.is_batched(flag):
        return None
    return bool(flag)


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Apply an elementwise function to matching leaves. It must keep a packed padding at zero."""
    if isinstance(tree, FlatTree):
        if all(isinstance(other, FlatTree) for other in rest):
            columns = zip(tree.buffers, *[other.buffers for other in rest], strict=True)
            return FlatTree(tree.layout, [fn(*column) for column in columns])
        tree = tree.tree()
    rest = tuple(other.tree() if isinstance(other, FlatTree) else other for other in rest)
    items = pytree.children(tree)
    if items is None:
        return fn(tree, *rest) if isinstance(tree, Tensor) else tree
    others = [dict(pytree.children(other) or ()) for other in rest]
    mapped = [map(fn, child, *[other[key] for other in others]) for key, child in items]
    return pytree.rebuild(tree, mapped)


def clone(tree: Tree) -> Tree:
    return map(_clone, tree)


def _clone(tensor: Tensor) -> Tensor:
    return tensor if is_subclass(tensor) else devices.clone(tensor)


def select(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """`new` if the condition holds, else `old`, bit for bit. The result may share tensors."""
    if readable(condition):
        return new if condition else old
    return map(lambda a, b: a if a is b else torch.where(condition, a, b), new, old)


def select_copy(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """`select`, with no flat buffer that either has."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: select_copy(condition, tree, old.get(key, tree)) for key, tree in new.items()}
    if isinstance(new, Tensor):
        return select(condition, new, old)
    return map(lambda a, b: torch.where(condition, a, b), new, old)


def needs_grad(*trees: Tree) -> bool:
    """Whether the caller may want to differentiate what is computed from these."""
    return torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in storage(trees)]


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    """The tensor in fp32 or wider."""
    dtype = wide(tensor.dtype)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def master_of(master: Tensor, weight: Tensor) -> Tensor:
    """The weight as it is now, in the master's dtype, with what rounding has left over of that.

    A weight that was only nudged, as by a second optimizer, keeps this remainder. One that was set
    to another value does not: the remainder of 100 would be a large part of 0.
    """
    rounded = master.detach().to(weight.dtype)
    if torch.compiler.is_compiling() and weight.element_size() == 2:
        # A compiler leaves out a cast down and up again, unless the bits are put to use between.
        bits, now = rounded.view(torch.int16), weight.detach().view(torch.int16)
        rounded = torch.where(bits == now, now, bits).view(weight.dtype)
    wide, rounded = weight.to(master.dtype), rounded.to(master.dtype)
    near = (wide - rounded).abs() <= 4 * torch.finfo(weight.dtype).eps * rounded.abs()
    return wide + torch.where(near, master.detach() - rounded, 0).nan_to_num(0, 0, 0)


def lerp(old: Tensor, new: Tensor, rate: Tensor) -> Tensor:
    """`(1 - rate) * old + rate * new` in the dtype of `old`, for infinite values too."""
    new, rate = new.to(old.dtype), rate.to(old.dtype)
    kept, taken = torch.where(rate == 1, 0, old), torch.where(rate == 0, 0, new)
    unbounded = (1 - rate) * kept + rate * taken
    return torch.where((new - old).isfinite(), torch.lerp(old, new, rate), unbounded)


def precise(device: torch.device) -> torch.dtype:
    """The dtype for scalars whose rounding would show, such as rates and bias corrections."""
    return torch.float32 if device.type == "mps" else torch.float64


def number(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A scalar that may change from step to step."""
    return device_ops(device).scalar(value, dtype, device)


def zeros(params: Tree) -> Tree:
    return map(lambda leaf: torch.zeros_like(leaf, dtype=wide(leaf.dtype)), params)


def counts(params: Tree) -> Tree:
    """An int64 zero per parameter."""
    packed = isinstance(params, FlatTree)
    return map(lambda x: x.new_zeros((len(x), 1) if packed else (), dtype=torch.int64), params)


def names(params: Tree) -> list[str]:
    if isinstance(params, FlatTree):
        return params.layout.names
    return [".".join(str(key) for key in path) for path, _ in pytree.walk(params)]


def flags(params: Tree, values: tuple[bool, ...]) -> Tree:
    """A bool per parameter, given in the order of `names`."""
    if isinstance(params, FlatTree):
        return params.layout.flags(values, params.device, "mask")
    remaining = iter(values)
    return map(lambda leaf: leaf.new_full((), next(remaining), dtype=torch.bool), unpack(params))


def global_norm(tree: Tree) -> Tensor:
    """The Euclidean norm of all leaves together."""
    if isinstance(tree, FlatTree) and tree.layout.shard_spec is not None:
        pairs = zip(tree.buffers, tree.layout.shares(tree.device).buffers, strict=True)
        rows = [torch.linalg.vector_norm(widen(x), dim=1, keepdim=True) ** 2 * s for x, s in pairs]
        return tree.layout.shard_spec.summed(torch.cat(rows).sum(0))[0].sqrt()
    norms = []
    for tensor in storage(tree):
        tensor = widen(tensor)
        # In parts first, because one long fp32 sum on the CPU loses digits.
        if readable(tensor) and not (tensor.requires_grad or tensor.is_complex()):
            parts = tensor.flatten().split(2**17)  # BLAS is several times faster than a norm
            norms += [torch.dot(part, part).sqrt() for part in parts]
        elif tensor.ndim == 2 and tensor.shape[1] == ROW:
            norms.append(torch.linalg.vector_norm(torch.linalg.vector_norm(tensor, dim=1)))
        else:
            norms.append(torch.linalg.vector_norm(tensor))
    norm: Tensor = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
    return norm


def hoist(factor: Tensor) -> Tensor:
    """Make a compiler compute a small factor once, not for each element that it multiplies."""
    if torch.compiler.is_compiling() and not torch_private.transforming():
        return factor.as_strided(factor.shape, factor.stride())
    return factor


def scale(tree: Tree, factor: Tensor) -> Tree:
    """Each leaf times a scalar, in the leaf's dtype. The result may be the tree itself."""
    if readable(factor) and not factor.requires_grad and factor.item() == 1:
        return tree
    return map(lambda leaf: leaf * factor.to(leaf.dtype), tree)


def scale_(tree: FlatTree, factor: Tensor) -> FlatTree:
    """The same in place."""
    if not readable(factor):
        for buffer in tree.buffers:
            buffer.mul_(factor.to(buffer.dtype))
    elif (value := factor.item()) != 1:
        for buffer in tree.buffers:
            buffer.mul_(value)
    return tree


def weigh_(tree: FlatTree, weight: Tensor) -> FlatTree:
    """`weigh` in place."""
    if not (readable(weight) and weight):
        for buffer in tree.buffers:
            buffer.masked_fill_(weight == 0, 0)
    return scale_(tree, weight)


def add_times(total: Tensor, tensor: Tensor, factor: Tensor) -> Tensor:
    """`total + tensor * factor` in the total's dtype."""
    return torch.addcmul(total, tensor, hoist(factor.to(total.dtype)))


def divide(total: Tensor, weight: Tensor) -> Tensor:
    """`total / weight` in the total's dtype, and `total` itself where the weight is zero."""
    if not (weight.ndim or weight.requires_grad) and readable(weight) and total.is_floating_point():
        return total / (weight.item() or 1)
    return total / (weight + (weight == 0)).to(total.dtype)


def weigh(value: Tensor, weight: Tensor) -> Tensor:
    """`value * weight` in fp32 or wider, and zero for a zero weight even if the value is NaN."""
    value = widen(value)
    if readable(weight):
        return value * weight.to(value.dtype) if weight else torch.zeros_like(value)
    return torch.where(weight == 0, 0, value * weight.to(value.dtype))


def add_weighted_(total: Tensor, value: Tensor, weight: Tensor) -> None:
    """`total += weigh(value, weight)`."""
    if not readable(weight):
        total.add_(weigh(value, weight))
    elif alpha := weight.item():
        total.add_(value, alpha=alpha)
