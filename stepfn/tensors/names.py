"""Choosing parameters by name."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from stepfn.errors import ArgumentError


def as_patterns(argument: str, patterns: object) -> tuple[str, ...]:
    """One pattern or several, as a tuple."""
    found = (patterns,) if isinstance(patterns, str) else patterns
    found = tuple(found) if isinstance(found, Iterable) else ()
    if not found or not all(isinstance(pattern, str) for pattern in found):
        raise ArgumentError(
            f"{argument} must be a pattern such as 'encoder.*', or several, not {patterns!r}."
        )
    return found


def matching(names: Sequence[str], patterns: Sequence[str]) -> tuple[bool, ...]:
    """For each name, whether a pattern matches all of it. `*` stands for any text, dots too."""
    hits = [[fnmatchcase(name, pattern) for name in names] for pattern in patterns]
    for pattern, row in zip(patterns, hits, strict=True):
        if not any(row):
            known = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
            raise ArgumentError(
                f"The pattern {pattern!r} matches no trained parameter. Their names are {known}."
            )
    return tuple(map(any, zip(*hits, strict=True)))
