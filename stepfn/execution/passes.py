"""What every way to run one forward and backward pass has in common."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.core import TrainState, timing
from stepfn.core.seeding import borrow_generators
from stepfn.core.stage_runner import StageRunner
from stepfn.execution.checks import PassChecks
from stepfn.execution.forward import LossInputs, LossOutputs
from stepfn.model.skeleton import Buffers, Skeleton
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.subclasses import is_subclass
from stepfn.trial.compare import is_running
from stepfn.trial.summary import GRADIENT, Summary


class Model(NamedTuple):
    """What a pass needs of the state."""

    skeleton: Skeleton
    params: FlatTree
    buffers: Buffers
    autocast: torch.dtype | None


class PassResult(NamedTuple):
    outputs: LossOutputs
    buffers: Buffers
    gradients: FlatTree | None = None
    used: FlatTree | None = None


def summarised(summary: Summary, result: PassResult, state: TrainState) -> Summary:
    """For a trial. Gradients that went to the summary as they were made are in it already."""
    outputs, weight = result.outputs, result.outputs.weight.item()
    summary.add_gradient(result.gradients, result.used, outputs.factor)
    summary.add_number("the loss", outputs.total.item() / (weight or 1), rounding=1)
    summary.add_number("the weight", weight)
    summary.add_tree("metrics", {name: x.value for name, x in outputs.metrics.items()})
    summary.add_tree("state.buffers", result.buffers, state.buffers)
    summary.add_tree("state.carry", outputs.carry)
    summary.void = not weight
    summary.of_all_ranks(state._skeleton.layout, state.device)
    return summary.judge(GRADIENT).judge("the loss", any_zero=False)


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
    lost = model.skeleton.lost
    if torch.compiler.is_compiling() or lost is None or state._scope.runner.records_kernels:
        return
    if is_running():  # The real pass is checked.
        return

    def run(after: bool) -> object:
        given = model._replace(buffers=result.buffers) if after else model
        with borrow_generators(state._within(runner=StageRunner())):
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
