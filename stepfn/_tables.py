"""The mutable containers inside a module, to undo what a forward pass does to them."""

import enum
import logging
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from . import _torch

_OPAQUE = (Tensor, type, types.FunctionType, types.ModuleType, logging.Logger, enum.Enum)


class Tables:
    """Attributes, hooks, and the dicts, lists, sets and plain objects that attributes hold."""

    def __init__(self, root: nn.Module) -> None:
        self._named: list[tuple[str, Any]] = []
        self._seen: set[int] = set()
        registries = []
        for name, module in root.named_modules():
            self._named.append((name, vars(module)))
            for key, value in vars(module).items():
                if key not in _torch.MODULE_ATTRIBUTES:
                    self._collect(f"{name}.{key}", value)
                elif isinstance(value, dict | set):
                    registries.append(value)
        tables = [table for _, table in self._named] + registries
        self._full = [table for table in tables if table]
        self._empty = [table for table in tables if not table]  # most are, and stay so

    def _collect(self, name: str, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, (nn.Module, *_OPAQUE)):
            return
        if type(value).__module__.startswith("torch."):  # such as a compiled submodule's caches
            return
        self._seen.add(id(value))
        table = value if isinstance(value, dict | list | set) else getattr(value, "__dict__", None)
        if isinstance(table, dict | list | set):
            self._named.append((name, table))
        for key, item in _entries(value if isinstance(value, tuple) else table):
            self._collect(f"{name}.{key}", item)

    @contextmanager
    def restored(self) -> Iterator[None]:
        # A table that began empty holds something now only inside another such block.
        tables = [*self._full, *filter(None, self._empty)]
        before = [table.copy() for table in tables]
        try:
            yield
        finally:
            for table in filter(None, self._empty):
                table.clear()
            for table, saved in zip(tables, before, strict=True):
                table.clear()
                table.extend(saved) if isinstance(table, list) else table.update(saved)

    def contents(self) -> dict[str, Any]:
        """Every attribute and entry, by its dotted name."""
        return {
            f"{name}.{key}".lstrip("."): value
            for name, table in self._named
            for key, value in _entries(table)
            if key not in _torch.MODULE_ATTRIBUTES
        }


def _entries(table: Any) -> list[tuple[Any, Any]]:
    if isinstance(table, dict):
        return list(table.items())
    return list(enumerate(table)) if isinstance(table, list | tuple) else []


class OnDemand(dict[str, Any]):
    """A module's table of parameters, in which each is made from its placeholder as it is read."""

    def __init__(self, holes: dict[str, Any], make: Callable[[Any], Any]) -> None:
        super().__init__(holes)
        self._make = make

    def __getitem__(self, key: str) -> Any:
        return self._make(super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return ((key, self[key]) for key in self)

    def values(self) -> Any:
        return (self[key] for key in self)
