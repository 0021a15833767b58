"""A value that is equal for models of equal structure."""

import functools
import logging
import types
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from stepfn.tensors.subclasses import is_subclass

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
    except ValueError:
        return None
