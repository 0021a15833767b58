"""Weight decay masks, and the names that they may use."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from stepfn.errors import ArgumentError, warn

Mask: TypeAlias = Callable[[str], bool] | Collection[str]

# Every name of a model's parameters, with the name under which it is trained, or `None` if frozen.
ModelNames: TypeAlias = Mapping[str, str | None]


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
    for name in sorted(mask):
        if (first := model[name]) is not None and first not in mask:
            warn(
                f"mask names {name!r} but not {first!r}, to which it is tied. A tied parameter "
                f"goes by its first name, so it will not decay. Add {first!r}, or drop {name!r}."
            )
