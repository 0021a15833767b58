"""Weight decay masks, and the names that they may use."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from stepfn.errors import ArgumentError

Mask: TypeAlias = Callable[[str], bool] | Collection[str]

# Every name of a model's parameters, with the name under which it is trained, or `None` if frozen.
ModelNames: TypeAlias = Mapping[str, str | None]

# Each later name of a tied parameter, with its first.
Ties: TypeAlias = tuple[tuple[str, str], ...]


def as_mask(mask: Mask | None) -> Mask | None:
    if mask is None or callable(mask):
        return mask
    if isinstance(mask, str | dict) or not isinstance(mask, Collection):
        raise ArgumentError(
            f"mask must be a function of a parameter's name, or a list of names, not {mask!r}."
        )
    return frozenset(mask)


def check_mask(mask: frozenset[str], model: ModelNames) -> None:
    if unknown := mask - model.keys():
        raise ArgumentError(f"mask names {min(unknown)!r}, which is no parameter of the model.")


def decaying(mask: Mask | None, names: list[str], ties: Ties) -> tuple[bool, ...]:
    """A function is asked about first names, as a loop over `named_parameters()` would ask."""
    if mask is None:
        return (True,) * len(names)
    if callable(mask):
        return tuple(bool(mask(name)) for name in names)
    tied = [first for later, first in ties if later in mask]
    return tuple(name in mask or name in tied for name in names)
