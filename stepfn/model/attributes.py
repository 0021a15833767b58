"""The Python state inside a module: undoing what a pass does to it, and telling what that was."""

import enum
import inspect
import logging
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stepfn.compat import torch_private

OPAQUE = (type, types.FunctionType, types.ModuleType, logging.Logger, enum.Enum, nn.Module)
_CONTAINERS = (dict, list, set, deque)

ABSENT: Any = object()
CONTENTS: Any = object()  # in place of a key: all that a list, a tensor or an array holds


class Change(NamedTuple):
    name: str
    holder: Any  # a dict, such as a module's attributes, or what was changed in place
    key: Any
    old: Any  # or `ABSENT`
    new: Any

    def make(self) -> None:
        if self.key is CONTENTS:
            _refill(self.holder, self.new)
        elif self.new is ABSENT:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = self.new


class Tables:
    """Attributes, hooks, and the containers, objects, tensors and arrays that attributes hold."""

    def __init__(self, root: nn.Module, deep: bool = True) -> None:
        """Unless `deep`, it has only the containers and objects that a module holds directly."""
        self._deep = deep
        self._named: list[tuple[str, Any]] = []
        self._empty: list[tuple[str, Any]] = []  # most of torch's registries are, and stay so
        self._arrays: list[_PlainTensor | _Array] = []
        self._seen: set[int] = set()
        self.owners: dict[int, object] = {}  # by the id of their table of attributes
        self._hooks: set[int] = set()  # tables whose keys are serial numbers, and name nothing
        for name, module in root.named_modules():
            self._named.append((name, vars(module)))
            self.owners[id(vars(module))] = module
            for key, value in vars(module).items():
                if key not in torch_private.MODULE_ATTRIBUTES:
                    self._collect(f"{name}.{key}", value)
                elif isinstance(value, dict | set):
                    label = name if key in torch_private.MEMBER_TABLES else f"{name}.{key}"
                    if key not in torch_private.MEMBER_TABLES:
                        self._hooks.add(id(value))
                    (self._named if value else self._empty).append((label, value))
        self._empty_tables = [table for _, table in self._empty]

    def _collect(self, name: str, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, OPAQUE):
            return
        if not self._deep and isinstance(value, Tensor | np.ndarray):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
                self._arrays.append(_PlainTensor(name.lstrip("."), value))
            return
        if isinstance(value, np.ndarray):
            if value.flags.writeable and not value.dtype.hasobject:
                self._arrays.append(_Array(name.lstrip("."), value))
            return
        if type(value).__module__.startswith("torch."):  # such as a compiled submodule's caches
            return
        table = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", None)
        if isinstance(table, _CONTAINERS):
            self._named.append((name, table))
            if table is not value:
                self.owners[id(table)] = value
        inside = value if isinstance(value, tuple) else table
        for key, item in _entries(inside if self._deep else None).items():
            self._collect(f"{name}.{key}", item)

    @contextmanager
    def restored(self) -> Iterator[list[Change]]:
        """After the block, the list holds what had to be undone."""
        before = [(name, table, table.copy()) for name, table in self._named + self._filled()]
        changes: list[Change] = []
        try:
            yield changes
        finally:
            if filled := self._filled():
                known = {id(table) for _, table, _ in before}
                before += [(n, x, type(x)()) for n, x in filled if id(x) not in known]
            for name, table, saved in before:
                if not _is_same(table, saved):
                    changes += _changes(name, saved, table, whole=id(table) in self._hooks)
                    _refill(table, saved)
            changes += filter(None, [array.restore() for array in self._arrays])

    def _filled(self) -> list[tuple[str, Any]]:
        return [item for item in self._empty if item[1]] if any(self._empty_tables) else []

    def replacing(self, change: Change, value: object) -> list[Change]:
        """What puts another object wherever the changed one can be reached."""
        if change.key is not CONTENTS:
            return [change._replace(new=value)]
        return [
            change._replace(holder=table, key=key, new=value)
            for _, table in self._named
            if isinstance(table, dict | list)
            for key, item in _entries(table).items()
            if item is change.holder and id(item) not in self._hooks
        ]


class _PlainTensor:
    """One that is no parameter and no buffer. All states of a model share it."""

    def __init__(self, name: str, live: Tensor) -> None:
        self.name, self.live, self._version = name, live, torch_private.version(live)
        self.value = (
            torch_private.copy_on_write(live.detach()) if live.is_cpu else live.detach().cpu()
        )

    def restore(self) -> Change | None:
        live = self.live
        # A write through `.data` raises no version, but ends the sharing of memory.
        if torch_private.version(live) == self._version and (
            not live.is_cpu or torch_private.is_unwritten(live) or _is_equal(live, self.value)
        ):
            return None
        written = live.detach().clone()
        _refill(live.detach_() if live.grad_fn else live, self.value)
        self._version = torch_private.version(live)
        return Change(self.name, live, CONTENTS, self.value, written)


class _Array:
    def __init__(self, name: str, live: np.ndarray[Any, Any]) -> None:
        self.name, self.live, self.value = name, live, live.copy()

    def restore(self) -> Change | None:
        if np.array_equal(self.live, self.value) or self.live.tobytes() == self.value.tobytes():
            return None  # The second is for NaN.
        written = self.live.copy()
        _refill(self.live, self.value)
        return Change(self.name, self.live, CONTENTS, self.value, written)


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True))


def _is_same(table: Any, saved: Any) -> bool:
    if len(table) != len(saved):
        return False
    if isinstance(table, dict):
        return all(map(operator.is_, table.values(), saved.values()))
    return table == saved if isinstance(table, set) else all(map(operator.is_, table, saved))


def _changes(name: str, saved: Any, table: Any, whole: bool) -> list[Change]:
    if whole or not isinstance(table, dict):
        return [Change(name.lstrip("."), table, CONTENTS, saved, table.copy())]
    pairs = {key: (saved.get(key, ABSENT), table.get(key, ABSENT)) for key in (*saved, *table)}
    return [
        Change(f"{name}.{key}".lstrip("."), table, key, old, new)
        for key, (old, new) in pairs.items()
        if old is not new
    ]


def _refill(holder: Any, contents: Any) -> None:
    if isinstance(holder, Tensor):
        if holder.shape != contents.shape:  # after an assignment to `.data`
            holder.data = torch.empty_like(contents, device=holder.device)
        holder.detach().copy_(contents)
    elif isinstance(holder, np.ndarray):
        holder[...] = contents
    else:
        holder.clear()
        holder.update(contents) if isinstance(holder, dict | set) else holder.extend(contents)


def _entries(table: Any) -> dict[Any, Any]:
    if isinstance(table, dict):
        return table
    return dict(enumerate(table)) if isinstance(table, list | tuple | deque) else {}


class _Tripwire:
    """On a class, it notes whether an attribute of some instances is first read or first set."""

    def __init__(self, cls: type, key: str, read_first: dict[str, bool]) -> None:
        self._key, self._default, self._read_first = key, getattr(cls, key, ABSENT), read_first
        self.names: dict[int, str] = {}  # by the id of the instance

    def _note(self, instance: object, is_read: bool) -> None:
        if id(instance) in self.names:
            self._read_first.setdefault(self.names[id(instance)], is_read)

    def __get__(self, instance: object, cls: type | None = None) -> Any:
        self._note(instance, True)
        value = self._default if instance is None else vars(instance).get(self._key, self._default)
        if value is ABSENT:
            raise AttributeError(self._key)
        return value

    def __set__(self, instance: object, value: object) -> None:
        self._note(instance, False)
        vars(instance)[self._key] = value

    def __delete__(self, instance: object) -> None:
        self._note(instance, False)
        del vars(instance)[self._key]


def can_watch(owner: object, key: object) -> bool:
    if not isinstance(key, str) or type(owner).__module__ in ("builtins", "types"):
        return False
    return not hasattr(inspect.getattr_static(type(owner), key, None), "__get__")


@contextmanager
def watching_uses(
    attributes: Mapping[str, tuple[object, str]], read_first: dict[str, bool]
) -> Iterator[None]:
    """Fill `read_first` for those that the block uses. Each is given by its owner and key."""
    wires: dict[tuple[type, str], _Tripwire] = {}
    for name, (owner, key) in attributes.items():
        wire = wires.setdefault((type(owner), key), _Tripwire(type(owner), key, read_first))
        wire.names[id(owner)] = name
    before = {(cls, key): vars(cls).get(key, ABSENT) for cls, key in wires}
    for (cls, key), wire in wires.items():
        setattr(cls, key, wire)
    try:
        yield
    finally:
        for (cls, key), value in before.items():
            delattr(cls, key) if value is ABSENT else setattr(cls, key, value)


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
