"""The first state of a sharded step, from a model with or without values."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn

from stepfn.core.state import TrainState, new_state
from stepfn.distributed.materialize import Initialize, first_values
from stepfn.distributed.sharded_params import ShardedParams
from stepfn.errors import ArgumentError, ModelError
from stepfn.model.module import ModuleSkeleton
from stepfn.tensors.pytree import Tree

_meshes: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def hollow(model: Any, seed: int, carry: Tree, device: torch.device) -> TrainState:
    """A state with the model's tensors, on the meta device if they are. The rest is on `device`."""
    if isinstance(model, nn.Module) and any(param.is_meta for param in model.parameters()):
        real = [param.device for param in model.parameters() if not param.is_meta]
        return new_state(model, seed, carry, [*real, torch.empty(0, device=device).device][0])
    return new_state(model, seed, carry)


def mesh_for(state: TrainState, given: Any) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    if (spec := state.skeleton.layout.shard_spec) is not None:
        if given is None or given.ndim != 2 or _ranks(given.get_group(1)) != _ranks(spec.groups[0]):
            raise ArgumentError(
                "The model is cut over a model axis, so mesh must be the whole mesh: the data axis "
                "first, and then that one."
            )
    elif given is not None and given.ndim == 2:
        raise ArgumentError("mesh has a model axis, but the model is not cut. Pass the data axis.")
    if given is not None:
        return given
    kind, world = state.counters.steps.device.type, dist.group.WORLD
    assert world is not None
    if kind not in (known := _meshes.setdefault(world, {})):
        known[kind] = DeviceMesh.from_group(world, kind)
    return known[kind]


def filled(state: TrainState, mesh: Any, what: str, initialize: Initialize | None) -> TrainState:
    """The state with values, and with its parameters cut if that is asked for."""
    skeleton, params, buffers = state.skeleton, state.flat_params, dict(state.buffers)
    shards = None if mesh is None else ShardedParams(skeleton.layout, mesh, what)
    parts = shards if what == "params" else None
    device, hollow = state.counters.steps.device, params.device.type == "meta"
    if hollow:
        params = (parts.layout if parts else skeleton.layout).zeros(device)
    elif parts:
        params = parts.part(params)
    if hollow or any(buffer.is_meta for buffer in buffers.values()):
        if not isinstance(skeleton, ModuleSkeleton) or skeleton.layout.shard_spec is not None:
            raise ModelError("A model that is cut over a model axis needs its values at init().")
        places = {name: index for index, name in enumerate(skeleton.layout.names)}
        known = {name for name, x in buffers.items() if not x.is_meta} | set(
            () if hollow else places
        )
        for name, value in first_values(skeleton, known, initialize, int(state.rng[0])):
            if name not in places:
                buffers[name] = value
            elif parts:
                parts.keep(places[name], value, params.leaves()[places[name]])
            else:
                params.leaves()[places[name]].copy_(value)
        buffers = {name: buffer.to(device) for name, buffer in buffers.items()}
    skeleton = skeleton if shards is None else skeleton.sharded(shards)
    return state.evolve(skeleton=skeleton, params=params, buffers=buffers)


def _ranks(group: Any) -> list[int]:
    ranks: list[int] = dist.get_process_group_ranks(group)
    return ranks
