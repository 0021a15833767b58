"""Passes under `torch.func`, for a step that is mapped, or traced as a whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepfn.compat import torch_private
from stepfn.core import Batch, TrainState
from stepfn.errors import ModelError
from stepfn.execution.checks import reaches_nothing
from stepfn.execution.forward import LossInputs, LossOutputs, forward
from stepfn.execution.passes import Model, PassResult, moved_buffers, pass_autocast, scratch_buffers
from stepfn.execution.stage import StageKind
from stepfn.model.skeleton import Buffers
from stepfn.tensors import ops
from stepfn.tensors.flat import restock, storage
from stepfn.tensors.pytree import Tree


def forward_only(inputs: LossInputs, model: Model) -> PassResult:
    leaves, buffers = model.params.leaves(), scratch_buffers(model)
    with (
        model.skeleton.bound(leaves, buffers, False) as bound,
        pass_autocast(model),
        _mixed_norms(model),
    ):
        return PassResult(
            forward(bound, inputs._replace(attached=True).private_copy()), model.buffers
        )


def with_gradients(inputs: LossInputs, model: Model) -> PassResult:
    """The pass under `torch.func` transforms and a user's own `torch.compile`."""
    skeleton, leaves, device = model.skeleton, model.params.leaves(), model.params.device

    # torch.func gives an unused parameter a gradient of zeros. To tell it from a used one, each
    # gets sqrt(probe) added at probe = 0: no change in value, but an infinite slope, so the
    # probe's gradient is finite only if the backward pass never came by.
    def objective(leaves: Sequence[Tensor], probes: Sequence[Tensor]) -> tuple[Tensor, Any]:
        probed = [leaf + probe.sqrt() for leaf, probe in zip(leaves, probes, strict=True)]
        buffers = scratch_buffers(model)
        with skeleton.bound(skeleton.hooked(probed), buffers, True) as bound:
            with pass_autocast(model), _mixed_norms(model):
                outputs = forward(bound, inputs._replace(attached=True).private_copy())
            moved = moved_buffers(model, buffers, outputs, True)
        if not outputs.objective.requires_grad:
            raise reaches_nothing()
        results.append((outputs, moved))
        return outputs.objective, storage(results)  # torch.func hands on nothing but tensors

    results: list[tuple[LossOutputs, Buffers]] = []
    probes = [torch.zeros((), dtype=torch.float32, device=device) for _ in leaves]
    try:
        (gradients, slopes), aux = _grad(objective, leaves, probes)
    except RuntimeError as error:
        signs = ("torch.func", "functorch", "does not have vmap support")
        if any(sign in str(error) for sign in signs) and not str(error).startswith("vmap:"):
            raise ModelError(
                "This loss cannot run under torch.func, which vmap(), clip_per_example() and your "
                f"own torch.compile use: {error}\nTake a gradient inside the loss with "
                "torch.func.grad. Or do without the transform: loop over the states in place of "
                "vmap(), pass vectorize=False to clip_per_example(), or use stepfn.compile() in "
                "place of torch.compile."
            ) from error
        raise
    outputs, moved = restock(results[0], aux)
    return PassResult(
        outputs,
        {**model.buffers, **moved},
        skeleton.layout.pack(gradients, device),
        skeleton.layout.pack_scalars([~slope.detach().isfinite() for slope in slopes]),
    )


@torch_private.never_compiled_alone  # After a graph break, Dynamo fails on torch.func's tensors.
def _grad(objective: Callable[..., Any], *inputs: Sequence[Tensor]) -> Any:
    return torch.func.grad(objective, (0, 1), has_aux=True)(*inputs)


def _mixed_norms(model: Model) -> AbstractContextManager[Any]:
    is_needed = model.autocast is not None and torch_private.transforming()
    return _WideNorms() if is_needed else nullcontext()


class _WideNorms(TorchFunctionMode):
    """Computes norms in fp32, as their kernels do. Their rules for `vmap` refuse mixed dtypes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (func is F.batch_norm or (func is F.layer_norm and args[0].is_cpu)):
            return func(*args, **(kwargs or {}))
        return func(ops.widen(args[0]), *args[1:], **(kwargs or {})).to(args[0].dtype)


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


@contextmanager
def naming_the_way_out(combinator: str, instead: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("vmap", "Batching rule", "broadcast shape")):
            raise
        raise ModelError(
            f"{combinator}() cannot map this model: {error}\nInstead, {instead}."
        ) from error


@StageKind.MAPPED
def mapped(function: Mapped, state: TrainState, batch: Batch) -> Tree:
    return function(state, batch)
