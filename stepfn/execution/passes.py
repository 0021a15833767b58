"""One forward and backward pass over a state's tensors.

`torch.autograd.grad` takes every model, so it is the default. A backend may trace it into one graph
with the forward pass. `functional` takes over where the caller is tracing the whole step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.core import TrainState, timing
from stepfn.core.seeding import borrow_generators
from stepfn.errors import LossError
from stepfn.execution.backward import differentiate, may_reenter
from stepfn.execution.checks import PassChecks, reaches_nothing
from stepfn.execution.denominator import IN_PIECES
from stepfn.execution.forward import LossInputs, LossOutputs, forward
from stepfn.execution.stage import Stage, StageKind
from stepfn.model.skeleton import Buffers, Skeleton
from stepfn.tensors import ops, prng
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.running_sum import RunningSum
from stepfn.tensors.subclasses import is_subclass
from stepfn.trial.compare import is_running

_LARGE_BYTES = 2**26

Send = Callable[[int, Tensor, Tensor], None]  # takes a parameter's index, gradient and factor


class Model(NamedTuple):
    """What a pass needs of the state."""

    skeleton: Skeleton
    params: FlatTree
    buffers: Buffers
    autocast: torch.dtype | None


def model_of(state: TrainState) -> Model:
    skeleton = state._skeleton
    params = skeleton.layout.params(state._params)
    return Model(skeleton, params, state.buffers, state._scope.autocast)


class Pass(NamedTuple):
    """What an executor is asked for: the loss and, in training, its gradient."""

    owner: object  # the gradient function, by which all that is learnt of its loss is kept
    inputs: LossInputs
    state: TrainState
    send: Send | None = None  # which takes each gradient as it is made, in place of the result
    bucket_bytes: int = 0  # With `send`, a compiled loss is cut into parts with so many parameters.
    partial: bool = False  # It is one of several that make one gradient, and may reach nothing.
    backward: bool = True


class PassResult(NamedTuple):
    outputs: LossOutputs
    buffers: Buffers
    gradients: FlatTree | None = None
    used: FlatTree | None = None


def by_autograd(one: Pass, stage: Stage = forward) -> PassResult:
    """`stage` is `forward`, or what a backend has made of it."""
    owner, inputs, state = one[:3]
    model, checks = model_of(state), PassChecks.of(owner, state)

    def run(model: Model, stage: Stage = forward, send: Send | None = None) -> PassResult:
        if state.training:
            return _train(stage, one, send, model, checks)
        return taped_if_need_be(checks, inputs, partial(_evaluate, stage, inputs, model, checks))

    with prng.LOCK:
        try:
            with borrow_generators(state):
                result = run(model, stage, one.send)
        finally:
            IN_PIECES.clear()
        check_lost_state(owner, state, model, result, run, watched=stage is forward)
    return result


def _train(
    stage: Stage, one: Pass, send: Send | None, model: Model, checks: PassChecks
) -> PassResult:
    skeleton, params, inputs = model.skeleton, model.params, one.inputs
    attached, raw, packed = inputs.attached, None, None
    if (on_tape := params.requires_grad) and not attached:
        params = ops.map(Tensor.detach, params)
    leaves, buffers = skeleton.trainable(checks.protect(params).leaves()), scratch_buffers(model)
    # The tensors stay bound through the backward pass, where checkpointed blocks run again.
    with torch.enable_grad(), skeleton.bound(leaves, buffers, True) as bound:
        watch, held = checks.watch(leaves, buffers, stage is not forward), _held_bytes(params)
        with watch, pass_autocast(model), timing.section("forward"):
            outputs = stage(bound, inputs.private_copy())
        if not one.backward:
            return PassResult(
                outputs._replace(objective=outputs.total),  # which lets go of the tape
                {**model.buffers, **moved_buffers(model, buffers, outputs, attached)},
            )
        reentrant = may_reenter(outputs.objective, leaves)
        # Packing at the end holds the gradient twice, which is the peak if activations are few.
        is_small = held and (_held_bytes(params) or 0) - held < skeleton.layout.bytes
        if is_small and not (send or attached or reentrant or stage is not forward):
            packed = RunningSum(skeleton.layout, params.device, wide=False)
            send = partial(_put, packed, torch.ones((), device=devices.HOST))
        if send is not None and outputs.objective.requires_grad and not reentrant:
            _send_as_made(send, leaves, outputs.factor)
        try:
            with backward_pass(model, buffers, outputs, attached) as moved:
                gradients = differentiate(outputs.objective, leaves, attached, reentrant)
        except RuntimeError:
            checks.check_graph(outputs.objective, None)
            raise
    if not attached:
        gradients = _with_nested(gradients, leaves, were_sent=send is not None and not reentrant)
    if send is not None and reentrant:  # where only the end shows a gradient to be whole
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                send(index, gradient, outputs.factor)
    used = tuple([gradient is not None for gradient in gradients])
    checks.check_graph(outputs.objective, used, from_originals=on_tape and attached)
    if send is None:
        raw = skeleton.layout.pack(gradients, params.device)
    elif packed is not None:
        raw = packed.sums
    return pass_result(model, outputs, moved, raw, used, may_miss=one.partial)


def _evaluate(
    stage: Stage, inputs: LossInputs, model: Model, checks: PassChecks, taped: bool
) -> PassResult:
    leaves = [x if x.requires_grad else x.detach() for x in checks.protect(model.params).leaves()]
    if checks.differentiates_in_eval:
        leaves = model.skeleton.trainable(leaves)
    buffers = scratch_buffers(model)
    with (
        torch.set_grad_enabled(taped),
        model.skeleton.bound(leaves, buffers, False) as bound,
        checks.watch(leaves, buffers, stage is not forward),
        pass_autocast(model),
    ):
        outputs = stage(bound, inputs.private_copy())
        if not model.skeleton.is_live:
            return PassResult(outputs, model.buffers)
        # Such a module may be in training mode.
        return PassResult(
            outputs, {**model.buffers, **moved_buffers(model, buffers, outputs, False)}
        )


def _with_nested(
    gradients: list[Tensor | None], leaves: list[Tensor], were_sent: bool
) -> list[Tensor | None]:
    """With what a `backward()` in a hook on an activation has added. No graph shows such a hook."""
    nested = [leaf.grad if leaf.is_leaf else None for leaf in leaves]
    if all(x is None for x in nested):
        return gradients
    if were_sent:
        raise LossError(
            "A hook calls backward() during the backward pass, after this step has already "
            "accumulated or sent some gradients. For a loss in two passes use cached_grad(), or "
            "make that call in the backward() of a torch.autograd.Function."
        )
    pairs = zip(gradients, nested, strict=True)
    return [a if b is None else b.to_dense() if a is None else a + b for a, b in pairs]


def _held_bytes(params: FlatTree) -> int | None:
    if params.layout.bytes < _LARGE_BYTES:  # for which asking costs more than it can save
        return None
    return devices.device_ops(params.device).held_bytes(params.device)


def _put(packed: RunningSum, one: Tensor, index: int, gradient: Tensor, _: Tensor) -> None:
    packed.take(index, gradient, one)


def _send_as_made(send: Send, leaves: list[Tensor], factor: Tensor) -> None:
    def hook(index: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        send(index, gradient.to_dense(), factor)
        # In its place, one with neither memory nor values, since autograd holds it to the end.
        return None if gradient.is_sparse else gradient.new_empty(()).expand_as(gradient)

    for index, leaf in enumerate(leaves):
        if leaf.requires_grad:
            leaf.register_hook(partial(hook, index))


@StageKind.LOSS
def forward_and_backward(inputs: LossInputs, model: Model) -> tuple[Any, ...]:
    """The same pass as one stage, for a backend that can trace `torch.autograd.grad`."""
    leaves = [leaf.detach().requires_grad_() for leaf in model.params.leaves()]
    return traced_pass(inputs, model, leaves, lambda x: differentiate(x, leaves, False))


def traced_pass(
    inputs: LossInputs, model: Model, leaves: list[Tensor], backward: Callable[[Tensor], Any]
) -> tuple[Any, ...]:
    """It registers no hook on a parameter."""
    buffers = scratch_buffers(model, fused=True)
    with model.skeleton.bound(model.skeleton.hooked(leaves, False), buffers, True) as bound:
        with pass_autocast(model):
            outputs = forward(bound, inputs.private_copy())
        moved = moved_buffers(model, buffers, outputs, False)
    gradients = backward(outputs.objective)
    packed = model.skeleton.layout.pack(gradients, model.params.device)
    used = tuple(gradient is not None for gradient in gradients)
    return (None, *outputs[1:]), moved, packed, used


def fused(one: Pass, stage: Stage = forward_and_backward) -> PassResult:
    model = model_of(one.state)
    with borrow_generators(one.state), torch.enable_grad():
        outputs, moved, gradients, used = stage(one.inputs, model)
    return pass_result(model, LossOutputs(*outputs), {**model.buffers, **moved}, gradients, used)


def pass_result(
    model: Model,
    outputs: LossOutputs,
    buffers: Buffers,
    gradients: FlatTree | None,
    used: tuple[bool, ...],
    may_miss: bool = False,
) -> PassResult:
    if not (may_miss or any(used)) and outputs.weight != 0:
        raise reaches_nothing()
    flags = model.skeleton.layout.flags(used, model.params.device)
    return PassResult(outputs, buffers, gradients, flags)


# What all ways to run a pass have in common


@contextmanager
def backward_pass(
    model: Model, scratch: Buffers, outputs: LossOutputs, attached: bool
) -> Iterator[Buffers]:
    """Stands around one, and gives the buffers as the whole pass leaves them."""
    moved = {**model.buffers, **moved_buffers(model, scratch, outputs, attached)}
    unmoved = [name for name, x in scratch.items() if not torch_private.version(x)]
    with timing.section("backward"):
        yield moved
    # A recomputation repeats the forward pass's writes. Any other write is a backward hook's.
    if hooked := {name for name in unmoved if torch_private.version(scratch[name])}:
        late = moved_buffers(model, scratch, outputs, attached)
        moved.update({name: late[name] for name in hooked & late.keys()})


def taped_if_need_be(
    checks: PassChecks, inputs: LossInputs, run_pass: Callable[[bool], PassResult]
) -> PassResult:
    """Evaluate without a tape, unless the loss takes a gradient of its own, as a penalty does."""
    taped = inputs.attached or checks.differentiates_in_eval
    try:
        return run_pass(taped)
    except RuntimeError as error:
        if taped or "does not require grad" not in str(error):
            raise
    checks.differentiates_in_eval = True
    return run_pass(True)


def check_lost_state(
    owner: object,
    state: TrainState,
    model: Model,
    result: PassResult,
    again: Callable[[Model], PassResult],
    watched: bool = False,
) -> None:
    """After a pass, raise if a later one would miss what it has done to the module's attributes.

    `watched` says that the pass ran uncompiled, under `PassChecks.watch`.
    """
    lost, executor = model.skeleton.lost, state._scope.executor
    # Of a trial, the real pass is checked. A capture must launch no other kernels.
    if lost is None or is_running() or (executor is not None and executor.records_kernels):
        return

    def run(after: bool) -> object:
        given = model._replace(buffers=result.buffers) if after else model
        with borrow_generators(state._within(executor=None)):
            outputs, buffers, gradients, _ = again(given)
        moved = [x for name, x in buffers.items() if name not in model.skeleton.frozen]
        norms = gradients and [torch.linalg.vector_norm(ops.widen(x)) for x in gradients.buffers]
        return outputs.total, outputs.metrics, outputs.carry, moved, norms

    lost.check(owner, state.training, watched, run)


def scratch_buffers(model: Model, fused: bool = False) -> Buffers:
    """Buffers that a forward pass may write to. Frozen parameters are not copied.

    A large buffer is copied only when it is written. A `fused` pass gets it as it is, since a
    backend does not fuse a pass that writes to its inputs.
    """

    def scratch(name: str, buffer: Tensor) -> Tensor:
        if name in model.skeleton.frozen:
            return buffer if buffer.requires_grad or is_subclass(buffer) else buffer.detach()
        if name not in model.skeleton.large_buffers or buffer.requires_grad:
            return buffer.clone()
        if fused:
            return buffer
        return torch_private.copy_on_write(buffer) if ops.readable(buffer) else buffer.clone()

    return {name: scratch(name, buffer) for name, buffer in model.buffers.items()}


def moved_buffers(model: Model, scratch: Buffers, outputs: LossOutputs, attached: bool) -> Buffers:
    """Copies of the buffers, before a recomputation moves them again. Weight zero moves nothing."""
    skeleton = model.skeleton
    if len(scratch) == len(skeleton.frozen):
        return {}

    def was_only_read(name: str, new: Tensor) -> bool:
        if new.layout != torch.strided:  # A sparse tensor has no `where`.
            return new is scratch[name] and not torch_private.version(new)
        if name not in skeleton.large_buffers or new is not scratch[name]:
            return False
        return new is model.buffers[name] or (ops.readable(new) and torch_private.is_unwritten(new))

    counted = outputs.weight != 0
    return {
        name: torch.where(counted, new if attached else new.detach(), model.buffers[name])
        for name, new in skeleton.buffers_after(scratch).items()
        if name not in skeleton.frozen and not was_only_read(name, new)
    }


def pass_autocast(model: Model) -> AbstractContextManager[Any]:
    dtype, device = model.autocast, model.params.device
    if dtype is None:
        return devices.no_autocast(device)
    # With the cache, a weight that is used twice would have its gradients added in half precision.
    return torch.autocast(device.type, dtype, cache_enabled=False)
