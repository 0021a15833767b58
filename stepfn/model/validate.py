"""Models that `init` refuses or warns of, each with its remedy."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stepfn.compat import torch_private
from stepfn.errors import ModelError, warn
from stepfn.tensors import pytree
from stepfn.tensors.sharding import is_dtensor, local_tensor

_LARGE_TABLE = 2**22  # elements
# The classes of wrappers that shard, and the attributes with which they mark a parameter.
_SHARDING = frozenset(
    ["FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine", "_fsdp_flattened", "ds_id"]
)


def check_module(model: nn.Module, meta: bool) -> None:
    """With `meta`, the caller will make the first values."""
    for name, part in model.named_modules():
        if problem := _module_problem(part):
            where = f"The submodule {name!r}" if name else "The model"
            raise ModelError(f"{where} {problem}")
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ModelError(
                f"{name!r} is still lazy and has no shape. Run one forward pass on an example "
                "batch before step.init()."
            )
        if torch_private.has_accumulation_hooks(tensor):
            raise ModelError(
                f"{name!r} has a post-accumulate-grad hook, which would never run: a step does not "
                "fill .grad. Remove it, and do its work in stepfn.wrap()."
            )
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    _check_trained({name: local_tensor(param) for name, param in trained.items()}, meta)
    _warn_of_eval_mode(model)
    _warn_of_sparse_tables(model)


def check_live_module(model: object) -> None:
    """For `as_loss`, which has taken off a wrapper for DDP or `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"as_loss() takes an nn.Module, not {pytree.summary(model)}.")
    for name, part in model.named_modules():
        if isinstance(part, nn.DataParallel | DistributedDataParallel | torch.jit.ScriptModule):
            where = f"The submodule {name!r}" if name else "The model"
            raise ModelError(
                f"{where} is a {type(part).__name__}, in which as_loss() cannot run. Pass a plain "
                "module. For several devices, start a process for each, wrap everything that is "
                "trained in one DistributedDataParallel, and pass that wrapper itself."
            )
    params = dict(model.named_parameters())
    if _SHARDING.intersection(x.__name__ for x in type(model).__mro__) or any(
        is_dtensor(x) or not _SHARDING.isdisjoint(vars(x)) for x in params.values()
    ):
        raise ModelError(
            "The model's parameters are managed by FSDP, DeepSpeed or tensor parallelism, whose "
            "hooks as_loss() would bypass. Use DistributedDataParallel, or train with stepfn's own "
            "step and shard()."
        )
    if lazy := [name for name, x in params.items() if nn.parameter.is_lazy(x)]:
        raise ModelError(f"{lazy[0]!r} is still lazy and has no shape. Run one forward pass first.")
    _check_trained({name: x for name, x in params.items() if x.requires_grad}, meta=False)


def _module_problem(part: nn.Module) -> str | None:
    classes = {cls.__name__ for cls in type(part).__mro__}
    if isinstance(part, DistributedDataParallel | nn.DataParallel):
        return (
            f"is wrapped in {type(part).__name__}, whose gradient reduction a step would bypass. "
            "Pass the plain module (its .module) and use stepfn.all_reduce()."
        )
    if classes & {"FullyShardedDataParallel", "FSDPModule"}:
        return "is sharded with FSDP. Pass the plain module and use stepfn.shard()."
    if isinstance(part, torch.jit.ScriptModule):
        return "is TorchScript. Pass the nn.Module it was made from and use stepfn.compile()."
    if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None:
        return (
            "has max_norm, which rewrites its weight during the forward pass. Set max_norm=None "
            "and renormalize after the update, with stepfn.project()."
        )
    return None


def check_pytree(model: Any) -> None:
    leaves = {pytree.describe("model", path): leaf for path, leaf in pytree.walk(model)}
    if not leaves:
        raise ModelError("The model holds no tensors: nothing to train.")
    first_names: dict[int, str] = {}
    for name, leaf in leaves.items():
        if not isinstance(leaf, Tensor) or not (leaf.is_floating_point() or leaf.is_complex()):
            raise ModelError(
                f"{name} is {pytree.summary(leaf)}, but a model is an nn.Module or a pytree of "
                "floating-point tensors. Join several modules in an nn.ModuleDict, and keep what "
                "is not trained in buffers or outside the model."
            )
        if first_names.setdefault(id(leaf), name) != name and leaf.requires_grad:
            raise ModelError(
                f"{name} and {first_names[id(leaf)]} are one tensor, but the leaves of a pytree "
                "are trained separately. To tie them, list the tensor once; to untie them, clone "
                "it."
            )
    _check_trained(leaves, meta=False)


def _check_trained(tensors: dict[str, Any], meta: bool) -> None:
    if not tensors:
        raise ModelError("The model has no parameter with requires_grad=True: nothing to train.")
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        if tensor.is_meta and not meta:
            raise ModelError(
                f"{name} is on the meta device and has no values. Use to_empty() and initialise "
                "the model before step.init(), or let shard() do so."
            )
        if tensor.device != tensors[first].device:
            raise ModelError(
                f"{name} is on {tensor.device}, but {first} is on {tensors[first].device}. Move "
                "the model to one device."
            )
        if tensor.layout != torch.strided or type(tensor.detach()) is not Tensor:
            raise ModelError(
                f"{name} is a {type(tensor).__name__} with layout {tensor.layout}, but only plain "
                "dense tensors can be trained. Convert it, or freeze it."
            )


def _in_eval_mode(part: nn.Module, name: str) -> Iterator[str]:
    """The dropouts and trained layers that are, but for those in a frozen part, like a teacher."""
    trained = [param.requires_grad for param in part.parameters()]
    if not part.training and trained and not any(trained):
        return
    own = any(param.requires_grad for param in part.parameters(recurse=False))
    if not part.training and (own or torch_private.is_dropout(part)):
        yield name or type(part).__name__
    for key, child in part.named_children():
        yield from _in_eval_mode(child, f"{name}.{key}".lstrip("."))


def _warn_of_eval_mode(model: nn.Module) -> None:
    names = list(_in_eval_mode(model, ""))
    if names:
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        warn(
            "These modules are in eval mode and will be trained in it: "
            f"{', '.join(names[:8])}{more}. If you did not intend that, call model.train() before "
            "step.init()."
        )


def _warn_of_sparse_tables(model: nn.Module) -> None:
    for name, part in model.named_modules():
        if not (isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse):
            continue
        if part.weight.requires_grad and part.weight.numel() >= _LARGE_TABLE:
            warn(
                f"{name or type(part).__name__} has sparse=True, but a step makes its gradient "
                f"dense, so each update costs as much as all {part.num_embeddings:,} rows. Freeze "
                "the table, or set sparse=False to accept that cost."
            )
