"""One forward and backward pass over a state's tensors.

`torch.autograd.grad` takes every model, so it is the default. A backend may trace it into one
graph with the forward pass. `torch.func` takes over where the caller is tracing the whole step.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _pytree, _random, _sections, _torch, _tree
from ._audit import Audit, reaches_nothing
from ._backend import Stage
from ._errors import ModelError
from ._forward import Outcome, Question, forward
from ._packed import Packed, restock, storage
from ._plan import Plan
from ._skeleton import Buffers, Skeleton
from ._state import TrainState
from ._wide_norms import WideNorms


class Model(NamedTuple):
    """What a pass needs of the state."""

    skeleton: Skeleton
    params: Packed
    buffers: Buffers
    autocast: torch.dtype | None


class Result(NamedTuple):
    outcome: Outcome
    buffers: Buffers
    gradients: Packed | None = None
    used: Packed | None = None


def run(owner: object, question: Question, state: TrainState) -> Result:
    """Evaluate the loss and, in training, its gradient. `owner` keys what is cached."""
    skeleton, backend = state._skeleton, state._plan.backend
    model = Model(
        skeleton, skeleton.layout.params(state._params), state.buffers, state._plan.autocast
    )
    if _torch.tracing():
        with _random.borrow(state):
            return (_with_func if state.training else _forward_only)(question, model)

    def work(stage: Stage) -> Result:
        with _random.borrow(state):
            if state.training:
                return _with_autograd(stage, question, model, Audit(owner, state), state._plan)
            audit = Audit(owner, state)
            run_pass = functools.partial(_evaluate, stage, question, model, audit)
            return taped_if_need_be(audit, question, run_pass)

    if state._plan.attached or _tree.needs_grad(
        model.params, model.buffers, question.batch, state.carry
    ):
        question = question._replace(attached=True)
        return work(forward)  # Compiled graphs cannot be differentiated twice.

    def fused_work(stage: Stage) -> Result:
        with _random.borrow(state), torch.enable_grad():
            outcome, moved, gradients, used = stage(question, model)
        return _result(model, Outcome(*outcome), {**model.buffers, **moved}, gradients, used)

    key = owner, skeleton, state.training
    shapes = [leaf.shape for leaf in _pytree.tensors(question.batch)]
    if state.training and skeleton.traceable and not _sections.timed():
        return backend.fuse(
            forward_and_backward,
            key,
            fused_work,
            shapes,
            otherwise=lambda: backend.run(forward, key, work, shapes),
        )
    return backend.run(forward, key, work, shapes)


def _with_autograd(
    stage: Stage, question: Question, model: Model, audit: Audit, plan: Plan
) -> Result:
    skeleton, params, attached = model.skeleton, model.params, question.attached
    if not attached and any(buffer.requires_grad for buffer in params.buffers):
        params = _tree.map(Tensor.detach, params)
    leaves, buffers = skeleton.trainable(audit.protect(params).leaves()), scratch_buffers(model)
    # The tensors stay bound through the backward pass, where checkpointed blocks run again.
    with torch.enable_grad(), skeleton.bound(leaves, buffers, True) as bound:
        watch = audit.watch(leaves, buffers, stage is not forward)
        with watch, autocast(model), _sections.section("forward"):
            outcome = stage(bound, question.private_copy())
        if plan.sink is not None and outcome.objective.requires_grad:
            _hand_on(plan, leaves, outcome)
        try:
            with backward_pass(model, buffers, outcome, attached) as moved:
                gradients = differentiate(outcome.objective, leaves, attached)
        except RuntimeError:
            audit.check_graph(outcome.objective, None)
            raise
    used = tuple(gradient is not None for gradient in gradients)
    audit.check_graph(outcome.objective, used, from_originals=_tree.needs_grad(params))
    raw = skeleton.layout.pack(gradients, params.device) if plan.sink is None else None
    return _result(model, outcome, moved, raw, used)


@contextmanager
def backward_pass(
    model: Model, scratch: Buffers, outcome: Outcome, attached: bool
) -> Iterator[Buffers]:
    """Stands around one, and gives the buffers as the whole pass leaves them."""
    moved = {**model.buffers, **moved_buffers(model, scratch, outcome, attached)}
    unmoved = [name for name, x in scratch.items() if not _torch.version(x)]
    with _sections.section("backward"):
        yield moved
    # A recomputation repeats the forward pass's writes. Any other write is a backward hook's.
    if hooked := {name for name in unmoved if _torch.version(scratch[name])}:
        late = moved_buffers(model, scratch, outcome, attached)
        moved.update({name: late[name] for name in hooked & late.keys()})


def _hand_on(plan: Plan, leaves: list[Tensor], outcome: Outcome) -> None:
    """Give each gradient to the plan's sink as it is made.

    A custom backward pass may take gradients of its own, which call the same hooks.
    """
    ours: list[int] = []
    factor = outcome.factor

    def hook(index: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or _torch.backward_pass_id() != ours[0]:
            return None
        plan.sink.take(index, gradient.to_dense(), factor, plan.last)
        # In its place, one without memory, since autograd holds it to the end.
        return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    outcome.objective.register_hook(lambda _: ours.append(_torch.backward_pass_id()))
    for index, leaf in enumerate(leaves):
        if leaf.requires_grad:
            leaf.register_hook(functools.partial(hook, index))


def forward_and_backward(question: Question, model: Model) -> tuple[Any, ...]:
    """The same pass as one stage, for a backend that can trace `torch.autograd.grad`."""
    leaves = [leaf.detach().requires_grad_() for leaf in model.params.leaves()]
    buffers = scratch_buffers(model)
    with model.skeleton.bound(leaves, buffers, True) as bound:
        with autocast(model):
            outcome = forward(bound, question.private_copy())
        moved = moved_buffers(model, buffers, outcome, False)
    gradients = differentiate(outcome.objective, leaves, False)
    packed = model.skeleton.layout.pack(gradients, model.params.device)
    used = tuple(gradient is not None for gradient in gradients)
    return (None, *outcome[1:]), moved, packed, used


def differentiate(objective: Tensor, leaves: list[Tensor], attached: bool) -> list[Tensor | None]:
    live = [leaf for leaf in leaves if leaf.requires_grad]  # a loss may freeze some as it goes
    if not (live and objective.requires_grad):
        return [None] * len(leaves)
    with _no_autocast(objective.device):
        found = iter(torch.autograd.grad(objective, live, allow_unused=True, create_graph=attached))
    gradients = [next(found) if leaf.requires_grad else None for leaf in leaves]
    return [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]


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
        autocast(model),
    ):
        return Result(stage(bound, question.private_copy()), model.buffers)


def taped_if_need_be(
    audit: Audit, question: Question, run_pass: Callable[[bool], Result]
) -> Result:
    """Evaluate without a tape, unless the loss takes a gradient of its own, as a penalty does."""
    taped = question.attached or audit.differentiates_in_eval
    try:
        return run_pass(taped)
    except RuntimeError as error:
        if taped or "does not require grad" not in str(error):
            raise
    audit.differentiates_in_eval = True
    return run_pass(True)


def _forward_only(question: Question, model: Model) -> Result:
    leaves, buffers = model.params.leaves(), scratch_buffers(model)
    with (
        model.skeleton.bound(leaves, buffers, False) as bound,
        autocast(model),
        _mixed_norms(model),
    ):
        return Result(
            forward(bound, question._replace(attached=True).private_copy()), model.buffers
        )


def _with_func(question: Question, model: Model) -> Result:
    """The pass under `torch.func` transforms and a user's own `torch.compile`."""
    skeleton, leaves, device = model.skeleton, model.params.leaves(), model.params.device

    # torch.func gives an unused parameter a gradient of zeros. To tell it from a used one, each
    # gets sqrt(probe) added at probe = 0: no change in value, but an infinite slope, so the
    # probe's gradient is finite only if the backward pass never came by.
    def objective(leaves: Sequence[Tensor], probes: Sequence[Tensor]) -> tuple[Tensor, Any]:
        probed = [leaf + probe.sqrt() for leaf, probe in zip(leaves, probes, strict=True)]
        buffers = scratch_buffers(model)
        with skeleton.bound(skeleton.hooked(probed), buffers, True) as bound:
            with autocast(model), _mixed_norms(model):
                outcome = forward(bound, question._replace(attached=True).private_copy())
            moved = moved_buffers(model, buffers, outcome, True)
        if not outcome.objective.requires_grad:
            raise reaches_nothing()
        results.append((outcome, moved))
        return outcome.objective, storage(results)  # torch.func hands on nothing but tensors

    results: list[tuple[Outcome, Buffers]] = []
    probes = [torch.zeros((), dtype=torch.float32, device=device) for _ in leaves]
    try:
        (gradients, slopes), aux = torch.func.grad(objective, (0, 1), has_aux=True)(leaves, probes)
    except RuntimeError as error:
        if "torch.func" in str(error) or "functorch" in str(error):
            raise ModelError(
                f"This model cannot run under a torch.func transform or your own torch.compile: "
                f"{error}\nCall the step directly, or through stepfn.compile()."
            ) from error
        raise
    outcome, moved = restock(results[0], aux)
    return Result(
        outcome,
        {**model.buffers, **moved},
        skeleton.layout.pack(gradients, device),
        skeleton.layout.pack_scalars([~slope.detach().isfinite() for slope in slopes]),
    )


def scratch_buffers(model: Model) -> Buffers:
    """Buffers that a forward pass may write to. Frozen parameters are not copied."""
    frozen = model.skeleton.frozen
    return {
        name: (x if x.requires_grad else x.detach()) if name in frozen else x.clone()
        for name, x in model.buffers.items()
    }


def moved_buffers(model: Model, scratch: Buffers, outcome: Outcome, attached: bool) -> Buffers:
    """Copies of the buffers, before a recomputation moves them again. Weight zero moves nothing."""
    if len(scratch) == len(model.skeleton.frozen):
        return {}
    counted = outcome.weight != 0
    return {
        name: torch.where(counted, new if attached else new.detach(), model.buffers[name])
        for name, new in model.skeleton.buffers_after(scratch).items()
        if name not in model.skeleton.frozen
    }


def autocast(model: Model) -> AbstractContextManager[Any]:
    dtype, device = model.autocast, model.params.device
    if dtype is None:
        return _no_autocast(device)
    # With the cache, a weight that is used twice would have its gradients added in half precision.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def _mixed_norms(model: Model) -> AbstractContextManager[Any]:
    return WideNorms() if model.autocast is not None and _torch.transforming() else nullcontext()


def _no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Keep out an autocast that the caller has entered."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
