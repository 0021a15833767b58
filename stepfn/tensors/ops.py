"""Arithmetic on trees of tensors, packed or not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.compat.devices import device_ops
from stepfn.tensors import mirrors, pytree
from stepfn.tensors.flat import ROW, FlatTree, storage, unpack
from stepfn.tensors.pytree import Tree
from stepfn.tensors.subclasses import is_subclass

# Devices whose values Python can read without waiting for anything.
HOST_DEVICES = {"cpu"}


class Ambient:
    """While a backend traces a whole step, its executor, for code that is given no state."""

    recording: Any = None  # It is set only inside the trace, where no other thread can see that.


AMBIENT = Ambient()


def readable(tensor: Tensor) -> bool:
    """Whether looking at its values is free."""
    return not torch_private.tracing() and tensor.is_cpu and "cpu" in HOST_DEVICES


def known(scalar: Tensor) -> Any:
    """Its value where reading it is free, and `None` where code must compute on the device."""
    return scalar.item() if readable(scalar) else mirrors.of(scalar)


def constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A scalar that stays `known` on a device, which saves a kernel at each use."""
    scalar = torch.full((), value, dtype=dtype, device=device)
    if not (torch_private.tracing() or readable(scalar)) and devices.workplace(device) == device:
        mirrors.note(scalar, torch.full((), value, dtype=dtype, device=devices.HOST).item)
    return scalar


def converted(scalar: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in that dtype, which is `known` if the scalar is."""
    value = None if readable(scalar) else known(scalar)
    return scalar.to(dtype, copy=True) if value is None else constant(value, dtype, scalar.device)


def placed(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy there. A kernel takes a host's scalar as an argument, where a transfer would wait."""
    if tensor.device != device and tensor.is_cpu and tensor.ndim == 0:
        return torch.ones((), dtype=dtype, device=device) * tensor.to(dtype)
    return tensor.to(device, dtype, copy=True)


def as_number(scalar: Tensor) -> Any:
    """A Python number where that is free, for arithmetic that reads the same on a tensor.

    On the host, each operator on a scalar tensor costs as much as a small model's matrix product.
    """
    value = None if scalar.requires_grad else known(scalar)
    return scalar if value is None else value


def as_flag(flag: Tensor | bool, beside: Tensor) -> Tensor:
    return flag if isinstance(flag, Tensor) else beside.new_full((), flag, dtype=torch.bool)


def require(condition: Tensor, error: Callable[[], Exception] | None = None) -> None:
    """Raise where the flag can be read. A recorded step gets it as a condition of its graph.

    Elsewhere reading would stall the device, so the caller spoils its result, as with a NaN.
    """
    if AMBIENT.recording is not None:
        AMBIENT.recording.conditions.append(condition)
    elif error is not None and known(condition) is False:
        raise error()


def cond(flag: Tensor, compute: Callable[[], Tree], old: Tree) -> Tree:
    """`old` where the flag is known to be false. Elsewhere `compute()`, which must select it."""
    return old if known(flag) is False else compute()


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
    if (holds := known(condition)) is not None:
        return new if holds else old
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
    found = pytree.leaves(trees) if torch.is_grad_enabled() else []
    return True in [leaf.requires_grad for leaf in found if isinstance(leaf, (Tensor, FlatTree))]


def graph_nodes(*outputs: Tensor) -> list[Any]:
    nodes: list[Any] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = {None, *nodes}
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    """The tensor in fp32 or wider."""
    return (
        tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.to(wide(tensor.dtype))
    )


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def master_of(master: Tensor, weight: Tensor) -> Tensor:
    """The weight as it is now, in the master's dtype, with what rounding has left over of that.

    A weight that was only nudged, as by a second optimizer, keeps this remainder. One that was set
    to another value does not: the remainder of 100 would be a large part of 0.
    """
    rounded = master.detach().to(weight.dtype)
    if torch_private.is_compiling() and weight.element_size() == 2:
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


def flags_if(condition: Tensor, flags: Tree) -> Tree:
    """The flags, or all false unless the scalar is nonzero."""
    kept = map(lambda flag: torch.logical_and(flag, condition), flags)
    return kept.alike_as(flags) if isinstance(flags, FlatTree) else kept


def either(first: FlatTree, second: FlatTree) -> FlatTree:
    """The flags that are set in one of the two."""
    joined: FlatTree = map(torch.logical_or, first, second)
    return joined.alike_as(first, second)


def global_norm(tree: Tree) -> Tensor:
    """The Euclidean norm of all leaves together."""
    if isinstance(tree, FlatTree) and tree.layout.shard_spec is not None:
        pairs = zip(tree.buffers, tree.layout.shares(tree.device).buffers, strict=True)
        rows = [torch.linalg.vector_norm(widen(x), dim=1, keepdim=True) ** 2 * s for x, s in pairs]
        return tree.layout.shard_spec.summed(torch.cat(rows).sum(0))[0].sqrt()
    norms = []
    for tensor in tree.buffers if isinstance(tree, FlatTree) else storage(tree):
        tensor = widen(tensor)
        # In parts first, because one long fp32 sum on the CPU loses digits.
        if readable(tensor) and not (tensor.requires_grad or tensor.is_complex()):
            flat = tensor.flatten()  # BLAS is several times faster than a norm
            parts = flat.split(2**17) if flat.numel() > 2**17 else [flat]
            norms += [torch.dot(part, part).sqrt() for part in parts]
        elif tensor.ndim == 2 and tensor.shape[1] == ROW:
            norms.append(torch.linalg.vector_norm(torch.linalg.vector_norm(tensor, dim=1)))
        else:
            norms.append(torch.linalg.vector_norm(tensor))
    norm: Tensor = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
    return norm


def hoist(factor: Tensor) -> Tensor:
    """Make a compiler compute a small factor once, not for each element that it multiplies."""
    if torch_private.is_compiling() and not torch_private.transforming():
        return factor.as_strided(factor.shape, factor.stride())
    return factor


def scale(tree: Tree, factor: Tensor) -> Tree:
    """Each leaf times a scalar, in the leaf's dtype. The result may be the tree itself."""
    if known(factor) == 1 and not factor.requires_grad:
        return tree
    return map(lambda leaf: leaf * factor.to(leaf.dtype), tree)


def scale_(tree: FlatTree, factor: Tensor | float) -> FlatTree:
    """The same in place."""
    factor = as_number(factor) if isinstance(factor, Tensor) else factor
    if isinstance(factor, Tensor) or factor != 1:
        for buffer in tree.buffers:
            buffer.mul_(factor.to(buffer.dtype) if isinstance(factor, Tensor) else factor)
    return tree


def weigh_(tree: FlatTree, weight: Tensor) -> FlatTree:
    """`weigh` in place."""
    if not known(weight):
        for buffer in tree.buffers:
            buffer.masked_fill_(weight == 0, 0)
    return scale_(tree, weight)


def add_times(total: Tensor, tensor: Tensor, factor: Tensor) -> Tensor:
    """`total + tensor * factor` in the total's dtype."""
    return torch.addcmul(total, tensor, hoist(factor.to(total.dtype)))


def divide(total: Tensor, weight: Tensor) -> Tensor:
    """`total / weight` in the total's dtype, and `total` itself where the weight is zero."""
    is_number = not (weight.ndim or weight.requires_grad) and total.is_floating_point()
    if is_number and (value := known(weight)) is not None:
        return total / (value or 1)
    return total / (weight + (weight == 0)).to(total.dtype)


def weigh(value: Tensor, weight: Tensor) -> Tensor:
    """`value * weight` in fp32 or wider, and zero for a zero weight even if the value is NaN."""
    value = widen(value)
    product = value * (weight if weight.dtype == value.dtype else weight.to(value.dtype))
    return product if known(weight) else torch.where(weight == 0, 0, product)


def add_weighted_(total: Tensor, value: Tensor, weight: Tensor) -> None:
    """`total += weigh(value, weight)`."""
    if (alpha := known(weight)) is None:
        weight = weight.to(total.dtype)
        total.addcmul_(torch.where(weight == 0, weight, value), weight)
    elif alpha:
        total.add_(value, alpha=alpha)
