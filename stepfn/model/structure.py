"""A module apart from its tensors: copying it, telling equal ones, and what its `eval()` does."""

import copy
import functools
import inspect
import logging
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stepfn.compat import torch_private
from stepfn.errors import ModelError
from stepfn.model.attributes import ABSENT, Tables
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
    captured = [_contents(cell) for cell in value.__closure__ or ()]
    old = [*captured, *(value.__defaults__ or ())]
    new = [_redirected(item, memo, (*active, id(value))) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    cells = tuple(
        cell if item is _contents(cell) else types.CellType(item)
        for cell, item in zip(value.__closure__ or (), new, strict=False)
    )
    defaults = tuple(new[len(captured) :]) or None
    twin = types.FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
    twin.__kwdefaults__ = value.__kwdefaults__
    vars(twin).update(vars(value))
    return twin


_SAMPLE = 1024  # how many elements of a constant tensor are compared


class Fingerprint:
    """Equal models get the same instance, so that comparing them costs nothing."""


_known: WeakValueDictionary[Hashable, Fingerprint] = WeakValueDictionary()


def fingerprint(model: nn.Module) -> Fingerprint:
    """Classes, attributes and callables all count: a ReLU model must not equal a tanh one."""
    return _known.setdefault(_visit(model, {}), Fingerprint())


def _visit(value: Any, seen: dict[int, tuple[int, object]]) -> Hashable:
    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        return repr(value)
    if isinstance(value, type):  # by name, as parametrizations make a class per module
        return value.__module__, value.__qualname__
    if isinstance(value, types.ModuleType | types.CodeType | logging.Logger):
        return value
    if isinstance(value, tuple):
        return tuple(_visit(item, seen) for item in value)
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    return _visit(type(value), seen), _visit(_parts(value), seen)


def _parts(value: Any) -> Any:
    if isinstance(value, Tensor):
        dense = not value.is_meta and not value.is_sparse and not is_subclass(value)
        sample = value.flatten()[:_SAMPLE].tolist() if dense else None
        return tuple(value.shape), str(value.dtype), value.requires_grad, repr(sample)
    if isinstance(value, nn.Module):
        # Hooks are filed under numbers that differ from one instance to the next.
        return tuple(
            (key, tuple(item.values()) if "_hooks" in key and isinstance(item, dict) else item)
            for key, item in vars(value).items()
        )
    if isinstance(value, dict):
        return tuple(value.items())
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=repr))
    if isinstance(value, types.FunctionType):
        return value.__code__, value.__defaults__, tuple(map(_contents, value.__closure__ or ()))
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.BuiltinFunctionType | types.MethodDescriptorType):
        return getattr(value, "__module__", None), value.__qualname__
    if hasattr(value, "__dict__"):
        return tuple(vars(value).items())
    text = repr(value)
    return None if " at 0x" in text else text


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a cell that was never filled
        return None


class Switch(NamedTuple):
    module: nn.Module
    key: str
    in_training: Any
    in_evaluation: Any


class EvalMode(NamedTuple):
    switches: list[Switch] | None  # for a compiler, unless it does more than set attributes
    touches_tensors: bool  # as merging an adapter does. It must then be given copies.


def try_eval(root: nn.Module, tables: Tables) -> EvalMode:
    """What `eval()` does, found out once, on the module without its tensors."""
    try:
        with tables.restored() as changes, _WithoutTensors():
            root.eval()
    except Exception:  # One of its own will come again, when it is called for an evaluation.
        return EvalMode(None, True)
    modules = {id(vars(module)): module for module in root.modules()}
    if any(id(x.holder) not in modules or x.old is ABSENT or x.new is ABSENT for x in changes):
        return EvalMode(None, False)
    return EvalMode([Switch(modules[id(x.holder)], x.key, x.old, x.new) for x in changes], False)


class _WithoutTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.requires_grad_ or func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            return args[0]  # Freezing changes nothing in an evaluation.
        if func.__name__ != "__get__":
            raise NotImplementedError
        return func(*args, **(kwargs or {}))
