"""Dropping Dynamo's guards on what cannot change. They would be a tenth of a small step.

A guard is judged by the objects through which its value is reached, and never by their names.
"""

from collections.abc import Iterable
from itertools import takewhile
from types import ModuleType

from torch import nn

from stepfn._backend_api import Layout, Site, Skeleton

from .dynamo import Access

# These never change once they are built, and a stage's key says which ones it is given.
_FIXED_BY_KEY = Layout, Site


def needs_guard(access: Access) -> bool:
    if any(map(_is_stepfn_module, access.objects)):
        return False
    return not any(isinstance(x, _FIXED_BY_KEY) for x in _given_to_stage(access))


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
    if not (access.from_argument and access.objects):
        return False
    in_model = isinstance(access.objects[0], nn.Module) or is_private_module(access)
    return in_model or not any(map(callable, access.objects))


def _given_to_stage(access: Access) -> Iterable[object]:
    """The objects in a stage's argument, short of the user's functions and what those hold."""
    return takewhile(lambda x: not callable(x), access.objects if access.from_argument else ())
