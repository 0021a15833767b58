"""One forward and backward pass over a state's tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _random, _torch, _tree
from ._audit import Audit, reaches_nothing
from ._errors import ModelError
from ._forward import Outcome
from ._packed import Packed
from ._skeleton import Buffers
from ._state import TrainState

LossOf = Callable[[Any], Outcome]


class Result(NamedTuple):
    outcome: Outcome
    buffers: Buffers
    gradients: Packed | None = None
    used: Packed | None = None


def run(owner: object, loss: LossOf, state: TrainState, params: Packed, attached: bool) -> Result:
    """Evaluate `loss(model)` and, in training, its gradient.

    `attached` keeps the results differentiable. `owner` is who remembers what has been checked.
    """
    if _torch.tracing():
        return _with_func(loss, state, params) if state.training else _traced(loss, state, params)
    audit = Audit(owner, state)
    if state.training:
        return _with_autograd(loss, state, params, attached, audit)
    try:
        return _evaluate(loss, state, params, attached or audit.differentiates_in_eval, audit)
    except RuntimeError as error:
        if "does not require grad" not in str(error) or audit.differentiates_in_eval:
            raise
    # The loss takes a gradient of its own, as a gradient penalty does.
    audit.differentiates_in_eval = True
    return _evaluate(loss, state, params, True, audit)


def _with_autograd(
    loss: LossOf, state: TrainState, params: Packed, attached: bool, audit: Audit
) -> Result:
    skeleton = state._skeleton
    if not attached and any(buffer.requires_grad for buffer in params.buffers):
        params = _tree.map(Tensor.detach, params)
    leaves = skeleton.trainable(audit.protect(params).leaves())
    buffers = _scratch_buffers(state)
    # The tensors stay bound through the backward pass, where checkpointed blocks run again.
    with _random.borrow(state), torch.enable_grad(), skeleton.bound(leaves, buffers, True) as model:
        with audit.watch(leaves, buffers), _autocast(state):
            outcome = loss(model)
        moved = _settle(state, buffers, outcome, attached)
        try:
            gradients = _gradients(outcome.objective, leaves, attached)
        except RuntimeError:
            audit.check_graph(outcome.objective, None)
            raise
    used = tuple(gradient is not None for gradient in gradients)
    audit.check_graph(outcome.objective, used)
    if not any(used) and outcome.weight != 0:
        raise reaches_nothing()
    layout, device = skeleton.layout, params.device
    return Result(outcome, moved, layout.pack(gradients, device), layout.flags(used, device))


def _gradients(objective: Tensor, leaves: list[Tensor], attached: bool) -> list[Tensor | None]:
    live = [leaf for leaf in leaves if leaf.requires_grad]  # a loss may freeze some as it goes
    if not (live and objective.requires_grad):
        return [None] * len(leaves)
    with _no_autocast(objective.device):
        found = iter(torch.autograd.grad(objective, live, allow_unused=True, create_graph=attached))
    gradients = [next(found) if leaf.requires_grad else None for leaf in leaves]
    return [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]


def _evaluate(loss: LossOf, state: TrainState, params: Packed, taped: bool, audit: Audit) -> Result:
    leaves = [x if x.requires_grad else x.detach() for x in audit.protect(params).leaves()]
    buffers = _scratch_buffers(state)
    with (
        _random.borrow(state),
        torch.set_grad_enabled(taped),
        state._skeleton.bound(leaves, buffers, False) as model,
        audit.watch(leaves, buffers),
        _autocast(state),
    ):
        return Result(loss(model), state.buffers)


def _traced(loss: LossOf, state: TrainState, params: Packed) -> Result:
    buffers = _scratch_buffers(state)
    with state._skeleton.bound(params.leaves(), buffers, False) as model, _autocast(state):
        return Result(loss(model), state.buffers)


def _with_func(loss: LossOf, state: TrainState, params: Packed) -> Result:
    """The pass under `torch.func` transforms and a user's own `torch.compile`."""
    skeleton, leaves = state._skeleton, params.leaves()

    # torch.func gives an unused parameter a gradient of zeros. To tell it from a used one, each
    # gets sqrt(probe) added at probe = 0: no change in value, but an infinite slope, so the
    # probe's gradient is finite only if the backward pass never came by.
    def objective(leaves: Sequence[Tensor], probes: Sequence[Tensor]) -> tuple[Tensor, Any]:
        probed = [leaf + probe.sqrt() for leaf, probe in zip(leaves, probes, strict=True)]
        buffers = _scratch_buffers(state)
        with skeleton.bound(skeleton.hooked(probed), buffers, True) as model:
            with _autocast(state):
                outcome = loss(model)
            moved = _settle(state, buffers, outcome, True)
        if not outcome.objective.requires_grad:
            raise reaches_nothing()
        carry = () if outcome.carry is None else (outcome.carry,)  # torch.func takes no `None`
        moved = {name: moved[name] for name in moved if name not in skeleton.frozen}
        return outcome.objective, (tuple(outcome[:-1]), carry, moved)

    probes = [torch.zeros((), dtype=torch.float32, device=params.device) for _ in leaves]
    try:
        (gradients, slopes), aux = torch.func.grad(objective, (0, 1), has_aux=True)(leaves, probes)
    except RuntimeError as error:
        if "torch.func" in str(error) or "functorch" in str(error):
            raise ModelError(
                f"This model cannot run under a torch.func transform or your own torch.compile: "
                f"{error}\nCall the step directly, or through stepfn.compile()."
            ) from error
        raise
    fields, carry, moved = aux
    return Result(
        Outcome._make((*fields, carry[0] if carry else None)),
        {**state.buffers, **moved},
        skeleton.layout.pack(gradients, params.device),
        skeleton.layout.pack_scalars([~slope.detach().isfinite() for slope in slopes]),
    )


def _scratch_buffers(state: TrainState) -> Buffers:
    """Buffers that a forward pass may write to. Frozen parameters are not copied."""
    frozen = state._skeleton.frozen
    return {
        name: (x if x.requires_grad else x.detach()) if name in frozen else x.clone()
        for name, x in state.buffers.items()
    }


def _settle(state: TrainState, buffers: Buffers, outcome: Outcome, attached: bool) -> Buffers:
    """Copy the moved buffers out before a recomputation moves them again.

    A part of weight zero moves nothing.
    """
    if not buffers:
        return state.buffers
    skeleton, counted = state._skeleton, outcome.weight != 0
    moved = skeleton.buffers_after(buffers)
    return {
        name: old
        if name in skeleton.frozen
        else torch.where(counted, moved[name] if attached else moved[name].detach(), old)
        for name, old in state.buffers.items()
    }


def _autocast(state: TrainState) -> AbstractContextManager[Any]:
    dtype, device = state._plan.autocast, state._device
    return _no_autocast(device) if dtype is None else torch.autocast(device.type, dtype)


def _no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Keep out an autocast that the caller has entered."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
