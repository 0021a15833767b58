"""Texts and checksums by which two processes can tell whether they have the same step or state."""

import dis
import hashlib
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import torch

from stepfn.checkpoint import state_dict
from stepfn.combinators.grads.all_reduce import AllReduce
from stepfn.combinators.steps.derive import Derived
from stepfn.comm.group import RankGroup
from stepfn.compiler.compile import Compiled
from stepfn.core import Step, TrainState
from stepfn.core.layer import Layer, children, layers, rules_of, user_code
from stepfn.model.module import ModuleSkeleton
from stepfn.printing import field_arguments


def describe(step: Step, whole: bool = False) -> str:
    """The layers, by default down to the reduction. Those inside it make one rank's gradient."""

    def outline(layer: Layer[Any]) -> str:
        inside = {} if isinstance(layer, AllReduce) and not whole else children(layer)
        parts = [outline(child) for child in inside.values()]
        if isinstance(layer, Compiled | Derived):
            return parts[0]
        return f"{rules_of(layer).name}({', '.join(parts + field_arguments(layer, 'inner'))})"

    # Addresses, devices and the order of a set differ from one process to the next.
    text = re.sub(r" at 0x\w+|, device='[^']*'|, group=<\d+ ranks>", "", outline(step))
    return re.sub(r"(?<=\{)'[^{}]*'(?=\})", lambda m: ", ".join(sorted(m[0].split(", "))), text)


def identify_step(step: Step, state: TrainState) -> dict[str, Any]:
    """By what an error calls each. The bytecode of another Python is not compared."""
    trained = [layer for layer in layers(step) if not isinstance(layer, Compiled | Derived)]
    code = [list(_facts(fn, set())) for layer in trained for fn in user_code(layer)]
    skeleton, python = state.skeleton, "{}.{}".format(*sys.version_info)
    modules = skeleton.root.modules() if isinstance(skeleton, ModuleSkeleton) else ()
    model = [(type(module).__name__, _numbers(module)) for module in modules]
    return {
        "step": describe(step, whole=True),
        f"the step's Python {python} code, or a number that it reads": _crc(code),
        "the model's layers or their settings": _crc(model),
    }


def _facts(fn: Any, seen: set[int]) -> Iterator[object]:
    """A function's code and the numbers in its reach, with those of its own module's helpers."""
    seen.add(id(fn))
    yield _numbers(getattr(fn, "__self__", fn)), _numbers(getattr(fn, "keywords", {}))
    fn = getattr(fn, "func", getattr(fn, "__func__", fn))  # of a partial or a method
    if not isinstance(fn, FunctionType):
        return
    codes, values = [fn.__code__], [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
    steps = [step for code in codes for step in dis.get_instructions(code)]
    words = [x.argval for x in steps if isinstance(x.argval, int | float | str)]
    yield [step.opname for step in steps], words
    values += [fn.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # It is not assigned yet.
            values.append(cell.cell_contents)
    for value in values:
        if not isinstance(value, FunctionType):
            yield value if isinstance(value, int | float) else _numbers(value, words)
        elif value.__module__ == fn.__module__ and id(value) not in seen:
            yield from _facts(value, seen)


def _numbers(thing: Any, names: Collection[object] | None = None) -> list[tuple[object, object]]:
    """Among its public attributes or its items."""
    table = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
    found = [(k, table[k]) for k in (table if names is None else names) if k in table]
    return [(k, x) for k, x in found if isinstance(x, int | float) and not str(k).startswith("_")]


def _crc(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def digests(state: TrainState, rank: int) -> dict[tuple[object, ...], bytes]:
    """For each box of a leaf that this rank holds."""
    found = {}
    for name, piece in state_dict.pieces(state.on_host(), rank).items():
        data = state_dict.on_host(piece, copy=False)().flatten()
        values = data.view(torch.uint8).numpy().data if len(data) else b""
        found[piece.key(name)] = hashlib.sha256(values).digest()
    return found


def identify_state(state: TrainState, group: RankGroup) -> str:
    """Over all ranks."""
    own = hashlib.sha256(repr(sorted(digests(state, group.rank).items())).encode())
    return hashlib.sha256(b"".join(group.gather(own.digest()))).hexdigest()
