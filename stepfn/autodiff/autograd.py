"""One forward and backward pass over a state's tensors.

`torch.autograd.grad` takes every model, so it is the default. A backend may trace it into one
graph with the forward pass. `torch.func` takes over where the caller is tracing the whole step.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from stepfn.autodiff.backward import differentiate, has_custom_functions
from stepfn.autodiff.checks import Audit, reaches_nothing
from stepfn.autodiff.forward import Outcome, Question, forward
from stepfn.autodiff.functional import forward_only, with_gradients
from stepfn.autodiff.passes import (
    Model,
    Result,
    backward_pass,
    moved_buffers,
    pass_autocast,
    scratch_buffers,
    taped_if_need_be,
)
from stepfn.compat import torch_private
from stepfn.compiler.backend import Stage
from stepfn.core import timing
from stepfn.core.batch import batch_shapes
from stepfn.core.scope import Plan
from stepfn.core.state import TrainState
from stepfn.model.skeleton import Buffers
from stepfn.tensors import ops, prng
from stepfn.tensors.flat import Packed


def run(owner: object, question: Question, state: TrainState) -> Result:
    """Evaluate the loss and, in training, its gradient. `owner` keys what is cached."""
    skeleton, backend = state._skeleton, state._plan.backend
    model = Model(
        skeleton, skeleton.layout.params(state._params), state.buffers, state._plan.autocast
    )
    if torch_private.tracing():
        with prng.borrow(state):
            return (with_gradients if state.training else forward_only)(question, model)

    def work(stage: Stage) -> Result:
        with prng.borrow(state):
            if state.training:
                return _with_autograd(stage, question, model, Audit(owner, state), state._plan)
            audit = Audit(owner, state)
            run_pass = functools.partial(_evaluate, stage, question, model, audit)
            return taped_if_need_be(audit, question, run_pass)

    if state._plan.attached or ops.needs_grad(
        model.params, model.buffers, question.batch, state.carry
    ):
        question = question._replace(attached=True)
        return work(forward)  # Compiled graphs cannot be differentiated twice.

    def fused_work(stage: Stage) -> Result:
        with prng.borrow(state), torch.enable_grad():
            outcome, moved, gradients, used = stage(question, model)
        return _result(model, Outcome(*outcome), {**model.buffers, **moved}, gradients, used)

    key = owner, skeleton, state.training
    shapes = batch_shapes(question.batch)
    if state.training and skeleton.traceable and not timing.timed():
        return backend._fuse(
            forward_and_backward,
            key,
            fused_work,
            shapes,
            otherwise=lambda: backend._run(forward, key, work, shapes),
        )
    return backend._run(forward, key, work, shapes)


def _with_autograd(
    stage: Stage, question: Question, model: Model, audit: Audit, plan: Plan
) -> Result:
    skeleton, params, attached = model.skeleton, model.params, question.attached
    if not attached and any(buffer.requires_grad for buffer in params.buffers):
        params = ops.map(Tensor.detach, params)
    leaves, buffers = skeleton.trainable(audit.protect(params).leaves()), scratch_buffers(model)
    # The tensors stay bound through the backward pass, where checkpointed blocks run again.
    with torch.enable_grad(), skeleton.bound(leaves, buffers, True) as bound:
        watch = audit.watch(leaves, buffers, stage is not forward)
        with watch, pass_autocast(model), timing.section("forward"):
            outcome = stage(bound, question.private_copy())
        reentrant = has_custom_functions(outcome.objective)
        if plan.sink is not None and outcome.objective.requires_grad and not reentrant:
            _hand_on(plan, leaves, outcome)
        try:
            with backward_pass(model, buffers, outcome, attached) as moved:
                gradients = differentiate(outcome.objective, leaves, attached, reentrant)
        except RuntimeError:
            audit.check_graph(outcome.objective, None)
            raise
    if plan.sink is not None and reentrant:  # where only the end shows a gradient to be whole
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                plan.sink.take(index, gradient, outcome.factor, plan.last)
    used = tuple(gradient is not None for gradient in gradients)
    audit.check_graph(outcome.objective, used, from_originals=ops.needs_grad(params))
    raw = skeleton.layout.pack(gradients, params.device) if plan.sink is None else None
    return _result(model, outcome, moved, raw, used)


def _hand_on(plan: Plan, leaves: list[Tensor], outcome: Outcome) -> None:
    """Give each gradient to the plan's sink as it is made."""
    factor = outcome.factor

    def hook(index: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        plan.sink.take(index, gradient.to_dense(), factor, plan.last)
        # In its place, one without memory, since autograd holds it to the end.
        return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    for index, leaf in enumerate(leaves):
        if leaf.requires_grad:
            leaf.register_hook(functools.partial(hook, index))


def forward_and_backward(question: Question, model: Model) -> tuple[Any, ...]:
    """The same pass as one stage, for a backend that can trace `torch.autograd.grad`."""
    leaves = [leaf.detach().requires_grad_() for leaf in model.params.leaves()]
    buffers = scratch_buffers(model, fused=True)
    with model.skeleton.bound(leaves, buffers, True) as bound:
        with pass_autocast(model):
            outcome = forward(bound, question.private_copy())
        moved = moved_buffers(model, buffers, outcome, False)
    gradients = differentiate(outcome.objective, leaves, False)
    packed = model.skeleton.layout.pack(gradients, model.params.device)
    used = tuple(gradient is not None for gradient in gradients)
    return (None, *outcome[1:]), moved, packed, used


def _result(
    model: Model,
    outcome: Outcome,
    buffers: Buffers,
    gradients: Packed | None,
    used: tuple[bool, ...],
) -> Result:
    if not any(used) and outcome.weight != 0:
        raise reaches_nothing()
    return Result(
        outcome, buffers, gradients, model.skeleton.layout.flags(used, model.params.device)
    )


def _evaluate(stage: Stage, question: Question, model: Model, audit: Audit, taped: bool) -> Result:
    leaves = [x if x.requires_grad else x.detach() for x in audit.protect(model.params).leaves()]
    if audit.differentiates_in_eval:
        leaves = model.skeleton.trainable(leaves)
    buffers = scratch_buffers(model)
    with (
        torch.set_grad_enabled(taped),
        model.skeleton.bound(leaves, buffers, False) as bound,
        audit.watch(leaves, buffers, stage is not forward),
        pass_autocast(model),
    ):
        return Result(stage(bound, question.private_copy()), model.buffers)
