"""Dropping Dynamo's guards on what cannot change. They would be much of a small step.

A guard goes only if all that it looks into is stepfn's own. One object of anybody else's on the way
keeps it: torch's too, and a state's copy of the model, which shares its classes and may share more.
"""

from collections.abc import Iterable
from itertools import takewhile
from types import CodeType, FunctionType, MethodType, ModuleType

import torch
from torch import Tensor, nn

from stepfn._backend_api import Layout, Site, Skeleton

from .dynamo import Access

# These never change once they are built, and a stage's key says which ones it is given.
_FIXED_BY_KEY = Layout, Site
_IMMUTABLE = type(None), bool, int, float, str, tuple, frozenset, CodeType, torch.dtype, torch.Size
# These ask which object it is, and not what is in it.
_BY_IDENTITY = "DUPLICATE_INPUT", "ID_MATCH", "MODULE_MATCH", "CLASS_MATCH", "BUILTIN_MATCH"


def needs_guard(access: Access, kind: str) -> bool:
    """For a stage. After a graph break its globals and locals may be the user's."""
    root = access.objects[0]
    in_key = any(isinstance(x, _FIXED_BY_KEY) for x in _given_to_stage(access))
    is_known = in_key or (isinstance(root, ModuleType) and _is_ours(root))
    return not (is_known and _reads_only_ours(access, kind))


def may_differ_by_model(access: Access, kind: str) -> bool:
    """For a whole step."""
    if access.argument == "skeleton":
        return needs_guard(access, kind)
    return may_differ_by_call(access, kind)


def may_differ_by_call(access: Access, kind: str) -> bool:
    """For a whole step, on a model that has passed `may_differ_by_model` once."""
    if access.argument in ("counts", "fixed"):  # which the trace itself answers for
        return False
    if access.argument == "trees" and any(isinstance(x, Tensor) for x in access.objects):
        return False  # A state's form says all about its tensors.
    if access.argument == "skeleton" and kind in ("EMPTY_NN_MODULE_HOOKS_DICT", "DUPLICATE_INPUT"):
        return False  # Nobody can reach a state's copy of the model to hook or rewire it.
    is_known = access.argument in (None, "step", "skeleton", "trees")
    return not (is_known and _reads_only_ours(access, kind))


def _reads_only_ours(access: Access, kind: str) -> bool:
    root, argument = access.objects[0], access.argument
    if type(root) is dict and root.get("_tuple_new") is tuple.__new__:
        return True  # the globals that `namedtuple` makes for one `__new__`
    # Our layers and optimizers are frozen, but one may hold the very list that it was given.
    owns = argument == "trees" or (argument != "step" and _is_ours(root))
    plain = _IMMUTABLE + ((list, dict, Tensor, nn.Parameter) if owns else ())
    for value in access.objects[:-1] if kind in _BY_IDENTITY else access.objects:
        if not (_is_ours(value) or type(value) in plain):
            return False
        if isinstance(value, type):
            break  # All in a class of ours is ours, such as the methods that `NamedTuple` makes.
    return True


def _is_ours(value: object) -> bool:
    """One of stepfn's modules, classes, functions or objects, but no part of a model."""
    if isinstance(value, MethodType):
        return _is_ours(value.__func__) and _is_ours(value.__self__)
    if isinstance(value, FunctionType):
        home = value.__globals__.get("__name__")  # `functools.wraps` copies `__module__`.
    elif isinstance(value, ModuleType):
        home = value.__name__
    else:
        home = (value if isinstance(value, type) else type(value)).__module__
    return str(home).partition(".")[0] == "stepfn" and not isinstance(value, nn.Module)


def _is_private_module(access: Access) -> bool:
    """Whether it is part of a state's own copy of the model."""
    in_skeleton = any(isinstance(x, Skeleton) for x in _given_to_stage(access))
    return in_skeleton and all(isinstance(x, nn.Module) for x in access.objects if callable(x))


def is_tensor_table(access: Access) -> bool:
    """Whether it is a module's table of parameters or buffers, as stepfn fills it for a pass."""
    return any(isinstance(x, Site) for x in _given_to_stage(access))


def ends_with_call(access: Access) -> bool:
    """Whether a change to it is undone, or thrown away, when the stage returns."""
    if not (access.argument and access.objects):
        return False
    in_model = isinstance(access.objects[0], nn.Module) or _is_private_module(access)
    return in_model or not any(map(callable, access.objects))


def _given_to_stage(access: Access) -> Iterable[object]:
    """The objects in a stage's argument, short of the user's functions and what those hold."""
    return takewhile(lambda x: not callable(x), access.objects if access.argument else ())
