"""First values for a model on the meta device, made a block at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from stepfn.compat import torch_private
from stepfn.distributed.blocks import blocks_of
from stepfn.errors import ModelError
from stepfn.model.module import ModuleSkeleton
from stepfn.tensors import prng

Initialize = Callable[[nn.Module], object]


def first_values(
    skeleton: ModuleSkeleton, known: set[str], initialize: Initialize | None, seed: int
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor by name, on the host, so that every rank draws the same. `known` ones stay."""
    root = skeleton.hollow()
    names = {id(x): name for name, x in [*root.named_parameters(), *root.named_buffers()]}
    holes = [*root.parameters(), *root.buffers()]  # alive, so that their ids stay theirs
    visited: set[nn.Module] = set()
    done: set[str] = set(known)
    for number, block in enumerate([*blocks_of(root).values(), root]):
        modules = [module for module in _children_first(block) if module not in visited]
        visited.update(modules)
        tables = [
            t
            for m in modules
            for t in (torch_private.own_parameters(m), torch_private.own_buffers(m))
        ]
        sites = [(table, key, x) for table in tables for key, x in table.items() if x is not None]
        made = {id(hole): _unset(hole) for _, _, hole in sites}
        for table, key, hole in sites:
            table[key] = made[id(hole)]
        with (
            prng.host_generators(
                prng.derive(prng.initial(seed), prng.Stream(0, (number,), ("init",)))
            ),
            torch.no_grad(),
        ):
            for module in modules:
                _reset(module)
                if initialize is not None:
                    initialize(module)
        for table, key, hole in sites:
            value, table[key] = table[key], hole
            if (name := names[id(hole)]) not in done:
                done.add(name)
                yield name, _checked(name, value.detach())
    del holes


def _children_first(module: nn.Module) -> list[nn.Module]:
    order: dict[nn.Module, None] = {}
    module.apply(lambda visited: order.setdefault(visited))
    return list(order)


def _reset(module: nn.Module) -> None:
    # Attention has only the second.
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if callable(reset):
        reset()


def _mark(dtype: torch.dtype) -> float:
    """A value that no initialisation leaves in every element."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return 2 if dtype == torch.bool else torch.iinfo(dtype).max


def _unset(hole: Tensor) -> Tensor:
    dtype = torch.uint8 if hole.dtype == torch.bool else hole.dtype
    tensor = torch.full(hole.shape, _mark(hole.dtype), dtype=dtype, device="cpu").view(hole.dtype)
    return nn.Parameter(tensor, hole.requires_grad) if isinstance(hole, nn.Parameter) else tensor


def _checked(name: str, value: Tensor) -> Tensor:
    bits = value.view(torch.uint8) if value.dtype == torch.bool else value
    if value.is_meta or (bits.isnan() | (bits == _mark(value.dtype))).any():
        raise ModelError(
            f"{name!r} is on the meta device, and no reset_parameters() gives it values. Set them "
            "in a function of each submodule: shard(..., initialize=fn)."
        )
    return value
