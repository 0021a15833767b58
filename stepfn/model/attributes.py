"""The Python state inside a module: undoing what a pass does to it, and telling what that was."""

import enum
import logging
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfn.compat import torch_private

_OPAQUE = (type, types.FunctionType, types.ModuleType, logging.Logger, enum.Enum, nn.Module)
_CONTAINERS = (dict, list, set, deque)
_SMALL = 4096  # elements; up to this size a write through `.data` is found by comparing

ABSENT: Any = object()


class Change(NamedTuple):
    name: str
    old: Any  # or `ABSENT`
    new: Any


class Tables:
    """Attributes, hooks, and the containers, plain objects and tensors that attributes hold."""

    def __init__(self, root: nn.Module) -> None:
        self._named: list[tuple[str, Any]] = []
        self._tensors: list[_PlainTensor] = []
        self._seen: set[int] = set()
        registries = []
        for name, module in root.named_modules():
            self._named.append((name, vars(module)))
            for key, value in vars(module).items():
                if key not in torch_private.MODULE_ATTRIBUTES:
                    self._collect(f"{name}.{key}", value)
                elif isinstance(value, dict | set):
                    registries.append(value)
            if any(buffer is None for buffer in torch_private.own_buffers(module).values()):
                self._named.append((name, torch_private.own_buffers(module)))
        self._full = [table for table in registries if table]
        self._empty = [table for table in registries if not table]  # most are, and stay so

    def _collect(self, name: str, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, _OPAQUE):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
                self._tensors.append(_PlainTensor(name.lstrip("."), value))
            return
        if type(value).__module__.startswith("torch."):  # such as a compiled submodule's caches
            return
        table = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", None)
        if isinstance(table, _CONTAINERS):
            self._named.append((name, table))
        for key, item in _entries(value if isinstance(value, tuple) else table).items():
            self._collect(f"{name}.{key}", item)

    @contextmanager
    def restored(self) -> Iterator[list[Change]]:
        """After the block, the list holds what had to be undone."""
        # A registry that began empty holds something now only inside another such block.
        registries = [(table, table.copy()) for table in (*self._full, *filter(None, self._empty))]
        before = [table.copy() for _, table in self._named]
        changes: list[Change] = []
        try:
            yield changes
        finally:
            for (name, table), saved in zip(self._named, before, strict=True):
                if not _is_same(table, saved):
                    changes += _changes(name, saved, table)
                    _refill(table, saved)
            changes += [Change(x.name, x.value, x.live) for x in self._tensors if x.restore()]
            for table in filter(None, self._empty):
                table.clear()
            for table, saved in registries:
                _refill(table, saved)


class _PlainTensor:
    """One that is no parameter and no buffer. All states of a model share it."""

    def __init__(self, name: str, live: Tensor) -> None:
        self.name, self.live, self._version = name, live, torch_private.version(live)
        self.value = (
            torch_private.copy_on_write(live.detach()) if live.is_cpu else live.detach().cpu()
        )

    def restore(self) -> bool:
        """Whether it had been written to."""
        live = self.live
        if torch_private.version(live) == self._version and (
            not live.is_cpu or live.numel() > _SMALL or _is_equal(live, self.value)
        ):
            return False
        live.detach_().detach().copy_(self.value) if live.grad_fn else live.data.copy_(self.value)
        self._version = torch_private.version(live)
        return True


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True)


def _is_same(table: Any, saved: Any) -> bool:
    if isinstance(table, set) or len(table) != len(saved):
        return isinstance(table, set) and table == saved
    if isinstance(table, dict):
        return all(map(operator.is_, table.values(), saved.values()))
    return all(map(operator.is_, table, saved))


def _changes(name: str, saved: Any, table: Any) -> list[Change]:
    if not isinstance(table, dict):
        return [Change(name.lstrip("."), saved, table.copy())]
    return [
        Change(f"{name}.{key}".lstrip("."), saved.get(key, ABSENT), value)
        for key, value in table.items()
        if value is not saved.get(key, ABSENT) and key not in torch_private.MODULE_ATTRIBUTES
    ]


def _refill(table: Any, saved: Any) -> None:
    table.clear()
    table.update(saved) if isinstance(table, dict | set) else table.extend(saved)


def _entries(table: Any) -> dict[Any, Any]:
    if isinstance(table, dict):
        return table
    return dict(enumerate(table)) if isinstance(table, list | tuple | deque) else {}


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
