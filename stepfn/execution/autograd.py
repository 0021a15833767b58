"""One forward and backward pass over a state's tensors.

`torch.autograd.grad` takes every model, so it is the default. A backend may trace it into one
graph with the forward pass. `torch.func` takes over where the caller is tracing the whole step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.core import TrainState, timing
from stepfn.core.batch import batch_shapes
from stepfn.core.seeding import borrow_generators
from stepfn.core.stage_runner import Stage, StageKind
from stepfn.errors import LossError
from stepfn.execution.backward import differentiate, may_reenter
from stepfn.execution.checks import PassChecks, reaches_nothing
from stepfn.execution.denominator import IN_PIECES
from stepfn.execution.forward import LossInputs, LossOutputs, forward
from stepfn.execution.functional import forward_only, with_gradients
from stepfn.execution.passes import (
    Model,
    PassResult,
    backward_pass,
    check_lost_state,
    moved_buffers,
    pass_autocast,
    scratch_buffers,
    summarised,
    taped_if_need_be,
)
from stepfn.execution.staged import varied, verified
from stepfn.model.skeleton import Buffers
from stepfn.tensors import ops, prng, trace
from stepfn.tensors.flat import FlatTree
from stepfn.trial.compare import Attempt
from stepfn.trial.summary import Summary

_LARGE_BYTES = 2**26
STREAMED_BYTES = 2**20  # From this size, a gradient is worth passing on as it is made.

Send = Callable[[int, Tensor, Tensor], None]


class Sink(Protocol):
    def take(self, index: int, gradient: Tensor, factor: Tensor, last: bool) -> None:
        """A parameter's gradient, times `factor`. `last` says that the step has no more of it."""


class Overlapped(NamedTuple):
    """The `Backprop` that gives each gradient to a sink while the next ones are computed."""

    sink: Sink
    bucket_bytes: int = 0  # A compiled loss is split into parts with this many of parameters.
    sends_gradients: bool = True

    def run(self, owner: object, inputs: LossInputs, state: TrainState) -> PassResult:
        send = functools.partial(self.sink.take, last=state._scope.position.last)
        return run(owner, inputs, state, send, bucket_bytes=self.bucket_bytes)

    def into(self, sink: Sink) -> "Overlapped":
        return self._replace(sink=sink)


class Partial(NamedTuple):
    """The `Backprop` for one of the passes that make one gradient. It may reach no parameter."""

    backward: bool = True
    sends_gradients: bool = False

    def run(self, owner: object, inputs: LossInputs, state: TrainState) -> PassResult:
        return run(owner, inputs, state, partial=self)

    def into(self, sink: Sink) -> "Partial":
        return self


def run(
    owner: object,
    inputs: LossInputs,
    state: TrainState,
    send: Send | None = None,
    partial: Partial | None = None,
    bucket_bytes: int = 0,
) -> PassResult:
    """Evaluate the loss and, in training, its gradient. `owner` keys what is cached."""
    if torch_private.tracing() or state._scope.runner.shortcuts is None:
        return _run(owner, inputs, state, send, partial, bucket_bytes)

    def work(given: TrainState) -> PassResult:
        return _run(owner, inputs, given, send, partial, bucket_bytes)

    def probe(given: TrainState, attempt: Attempt) -> Summary:
        summary = Summary(layout := given._skeleton.layout)
        is_large = layout.bytes >= STREAMED_BYTES and not layout.shard_spec
        streams = send is not None or (is_large and not given._scope.runner.compiles)
        own = summary.take if streams else None
        result = _run(owner, inputs, varied(given, attempt), own, partial, bucket_bytes)
        return summarised(summary, result, given)

    return verified(StageKind.LOSS, (owner, state.training), state, work, probe)


def _run(
    owner: object,
    inputs: LossInputs,
    state: TrainState,
    send: Send | None,
    partial: Partial | None,
    bucket_bytes: int,
) -> PassResult:
    skeleton, runner = state._skeleton, state._scope.runner
    model = Model(
        skeleton, skeleton.layout.params(state._params), state.buffers, state._scope.autocast
    )
    if trace.current() is not None:
        return _in_one_graph(inputs, model, state)
    if torch_private.tracing():
        traced = with_gradients if state.training else forward_only
        with borrow_generators(state):
            result = traced(inputs, model)
            check_lost_state(owner, state, model, result, functools.partial(traced, inputs))
        return result

    def one_pass(model: Model, stage: Stage = forward, send: Send | None = None) -> PassResult:
        checks = PassChecks(owner, state)
        if state.training:
            return _with_autograd(stage, inputs, model, checks, send, partial)
        run_pass = functools.partial(_evaluate, stage, inputs, model, checks)
        return taped_if_need_be(checks, inputs, run_pass)

    def work(stage: Stage) -> PassResult:
        with prng.LOCK:
            try:
                with borrow_generators(state):
                    result = one_pass(model, stage, send)
            finally:
                IN_PIECES.clear()
            check_lost_state(owner, state, model, result, one_pass, watched=stage is forward)
        return result

    if state._scope.taped or ops.needs_grad(model.params, model.buffers, inputs.batch, state.carry):
        inputs = inputs._replace(attached=True)
        return work(forward)  # Compiled graphs cannot be differentiated twice.

    def fused_work(stage: Stage) -> PassResult:
        with borrow_generators(state):
            return _fused(stage, inputs, model)

    key = owner, skeleton, state.training
    shapes = batch_shapes(inputs.batch)
    if send is not None:
        return runner.run_in_buckets(forward, key, work, shapes, bucket_bytes)
    if state.training and skeleton.is_traceable() and not (partial or timing.timed()):
        return runner.fuse(
            forward_and_backward,
            key,
            fused_work,
            shapes,
            otherwise=lambda: runner.run(forward, key, work, shapes),
        )
    return runner.run(forward, key, work, shapes)


def _in_one_graph(inputs: LossInputs, model: Model, state: TrainState) -> PassResult:
    """While a backend traces the whole step."""
    if torch_private.transforming() or ops.needs_grad(model[1:3], inputs.batch, state.carry):
        raise trace.Unrecordable("one of its layers differentiates or maps the step inside it")
    if state.training:
        return _fused(forward_and_backward, inputs, model)
    with torch.no_grad():
        return forward_only(inputs, model)


def _fused(stage: Stage, inputs: LossInputs, model: Model) -> PassResult:
    with torch.enable_grad():
        outputs, moved, gradients, used = stage(inputs, model)
    return _result(model, LossOutputs(*outputs), {**model.buffers, **moved}, gradients, used)


def _with_autograd(
    stage: Stage,
    inputs: LossInputs,
    model: Model,
    checks: PassChecks,
    send: Send | None,
    partial: Partial | None,
) -> PassResult:
    skeleton, params, attached, raw = model.skeleton, model.params, inputs.attached, None
    if not attached and any(buffer.requires_grad for buffer in params.buffers):
        params = ops.map(Tensor.detach, params)
    leaves, buffers = skeleton.trainable(checks.protect(params).leaves()), scratch_buffers(model)
    # The tensors stay bound through the backward pass, where checkpointed blocks run again.
    with torch.enable_grad(), skeleton.bound(leaves, buffers, True) as bound:
        watch, held = checks.watch(leaves, buffers, stage is not forward), _held_bytes(params)
        with watch, pass_autocast(model), timing.section("forward"):
            outputs = stage(bound, inputs.private_copy())
        if partial and not partial.backward:
            return PassResult(
                outputs._replace(objective=outputs.total),  # which lets go of the tape
                {**model.buffers, **moved_buffers(model, buffers, outputs, attached)},
            )
        reentrant = may_reenter(outputs.objective, leaves)
        # Packing at the end holds the gradient twice, which is the peak if activations are few.
        is_small = held and (_held_bytes(params) or 0) - held < skeleton.layout.bytes
        if is_small and not (send or attached or reentrant or stage is not forward):
            raw = skeleton.layout.zeros(params.device)
            send = functools.partial(_put, raw)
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
    used = tuple(gradient is not None for gradient in gradients)
    checks.check_graph(outputs.objective, used, from_originals=ops.needs_grad(params))
    if send is None:
        raw = skeleton.layout.pack(gradients, params.device)
    return _result(model, outputs, moved, raw, used, may_miss=partial is not None)


def _with_nested(
    gradients: list[Tensor | None], leaves: list[Tensor], were_sent: bool
) -> list[Tensor | None]:
    """With what a `backward()` in a hook on an activation has added. No graph shows such a hook."""
    nested = [leaf.grad if leaf.is_leaf else None for leaf in leaves]
    if were_sent and any(x is not None for x in nested):
        raise LossError(
            "A hook calls backward() during the backward pass, when this step has passed some "
            "gradients on already. For a loss in two passes use cached_grad(), or make that call "
            "in the backward() of a torch.autograd.Function."
        )
    pairs = zip(gradients, nested, strict=True)
    return [a if b is None else b.to_dense() if a is None else a + b for a, b in pairs]


def _held_bytes(params: FlatTree) -> int | None:
    if params.layout.bytes < _LARGE_BYTES:  # for which asking costs more than it can save
        return None
    return devices.device_ops(params.device).held_bytes(params.device)


def _put(raw: FlatTree, index: int, gradient: Tensor, _: Tensor) -> None:
    raw.leaves()[index].copy_(gradient)


def _send_as_made(send: Send, leaves: list[Tensor], factor: Tensor) -> None:
    def hook(index: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        send(index, gradient.to_dense(), factor)
        # In its place, one without memory, since autograd holds it to the end.
        return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    for index, leaf in enumerate(leaves):
        if leaf.requires_grad:
            leaf.register_hook(functools.partial(hook, index))


@StageKind.LOSS
def forward_and_backward(inputs: LossInputs, model: Model) -> tuple[Any, ...]:
    """The same pass as one stage, for a backend that can trace `torch.autograd.grad`."""
    leaves = [leaf.detach().requires_grad_() for leaf in model.params.leaves()]
    buffers = scratch_buffers(model, fused=True)
    with model.skeleton.bound(leaves, buffers, True) as bound:
        with pass_autocast(model):
            outputs = forward(bound, inputs.private_copy())
        moved = moved_buffers(model, buffers, outputs, False)
    gradients = differentiate(outputs.objective, leaves, False)
    packed = model.skeleton.layout.pack(gradients, model.params.device)
    used = tuple(gradient is not None for gradient in gradients)
    return (None, *outputs[1:]), moved, packed, used


def _result(
    model: Model,
    outputs: LossOutputs,
    buffers: Buffers,
    gradients: FlatTree | None,
    used: tuple[bool, ...],
    may_miss: bool = False,
) -> PassResult:
    if not (may_miss or any(used)) and outputs.weight != 0:
        raise reaches_nothing()
    return PassResult(
        outputs, buffers, gradients, model.skeleton.layout.flags(used, model.params.device)
    )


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
        return PassResult(stage(bound, inputs.private_copy()), model.buffers)
