"""What every way to run one forward and backward pass has in common."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _sections, _torch
from ._audit import Audit
from ._forward import Outcome, Question
from ._packed import Packed
from ._skeleton import Buffers, Skeleton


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


def differentiate(objective: Tensor, leaves: list[Tensor], attached: bool) -> list[Tensor | None]:
    live = [leaf for leaf in leaves if leaf.requires_grad]  # a loss may freeze some as it goes
    if not (live and objective.requires_grad):
        return [None] * len(leaves)
    with _no_autocast(objective.device):
        found = iter(torch.autograd.grad(objective, live, allow_unused=True, create_graph=attached))
    gradients = [next(found) if leaf.requires_grad else None for leaf in leaves]
    return [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]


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


def _no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Keep out an autocast that the caller has entered."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
