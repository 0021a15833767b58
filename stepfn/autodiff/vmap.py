"""Running a part of a stack under `torch.func.vmap`, compiled as one stage."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core import Batch, TrainState
from stepfn.core.batch import batch_shapes
from stepfn.core.layer import Layer, rules_of
from stepfn.core.seeding import borrow_generators
from stepfn.core.stage_runner import StageKind
from stepfn.core.verified import varied, verified
from stepfn.errors import ModelError
from stepfn.tensors import ops
from stepfn.tensors.flat import restock, storage
from stepfn.tensors.pytree import Tree
from stepfn.trial.compare import Attempt
from stepfn.trial.summary import Summary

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
    owner: Layer[Any],
    function: Mapped,
    state: TrainState,
    batch: Batch,
    *,
    instead: str,
    compiled: bool = True,
) -> Tree:
    """`function(state, batch)`, which calls `vmap_tree`, as a stage. `instead` is the way out."""
    if torch_private.tracing():
        return function(state, batch)
    state = state._within(vmap=state._scope.vmap._replace(alone=True))

    def work(given: TrainState) -> Tree:
        def run(stage: Callable[..., Tree]) -> Tree:
            with borrow_generators(given):
                return stage(function, given, batch)

        key = owner, given._skeleton, given.training
        return given._scope.runner.run(mapped, key, run, batch_shapes(batch))

    def probe(given: TrainState, attempt: Attempt) -> Summary:
        given = varied(given, attempt)
        summary, result = Summary(), work(given)
        # The fields of a new state are judged by their changes.
        summary.add_tree(f"{rules_of(owner).name}()", result, (given._device_trees(),))
        return summary

    attached = ops.needs_grad(state._trees(), batch)
    try:
        with torch.set_grad_enabled(attached):
            if attached or not compiled:
                with borrow_generators(state):
                    return mapped(function, state, batch)
            return verified(StageKind.MAPPED, owner, state, work, probe)
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("vmap", "Batching rule", "broadcast shape")):
            raise
        raise ModelError(
            f"{rules_of(owner).name}() cannot map this model: {error}\nInstead, {instead}."
        ) from error


@StageKind.MAPPED
def mapped(function: Mapped, state: TrainState, batch: Batch) -> Tree:
    return function(state, batch)
