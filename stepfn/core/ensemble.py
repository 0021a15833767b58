"""Several states as one, with a leading axis."""

from collections.abc import Iterable

import torch

from stepfn.core.state import TrainState, check_state
from stepfn.errors import ArgumentError, StateError
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import unpack


def stack(states: Iterable[TrainState]) -> TrainState:
    """Several states as one with a leading axis, for `vmap`. It is `torch.stack` on each tensor.

    Args:
        states: States of one step and one kind of model.

    Raises:
        StateError: If they differ in their model, their shapes or their device.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.sgd())
        >>> sf.stack([step.init(torch.tensor(value)) for value in (1.0, 2.0)]).params
        tensor([1., 2.])
    """
    members = [] if isinstance(states, TrainState) else list(states)
    if not members:
        raise ArgumentError("stack() takes a list of at least one state.")
    for index, state in enumerate(members):
        check_state(state)
        if fault := _difference(state, members[0]):
            raise StateError(f"states[{index}] cannot be stacked with states[0]: {fault}.")
    fields = ops.map(lambda *leaves: torch.stack(leaves), *[state._trees() for state in members])
    return members[0]._evolve(**fields)


def unstack(state: TrainState) -> list[TrainState]:
    """Copies of the members of a stack of states.

    Args:
        state: The result of `stack`, or of a `vmap` step.

    Raises:
        StateError: For a single state.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.sgd())
        >>> both = sf.stack([step.init(torch.tensor(value)) for value in (1.0, 2.0)])
        >>> sf.unstack(both)[1].params
        tensor(2.)
    """
    count, fields = count_members(state, "unstack"), state._trees()
    return [state._evolve(**ops.map(lambda x, i=i: x[i].clone(), fields)) for i in range(count)]


def count_members(state: TrainState, caller: str) -> int:
    check_state(state)
    if len(state.rng.shape) != 2:
        raise StateError(
            f"{caller}() takes a stack of states, but got one state. Make a stack with "
            "stack([step.init(model, seed) for ...])."
        )
    return state.rng.shape[0]


def _difference(state: TrainState, first: TrainState) -> str | None:
    if state.rng.ndim != 1:
        return "it is a stack already"
    if state.device != first.device:
        return f"it is on {state.device}, not on {first.device}"
    if fault := pytree.mismatch("state", unpack(state._trees()), unpack(first._trees())):
        return fault
    if state._skeleton != first._skeleton:
        return "their models differ in a layer or a setting"
    if state.scaler is not None and first.scaler and state.scaler.rule != first.scaler.rule:
        return "their loss scales follow different rules"
    return None
