"""The first state of a sharded step, from a model with or without values."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepfn.compat import torch_private
from stepfn.core import TrainState
from stepfn.core.state import Start, new_state
from stepfn.distributed.buckets import blocks_of
from stepfn.distributed.sharded_params import ShardedParams
from stepfn.errors import ArgumentError, ModelError
from stepfn.model.module import ModuleSkeleton
from stepfn.tensors import prng

Initialize = Callable[[nn.Module], object]

_meshes: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def hollow(start: Start, device: torch.device) -> TrainState:
    """A state with the model's tensors, on the meta device if they are. The rest is on `device`."""
    params = list(start.model.parameters()) if isinstance(start.model, nn.Module) else []
    if any(param.is_meta for param in params):
        real = [param.device for param in params if not param.is_meta]
        return new_state(start, [*real, torch.empty(0, device=device).device][0])
    return new_state(start)


def mesh_for(state: TrainState, given: Any) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    if (spec := state._skeleton.layout.shard_spec) is not None:
        ranks = dist.get_process_group_ranks
        if given is None or given.ndim != 2 or ranks(given.get_group(1)) != ranks(spec.groups[0]):
            raise ArgumentError(
                "The model is sharded over a model axis, so mesh must be the whole mesh: the data "
                "axis first, and then that one."
            )
    elif given is not None and given.ndim == 2:
        raise ArgumentError(
            "mesh has a model axis, but the model is not sharded. Pass the data axis."
        )
    if given is not None:
        return given
    kind, world = state.counters.steps.device.type, dist.group.WORLD
    assert world is not None
    if kind not in (known := _meshes.setdefault(world, {})):
        known[kind] = DeviceMesh.from_group(world, kind)
    return known[kind]


def filled(state: TrainState, mesh: Any, what: str, initialize: Initialize | None) -> TrainState:
    """The state with values, and with its parameters cut if that is asked for."""
    skeleton, params, buffers = state._skeleton, state._params, dict(state.buffers)
    shards = None if mesh is None else ShardedParams(skeleton.layout, mesh, what)
    parts = shards if what == "params" else None
    device, hollow = state.counters.steps.device, params.device.type == "meta"
    if hollow:
        params = (parts.layout if parts else skeleton.layout).zeros(device)
    elif parts:
        params = parts.part(params)
    if hollow or any(buffer.is_meta for buffer in buffers.values()):
        if not isinstance(skeleton, ModuleSkeleton) or skeleton.layout.shard_spec is not None:
            raise ModelError(
                "A model that is sharded over a model axis needs its values at init()."
            )
        places = {name: index for index, name in enumerate(skeleton.layout.names)}
        known = {name for name, x in buffers.items() if not x.is_meta}
        known.update(() if hollow else places)
        for name, value in _first_values(skeleton, known, initialize, int(state.rng[0])):
            if name not in places:
                buffers[name] = value
            elif parts:
                parts.keep(places[name], value, params.leaves()[places[name]])
            else:
                params.leaves()[places[name]].copy_(value)
        buffers = {name: buffer.to(device) for name, buffer in buffers.items()}
    skeleton = skeleton if shards is None else skeleton.sharded(shards)
    return state._evolve(skeleton=skeleton, params=params, buffers=buffers)


def _first_values(
    skeleton: ModuleSkeleton, known: set[str], initialize: Initialize | None, seed: int
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor by name, on the host, so that every rank draws the same. `known` ones stay."""
    root = skeleton.hollow()
    names = {id(x): name for name, x in [*root.named_parameters(), *root.named_buffers()]}
    holes = [*root.parameters(), *root.buffers()]  # alive, so that their ids stay theirs
    visited: set[nn.Module] = set()
    done: set[str] = set(known)
    for number, block in enumerate([*blocks_of(root).values(), root]):
        children_first: list[nn.Module] = []
        block.apply(children_first.append)
        modules = [module for module in dict.fromkeys(children_first) if module not in visited]
        visited.update(modules)
        kinds = torch_private.own_parameters, torch_private.own_buffers
        tables = [table_of(module) for module in modules for table_of in kinds]
        sites = [(table, key, x) for table in tables for key, x in table.items() if x is not None]
        made = {id(hole): _unset(hole) for _, _, hole in sites}
        for table, key, hole in sites:
            table[key] = made[id(hole)]
        own_seed = prng.derive(prng.initial(seed).tolist(), prng.Stream(0, (number,), ("init",)))
        with prng.host_generators(own_seed), torch.no_grad():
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
