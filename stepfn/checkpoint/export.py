"""The weights alone, for use without stepfn."""

from pathlib import Path

import torch
from torch import Tensor, nn

from stepfn.checkpoint.files import (
    PathLike,
    as_path,
    explained,
    is_storable,
    partial_name,
    save_file,
    sync,
)
from stepfn.comm.group import RankGroup
from stepfn.core import TrainState
from stepfn.core.state import to_module
from stepfn.errors import ArgumentError, check_flag
from stepfn.model.frozen import as_in_the_model
from stepfn.tensors.names import by_name
from stepfn.tensors.sharding import full_tensor
from stepfn.tensors.subclasses import is_subclass

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def export_weights(state: TrainState, path: PathLike, *, frozen: bool = True) -> None:
    """Write the model's `state_dict`, for use without stepfn.

    Each process that calls this writes its path. If the state is sharded, all ranks must call it,
    and one of them writes each path.

    Args:
        state: The state.
        path: A `.safetensors` file; or `.pt`, `.pth` or `.bin` for `torch.save`.
        frozen: If false, the frozen parameters that are still the model's own are left out.

    Raises:
        ArgumentError: For another suffix, or a tensor that safetensors cannot hold.

    Examples:
        >>> model = nn.Linear(2, 1)
        >>> loop.export_weights(sf.grad(lambda model, x: model(x).sum()).init(model), "model.pt")
        >>> model.load_state_dict(torch.load("model.pt"))
        <All keys matched successfully>
    """
    if (path := as_path("path", path)).suffix not in _SUFFIXES:
        raise ArgumentError(f"path must end in one of {', '.join(_SUFFIXES)}, not {path.name!r}.")
    check_flag("frozen", frozen)
    model = to_module(state, share_frozen=True)
    if isinstance(model, nn.Module):
        weights = model.state_dict()
        for name in () if frozen else _constant_names(model, state):
            weights.pop(name, None)
    else:
        weights = by_name(model)
    weights = {name: full_tensor(value) for name, value in weights.items()}
    group = RankGroup(alone=not state._skeleton.is_distributed)
    if group.gather(path).index(path) == group.rank:
        _write(weights, path)


def _constant_names(model: nn.Module, state: TrainState) -> list[str]:
    """A tied parameter has several."""
    constants = {
        id(model.get_parameter(x)) for x in as_in_the_model(state._skeleton, state.buffers)
    }
    named = model.named_parameters(remove_duplicate=False)
    return [name for name, param in named if id(param) in constants]


def _write(weights: dict[str, Tensor], path: Path) -> None:
    scratch = path.with_name(partial_name(path.name))
    with explained("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.suffix == ".safetensors":
                save_file(_each_apart(weights), scratch, metadata={"format": "pt"})
            else:
                with open(scratch, "wb") as file:
                    torch.save({name: _on_host(value) for name, value in weights.items()}, file)
            sync(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
        sync(path.parent)


def _on_host(value: object) -> object:
    return value.cpu() if isinstance(value, Tensor) else value


def _each_apart(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied weight goes under each of its names, since `load_state_dict` wants them all."""
    seen: set[int] = set()
    apart = {}
    for name, tensor in weights.items():
        plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        if not plain or is_subclass(tensor) or not is_storable(tensor.dtype):
            raise ArgumentError(f"safetensors cannot hold {name!r}. Let the path end in .pt.")
        memory = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.to("cpu", copy=memory in seen).contiguous()
        seen.add(memory)
    return apart
