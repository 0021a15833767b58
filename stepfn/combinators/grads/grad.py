"""`grad`: from a loss function to a gradient function."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch

from stepfn.comm import tensor_parallel
from stepfn.core import Batch, GradFn, Grads, Rules, TrainState, Traits
from stepfn.core.batch import Microbatches, check_devices, unmark
from stepfn.core.grads import empty_grads
from stepfn.core.layer import Layer, sketch
from stepfn.core.loss import Context, count_batch, negative_weight, uncounted
from stepfn.core.slots import INITIAL_CARRY
from stepfn.core.split import count_examples
from stepfn.distributed.sharded_dropout import give_own_masks
from stepfn.errors import ArgumentError, BatchError, CompositionError, LossError, StateError
from stepfn.execution.accumulation import Partial, pass_executor
from stepfn.execution.bare_loss import Guess
from stepfn.execution.checks import PassChecks
from stepfn.execution.forward import LossInputs, LossOutputs
from stepfn.execution.passes import PassResult
from stepfn.model.module import ModuleSkeleton
from stepfn.tensors import ops, pytree
from stepfn.tensors.names import as_patterns, show_patterns
from stepfn.tensors.pytree import Tree


def grad(loss_fn: Callable[..., Any], wrt: str | Iterable[str] | None = None) -> GradFn:
    """Make a gradient function from a loss function. Every step begins with one.

    It equals `loss_fn(model, batch).backward()`, but returns the gradients as `Grads` and leaves
    the model as it was.

    Args:
        loss_fn: `loss_fn(model, batch)`, where `model` is what `init` was given, with the state's
            values. It returns a `Loss`, `Terms`, or a scalar mean: over the labels of its one
            cross-entropy, or else over the examples. With a third parameter it also gets a
            `Context`.
        wrt: Name patterns, such as `"critic.*"`. Only the parameters that match are trained. The
            others are constants, and cost no gradient work.

    Raises:
        LossError: From a call, if the loss is no scalar, has a negative weight or reaches no
            parameter. Also if it is a scalar that cannot be merged exactly over microbatches.

    Examples:
        >>> grads = sf.grad(lambda w, x: sf.Loss((w * x).sum(), weight=len(x)))
        >>> grads(grads.init(torch.zeros(())), torch.tensor([2.0, 4.0])).mean()
        tensor(3.)
    """
    if isinstance(loss_fn, Layer):
        raise CompositionError(
            f"grad() takes a loss function, but got {sketch(loss_fn)}, which has a grad() "
            "inside already.\nUse it as it is."
        )
    patterns = None if wrt is None else as_patterns("wrt", wrt)
    return Grad(loss_fn, wants_context(loss_fn), wrt=patterns)


@attrs.frozen
class Grad(GradFn):
    loss_fn: Callable[..., Any]
    wants_context: bool = attrs.field(repr=False)
    _wrt: tuple[str, ...] | None = attrs.field(default=None, kw_only=True, repr=show_patterns)

    _rules = Rules("grad")

    @property
    def _traits(self) -> Traits:
        return Traits(reads_totals=self.wants_context)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        check_pass(state, batch)
        count, device = state._scope.position.examples, state.device
        count = count_examples(batch) if count is None else count
        if count == 0:
            return empty_grads(state)
        marked, batch = batch, unmark(batch)
        check_devices(batch, device)
        context, counts, totals = None, {}, {}
        if (asked := state._scope.totals) is not None:
            counts, totals = count_batch(asked.count_fn, batch, device), dict(asked.items)
        if self.wants_context:
            updates = state.counters.updates if state._scope.live is None else None
            context = Context(updates, state.training, state.carry, totals)
        examples = ops.constant(count, torch.int64, device)
        scale = state.scaler.scale if state.scaler is not None and state.training else None
        position, executor = state._scope.position, pass_executor(state, batch)
        inputs = LossInputs(
            examples, self.loss_fn, batch, context, scale, counts, totals, alone=position.alone
        )
        try:
            if state._skeleton.layout.shard_spec is not None and state.training:
                executor.trial(lambda: self._prepare_dropout(inputs, state))
            result = executor.loss_and_grad(self, inputs, state)
        except RuntimeError as error:
            if "device" in str(error):
                check_devices(batch, device, host_allowed=False)
            if self._wrt and "differentiated Tensors does not require grad" in str(error):
                raise LossError(
                    "The loss takes a gradient with respect to a tensor that does not require "
                    "grad. Parameters outside wrt are constants, and so is what is computed from "
                    "them alone. Call .requires_grad_() on that tensor first."
                ) from error
            raise
        guess, counted_by = None, result.outputs.counted_by
        if counted_by is not None and not position.alone:
            guess = Guess(self, state, marked, count, counted_by == "labels", result.buffers)
            if position.merged:
                guess.check()
        return _as_grads(state, result, guess)

    def _prepare_dropout(self, inputs: LossInputs, state: TrainState) -> None:
        """Before the first pass through a tensor-parallel model."""
        skeleton, checks = state._skeleton, PassChecks.of(self, state)
        if checks.has_own_dropout:
            return
        spec = skeleton.layout.shard_spec
        assert isinstance(skeleton, ModuleSkeleton) and spec is not None

        def forward_pass() -> None:
            given = state._within(executor=None)
            outputs = Partial(backward=False).run(self, inputs, given).outputs
            tensor_parallel.checked(spec, outputs.total, outputs.weight, None)  # the same batch?

        give_own_masks(skeleton, spec.groups[0], forward_pass)
        checks.has_own_dropout = True


def _as_grads(state: TrainState, result: PassResult, guess: Guess | None) -> Grads:
    outputs, used = result.outputs, result.used
    weight = outputs.weight
    if (spec := state._skeleton.layout.shard_spec) is not None:
        outputs = outputs._replace(
            total=tensor_parallel.checked(spec, outputs.total, weight, result.gradients)
        )

    def fault() -> LossError:
        return negative_weight(weight.item()) if state._scope.totals is None else uncounted()

    if not (known := ops.known(weight)) or known < 0:  # which spares the usual case these kernels
        if outputs.counted_by is None or known:
            ops.require(~(weight < 0), fault)
        used = ops.flags_if(weight, used)
    grads = Grads(
        raw=result.gradients,
        factor=outputs.factor,
        used=used,
        total=outputs.total,
        weight=weight,
        metrics=outputs.metrics,
        buffers=result.buffers,
        carry=_next_carry(state, outputs),
        guess=guess,
    )
    return grads._off_tape_unless(weight != 0) if outputs.total.requires_grad else grads


def _next_carry(state: TrainState, outputs: LossOutputs) -> Tree:
    """The new carry, or the initial one after a loss or a carry that is not finite."""
    if state.carry is None or INITIAL_CARRY not in state._extras:
        if state.carry is None and outputs.carry is None:
            return None
        raise LossError(
            "The loss returns a carry, but the state was made without one. Give its first value to "
            "step.init(model, carry=...)."
        )
    carry = state.carry
    if outputs.carry is not None:
        if fault := pytree.mismatch("Loss.carry", outputs.carry, carry, dtypes=False):
            raise LossError(
                f"{fault}. A carry must keep the structure and shapes that step.init() was given."
            )
        # Autocast may have narrowed it.
        carry = ops.map(lambda old, new: new.to(old.dtype), carry, outputs.carry)
    sound = outputs.total.isfinite()
    for leaf in pytree.tensors(carry):
        sound = sound & leaf.isfinite().all()
    return ops.select(sound, carry, state._extras[INITIAL_CARRY])


def check_pass(state: TrainState, batch: Batch) -> None:
    if isinstance(batch, Microbatches):
        raise BatchError(
            "Got Microbatches, but the step has no accumulate() to take them.\n"
            "Add one: accumulate(grads)."
        )
    if state._skeleton.unsharded is not None:
        raise StateError(
            "The state's parameters are sharded, but this step has no shard(grads, 'params'). To "
            "evaluate, use eval_step(step.grads)."
        )
    state._skeleton.check(state.buffers)


def wants_context(loss_fn: object) -> bool:
    """Whether there is a third parameter. One with a default other than `None` is the user's."""
    if not callable(loss_fn):
        raise ArgumentError(f"loss_fn must be a function, not {pytree.summary(loss_fn)}.")
    try:
        signature = inspect.signature(getattr(loss_fn, "forward", loss_fn))
    except ValueError:  # some builtins have none
        return False
    positional = [p for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    wants = len(positional) > 2 and any(
        positional[2].default is default for default in (inspect.Parameter.empty, None)
    )
    try:
        signature.bind(*[None] * (3 if wants else 2))
    except TypeError:
        raise ArgumentError(
            f"loss_fn must take (model, batch) or (model, batch, context), but takes {signature}."
        ) from None
    return wants
