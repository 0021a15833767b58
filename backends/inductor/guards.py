"""Dropping Dynamo's guards on what cannot change. They would be a tenth of a small step.

A guard is judged by the objects through which its value is reached, and never by their names.
"""

from collections.abc import Iterable
from itertools import takewhile
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import nn

from stepfn._backend_api import Layout, Site, Skeleton

from .dynamo import Access

# These never change once they are built, and a stage's key says which ones it is given.
_FIXED_BY_KEY = Layout, Site
_PLAIN = type(None), bool, int, float, str, tuple, dict, frozenset, CodeType


def needs_guard(access: Access) -> bool:
    if any(map(_is_stepfn_module, access.objects)):
        return False
    if access.argument is None and len(access.objects) == 1:
        (value,) = access.objects
        if isinstance(value, FunctionType) and str(value.__module__).startswith("stepfn."):
            return False  # Nobody rebinds our own functions.
    return not any(isinstance(x, _FIXED_BY_KEY) for x in _given_to_stage(access))


def may_differ_by_model(access: Access, kind: str) -> bool:
    """For a whole step. A state's form says all about its tensors, and our own code is fixed."""
    objects = access.objects
    if access.argument == "trees" or (
        objects and kind == "DUPLICATE_INPUT" and _is_ours(objects[-1])
    ):
        return False
    if objects and access.argument in (None, "step", "skeleton") and _is_fixed_code(objects):
        return False
    return needs_guard(access)


def _is_fixed_code(objects: list[object]) -> bool:
    root = objects[0]
    if isinstance(root, ModuleType):
        return root.__name__.startswith(("torch._dynamo", "contextlib", "collections", "typing"))
    if isinstance(root, dict):  # the globals of some functions
        return str(root.get("__name__")).startswith(("builtins", "namedtuple_", "stepfn."))
    if isinstance(root, Skeleton):
        return len(objects) > 1 and objects[1] is type(root)
    return all(map(_is_ours, objects))  # Our layers and optimizers are frozen.


def may_differ_by_call(access: Access, kind: str) -> bool:
    """For a whole step, on a model that has passed `may_differ_by_model` once."""
    if access.argument == "skeleton" and is_private_module(access):
        return False
    return may_differ_by_model(access, kind)


def _is_ours(value: object) -> bool:
    """One of stepfn's own objects, classes or functions, or a plain part of one."""
    if isinstance(value, MethodType):
        value = value.__func__
    owner = value if isinstance(value, type | FunctionType) else type(value)
    return str(owner.__module__).partition(".")[0] == "stepfn" or type(value) in _PLAIN


def _is_stepfn_module(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "stepfn"


def is_private_module(access: Access) -> bool:
    """Whether it is part of a state's own copy of the model, which no user can reach."""
    in_skeleton = any(isinstance(x, Skeleton) for x in _given_to_stage(access))
    return in_skeleton and all(isinstance(x, nn.Module) for x in access.objects if callable(x))


def is_tensor_table(access: Access) -> bool:
    """Whether it is a module's table of parameters or buffers, as stepfn fills it for a pass."""
    return any(isinstance(x, Site) for x in _given_to_stage(access))


def ends_with_call(access: Access) -> bool:
    """Whether a change to it is undone, or thrown away, when the stage returns."""
    if not (access.argument and access.objects):
        return False
    in_model = isinstance(access.objects[0], nn.Module) or is_private_module(access)
    return in_model or not any(map(callable, access.objects))


def _given_to_stage(access: Access) -> Iterable[object]:
    """The objects in a stage's argument, short of the user's functions and what those hold."""
    return takewhile(lambda x: not callable(x), access.objects if access.argument else ())
