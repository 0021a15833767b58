"""Moving the state of a `torch.optim` optimizer out into tensors, and back in."""

import inspect
from collections.abc import MutableMapping
from typing import Any, TypeAlias

import attrs
import torch
from torch import Tensor

from stepfn.tensors import ops, pytree
from stepfn.tensors.pytree import Tree

Value: TypeAlias = Tensor | bool | int | float


class Unfit(Exception):
    """The optimizer keeps something that tensors of a fixed form cannot hold."""


class TorchState:
    """A torch optimizer over copies of the parameters, in fp32 or wider."""

    def __init__(
        self, cls: type[torch.optim.Optimizer], kwargs: dict[str, Any], params: dict[str, Tensor]
    ) -> None:
        self.params = {name: _copy(param).requires_grad_() for name, param in params.items()}
        build: Any = cls
        self.optimizer = build(list(self.params.values()), **kwargs)
        if has_modes(cls):
            self.optimizer.train()

    def step(self, grads: dict[str, Tensor]) -> None:
        """A parameter without a gradient sits out."""
        for name, grad in grads.items():
            self.params[name].grad = torch.empty_like(self.params[name]).copy_(grad)
        self.optimizer.step()

    def eval_params(self) -> dict[str, Tensor]:
        """The weights that `optimizer.eval()` gives. `params` stay, but no step may follow."""
        live, self.params = self.params, {name: _copy(p) for name, p in self.params.items()}
        self.optimizer.eval()
        return {name: param.detach() for name, param in live.items()}

    def own(self, name: str) -> dict[str, Any]:
        """What it keeps for one parameter."""
        state: dict[str, Any] = self.optimizer.state[self.params[name]]
        return state

    def shared(self) -> dict[str, Value]:
        """A copy of each number and tensor that it keeps for all parameters together."""
        return {
            f"{place}.{key}": value.clone() if isinstance(value, Tensor) else value
            for place, table in self._places().items()
            for key, value in table.items()
            if isinstance(key, str) and isinstance(value, Value) and not _is_note(key, value)
        }

    def statistics(self) -> dict[str, Value]:
        """The numbers in its groups that are no arguments of the class."""
        bases = [c for c in type(self.optimizer).__mro__ if issubclass(c, torch.optim.Optimizer)]
        arguments = {name for base in bases for name in inspect.signature(base).parameters}
        return {
            path: value
            for path, value in self.shared().items()
            if path.startswith("group") and path.partition(".")[2] not in arguments
        }

    def share(self, values: dict[str, Value]) -> None:
        for path, value in values.items():
            place, _, key = path.partition(".")
            self._places()[place][key] = value

    def _places(self) -> dict[str, MutableMapping[Any, Any]]:
        groups = {f"group{i}": group for i, group in enumerate(self.optimizer.param_groups)}
        return {**groups, "state": self.optimizer.state, "self": vars(self.optimizer)}


def has_modes(cls: type[torch.optim.Optimizer]) -> bool:
    """Whether it has `train()` and `eval()`, which swap the weights, as Schedule-Free ones do."""
    return all(callable(getattr(cls, mode, None)) for mode in ("train", "eval"))


def _copy(param: Tensor) -> Tensor:
    """Contiguous, as the restored state is: fused kernels take them to have the same strides."""
    return param.new_empty(param.shape, dtype=ops.wide(param.dtype)).copy_(param.detach())


def _is_note(key: str, value: Value) -> bool:
    """Whether it is a private flag, by which torch remembers a check or a warning."""
    return key.startswith("_") and isinstance(value, bool)


def changed(before: dict[str, Value], after: dict[str, Value]) -> dict[str, Value]:
    def same(old: Value | None, new: Value) -> bool:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return torch.equal(old, new)
        return not isinstance(old, Tensor) and not isinstance(new, Tensor) and old == new

    return {path: new for path, new in after.items() if not same(before.get(path), new)}


@attrs.frozen
class _Kind:
    """What one value is like. A Python number has no device."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device | None


def _kind(value: object) -> _Kind | None:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return _Kind(value.shape, value.dtype, value.device)
    if isinstance(value, bool | int | float):
        dtype = torch.float64 if isinstance(value, float) else torch.as_tensor(value).dtype
        return _Kind(torch.Size(), dtype, None)
    if value is not None:
        raise Unfit(f"it keeps {pytree.summary(value)}, which is no dense tensor or number")
    return None


class Form:
    """The form of some state, which is stored as a flat dict of tensors."""

    def __init__(self, state: Tree) -> None:
        self.tree = pytree.map_leaves(_kind, state)
        self.kinds = _flat(self.tree)

    def zeros(self, device: torch.device) -> dict[str, Tensor]:
        kinds = self.kinds.items()
        return {key: torch.zeros(k.shape, dtype=k.dtype, device=device) for key, k in kinds}

    def store(self, state: Tree, device: torch.device) -> dict[str, Tensor]:
        values, stored = _flat(state), self.zeros(device)
        for key in values.keys() | self.kinds.keys():
            if _kind(values.get(key)) != self.kinds.get(key):
                raise Unfit(f"its state {key!r} changes its form from step to step")
            stored[key][...] = values[key]
        return stored

    def restore(self, stored: dict[str, Tensor]) -> Tree:
        values = (
            stored[key].item() if kind.device is None else stored[key].to(kind.device, copy=True)
            for key, kind in self.kinds.items()
        )
        return pytree.map_leaves(lambda kind: kind and next(values), self.tree)


def _flat(tree: Tree) -> dict[str, Any]:
    return {".".join(map(str, path)): x for path, x in pytree.walk(tree) if x is not None}
