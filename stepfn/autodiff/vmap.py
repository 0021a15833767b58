"""Running a part of a stack under `torch.func.vmap`, compiled as one stage."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core.batch import batch_shapes
from stepfn.core.layer import Batch, Layer
from stepfn.core.state import TrainState
from stepfn.errors import ModelError
from stepfn.tensors import ops, prng
from stepfn.tensors.flat import restock, storage
from stepfn.tensors.pytree import Tree

Mapped = Callable[[TrainState, Batch], Tree]


def vmap_tree(function: Callable[[Tree], Tree], inputs: Tree) -> Tree:
    """Map over the first dimension of all tensors that have one. Trees may hold anything else."""
    results = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        results.append(function(restock(inputs, tensors)))
        return storage(results)

    tensors = storage(inputs)
    dims = tuple(0 if tensor.ndim else None for tensor in tensors)
    outputs = torch.func.vmap(flat, dims, randomness="different")(*tensors)
    return restock(results[0], outputs)


def run_mapped(
    owner: Layer[Any], function: Mapped, state: TrainState, batch: Batch, *, compiled: bool = True
) -> Tree:
    """`function(state, batch)`, which calls `vmap`, by the state's backend."""
    if torch_private.tracing():
        return function(state, batch)
    state, backend = state.within(mapped=True), state.scope.backend

    def work(stage: Callable[..., Tree]) -> Tree:
        with prng.borrow(state):
            return stage(function, state, batch)

    attached = ops.needs_grad(state.trees(), batch)
    try:
        with torch.set_grad_enabled(attached):
            if attached or not compiled:
                return work(mapped)
            shapes = batch_shapes(batch)
            return backend._run(mapped, (owner, state.skeleton, state.training), work, shapes)
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("vmap", "Batching rule", "broadcast shape")):
            raise
        way_out = "loop over the states" if owner._name == "vmap" else "pass vectorize=False"
        raise ModelError(
            f"{owner._name}() cannot map this model: {error}\nInstead, {way_out}."
        ) from error


def mapped(function: Mapped, state: TrainState, batch: Batch) -> Tree:
    return function(state, batch)
