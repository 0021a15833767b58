"""Deep-copying a module with other tensors in it."""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stepfn.compat import torch_private
from stepfn.errors import ModelError
from stepfn.tensors import pytree
from stepfn.tensors.subclasses import is_subclass


def placeholder(tensor: Tensor) -> Tensor:
    """A tensor with the same shape and kind that holds no memory."""
    hole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if isinstance(tensor, nn.Parameter):
        hole = nn.Parameter(hole, tensor.requires_grad)
        vars(hole).update({} if is_subclass(tensor) else vars(tensor))
    return hole


def copy_module(module: nn.Module, swaps: Iterable[tuple[Tensor, Tensor]]) -> nn.Module:
    """A deep copy in which the second tensor of each pair stands wherever the first stood."""
    memo: dict[int, Any] = {id(old): new for old, new in swaps}
    memo = {id(helper): helper for helper in _outside_helpers(module)} | memo
    try:
        with _DropDerivedTensors():
            twin = copy.deepcopy(module, memo)
    except Exception as error:
        raise ModelError(
            f"step.init() copies the model, but copy.deepcopy() fails on it: {error}. Keep locks, "
            "open files and the like outside the module, or give their owner a __deepcopy__."
        ) from error
    for submodule in twin.modules():
        _redirect_closures(vars(submodule), memo, depth=2)
    return twin


def _outside_helpers(model: nn.Module) -> list[Any]:
    """The objects that hooks report to and the model does not own. A copy would not be heard."""
    owned: set[int] = set()
    helpers = []
    for module in model.modules():
        attributes = [value for key, value in vars(module).items() if "_hooks" not in key]
        owned.update(map(id, [module, *attributes, *pytree.leaves(attributes)]))
        for hook in torch_private.module_hooks(module):
            parts = [hook]
            if isinstance(hook, functools.partial):
                parts = [hook.func, *hook.args, *hook.keywords.values()]
            helpers += [part.__self__ if inspect.ismethod(part) else part for part in parts]
    return [
        helper
        for helper in helpers
        if id(helper) not in owned
        and not inspect.isfunction(helper)
        and not type(helper).__module__.startswith("torch.nn.utils")
    ]


class _DropDerivedTensors(TorchFunctionMode):
    """Leave out tensors that were computed from parameters, as `weight_norm` keeps one.

    They cannot be deep-copied, and their values would be stale for any other parameters.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return placeholder(args[0])
        return func(*args, **(kwargs or {}))


def _redirect_closures(
    holder: dict[Any, Any] | list[Any], memo: dict[int, Any], depth: int
) -> None:
    """Point hooks and lambdas that closed over the original's parts at the copy's."""
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, types.FunctionType):
            holder[key] = _redirected(value, memo, ())
        elif depth and isinstance(value, dict | list):
            _redirect_closures(value, memo, depth - 1)


def _redirected(value: Any, memo: dict[int, Any], active: tuple[int, ...]) -> Any:
    if isinstance(value, types.MethodType) and id(value.__self__) in memo:
        return types.MethodType(value.__func__, memo[id(value.__self__)])
    if not isinstance(value, types.FunctionType) or id(value) in active:
        return memo.get(id(value), value)
    try:
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # a cell that was never filled
        return value
    old = [*captured, *(value.__defaults__ or ())]
    new = [_redirected(item, memo, (*active, id(value))) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    cells = tuple(
        cell if item is cell.cell_contents else types.CellType(item)
        for cell, item in zip(value.__closure__ or (), new, strict=False)
    )
    defaults = tuple(new[len(captured) :]) or None
    twin = types.FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
    twin.__kwdefaults__ = value.__kwdefaults__
    vars(twin).update(vars(value))
    return twin
