"""Making and copying frozen objects, quickly and in ways that Dynamo can trace."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from stepfn.compat import torch_private

T = TypeVar("T")


def fill(record: object, /, **fields: Any) -> None:
    """For an `__init__` by hand: Dynamo cannot trace the one that attrs gives a frozen class."""
    for name, value in fields.items():
        object.__setattr__(record, name, value)


def make_traceable(init: Any) -> None:
    """An `__init__` by attrs binds `object.__setattr__` in a way that Dynamo cannot trace."""
    if "_cached_setattr_get" in (names := getattr(init, "__globals__", {})):
        names["_cached_setattr_get"] = _setter
        names.pop("__name__", None)  # or Dynamo would look for these names in the class's module


def _setter(record: object) -> Callable[[str, Any], None]:
    return lambda name, value: object.__setattr__(record, name, value)


def twin(
    like: object, cls: type[T], names: Iterable[str], changes: dict[str, Any], without: str = ""
) -> T:
    """A copy with some changes. Dynamo sees no new object's `__dict__`, and goes by the `names`."""
    new = object.__new__(cls)
    if torch_private.is_compiling():
        kept = {name: getattr(like, name) for name in names if name != without}
        fill(new, **{**kept, **changes})
    else:
        object.__setattr__(new, "__dict__", fields := {**like.__dict__, **changes})
        fields.pop(without, None)
    return new
