"""The Python values that a step's user code can reach, to tell when they change.

If they change during a call, the step has a side effect. If they change between calls, a graph
that was recorded with the old ones is stale.
"""

import dis
import functools
import io
import itertools
import logging
import operator
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stepfn import Step, TrainState
from stepfn._backend_api import ModuleSkeleton, children, layers, torch_private, user_code

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "stepfn", "transformers"} - {"__main__"}
_OUTPUT = {"print", "open", "input", "time", "logging", "datetime", "tqdm", "synchronize"}
_DEPTH = 6
_WIDTH = 64  # entries of a container
_GONE = object()


class PythonGuards:
    def __init__(self, step: Step, state: TrainState) -> None:
        self.output: str | None = None  # a use of the clock or of I/O, in code that is not compiled
        self._probes: list[tuple[str, Callable[[], Any], Any]] = []
        self._place = ""  # the function that is being visited
        self._seen: set[tuple[int, frozenset[str]]] = set()
        for layer in layers(step):
            self._compiled = not children(layer)  # There Dynamo finds output, and more exactly.
            for code in user_code(layer):
                self._visit("", code, frozenset({"__call__", "init", "update", "forward"}), _DEPTH)
        self._watch("a global hook", lambda: hash(torch_private.global_hook_counts()))
        if isinstance(state._skeleton, ModuleSkeleton):
            for cls in {type(module) for module in state._skeleton.root.modules()}:
                self._visit("", cls, frozenset({"forward"}), _DEPTH)

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        for name, read, before in self._probes:
            now = read()
            if now is not before and not (isinstance(now, int | float | str) and now == before):
                return f"{name} changes"
        return None

    def _watch(self, name: str, read: Callable[[], int]) -> None:
        self._probes.append((name + self._place, read, read()))

    def _follow(
        self, name: str, read: Callable[[], Any], names: frozenset[str], depth: int
    ) -> None:
        value = read()
        self._probes.append((name + self._place, read, value))
        self._visit(name, value, names, depth - 1)

    def _visit(self, name: str, value: Any, names: frozenset[str], depth: int) -> None:
        """`names` are the attributes that the code which holds this value mentions."""
        if depth < 0 or (id(value), names) in self._seen:
            return
        self._seen.add((id(value), names))
        if isinstance(value, Tensor):
            if value.is_cpu:  # whose value a graph would take for a constant
                self._watch(name, lambda: torch_private.version(value))
        elif isinstance(value, logging.Logger | io.IOBase):
            self._note_output(name)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, types.MethodType):
            self._visit(name, value.__func__, names, depth)
            self._visit(name, value.__self__, names | _mentions(value.__func__), depth)
        elif isinstance(value, functools.partial):
            for part in (value.func, value.args, value.keywords):
                self._visit(name, part, names | _mentions(value.func), depth)
        elif isinstance(value, dict | list | tuple | set | deque):
            self._visit_container(name, value, names, depth)
        elif not (isinstance(value, type | types.ModuleType) and _is_library(value)):
            self._visit_object(name, value, names, depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        if _is_library(function):
            return
        names, scope = _mentions(function), function.__globals__
        outer, code = self._place, function.__code__
        self._place = f" in {function.__name__}() at {code.co_filename}:{code.co_firstlineno}"
        for name in names & _OUTPUT:
            self._note_output(name)
        for name in _globals_read(code) & scope.keys():
            self._follow(name, functools.partial(scope.get, name, _GONE), names, depth)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, functools.partial(_contents, cell), names, depth)
        self._visit("a default argument", function.__defaults__, names, depth)
        self._place = outer

    def _visit_container(self, name: str, value: Any, names: frozenset[str], depth: int) -> None:
        self._watch(name, value.__len__)
        if not isinstance(value, set):
            keys = value if isinstance(value, dict) else range(-1, -len(value) - 1, -1)
            for key in itertools.islice(keys, _WIDTH):
                self._follow(f"{name}[{key!r}]", functools.partial(_item, value, key), names, depth)

    def _visit_object(self, name: str, value: Any, names: frozenset[str], depth: int) -> None:
        if isinstance(value, nn.Module):
            self._watch(f"a hook of {name}", functools.partial(_hooks_hash, list(value.modules())))
        owner = value if isinstance(value, type) else type(value)
        tables: list[Any] = [vars(cls) for cls in owner.__mro__ if not _is_library(cls)]
        for method in [table[key] for table in tables for key in names & table.keys()]:
            names |= _mentions(method)
        if not isinstance(value, type):
            tables = [getattr(value, "__dict__", {}), *tables]
        for key in names:
            for table in tables:
                if key in table:
                    slot = isinstance(table[key], types.MemberDescriptorType)
                    read = functools.partial(getattr, value) if slot else table.get
                    self._follow(f"{name}.{key}", functools.partial(read, key, _GONE), names, depth)
                    break

    def _note_output(self, name: str) -> None:
        if not self._compiled:
            self.output = f"it uses {name}{self._place}"


def _hooks_hash(modules: list[nn.Module]) -> int:
    return hash(
        tuple(id(hook) for module in modules for hook in torch_private.module_hooks(module))
    )


def _is_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def _mentions(function: Any) -> frozenset[str]:
    def names(code: types.CodeType) -> frozenset[str]:
        inner = (names(const) for const in code.co_consts if isinstance(const, types.CodeType))
        return functools.reduce(operator.or_, inner, frozenset(code.co_names))

    return names(function.__code__) if isinstance(function, types.FunctionType) else frozenset()


def _globals_read(code: types.CodeType) -> set[str]:
    """`co_names` has the names of attributes too."""
    found = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return found.union(*map(_globals_read, inner))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _GONE


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return _GONE
