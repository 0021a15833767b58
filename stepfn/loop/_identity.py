"""Texts and checksums by which two processes can tell whether they have the same step or state."""

import dis
import hashlib
import inspect
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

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
    code = [list(_code(fn, set())) for layer in trained for fn in user_code(layer)]
    skeleton, python = state._skeleton, "{}.{}".format(*sys.version_info)
    model = _settings(skeleton.root) if isinstance(skeleton, ModuleSkeleton) else None
    return {
        "step": describe(step, whole=True),
        f"the step's Python {python} code, or a number that it reads": crc(code),
        "the model's layers or their settings, such as eval mode": crc(model),
    }


def _code(fn: Any, seen: set[int]) -> Iterator[object]:
    """A function's instructions, and what it reads from outside itself."""
    values: list[Any] = []
    if isinstance(fn, partial):
        fn, values = fn.func, [*fn.args, *fn.keywords.values()]
    if not isinstance(fn, FunctionType):
        values.append(owner := getattr(fn, "__self__", fn))
        fn = getattr(fn, "__func__", getattr(type(owner), "forward", type(owner).__call__))
    steps: list[dis.Instruction] = []
    if isinstance(fn, FunctionType):
        for code in (codes := [fn.__code__]):
            codes += [x for x in code.co_consts if isinstance(x, CodeType)]
            steps += dis.get_instructions(code)
        values += [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
        values += [fn.__globals__.get(x.argval) for x in steps if x.opname == "LOAD_GLOBAL"]
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # It is not assigned yet.
                values.append(cell.cell_contents)
    words = [x.argval for x in steps if isinstance(x.argval, int | float | str)]
    yield [step.opname for step in steps], words
    for value in values:  # which grow by the attributes and items that the code names
        if isinstance(value, int | float):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, FunctionType) and value.__module__ == fn.__module__:
                yield from _code(value, seen)
            elif isinstance(value, nn.Module):
                yield _settings(value)
            elif inspect.isroutine(value):
                yield getattr(value, "__name__", None)
            else:
                table = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                named = [table[word] for word in words if word in table]
                is_library = inspect.ismodule(value)  # whose attributes depend on what is imported
                values += [x for x in named if not is_library or isinstance(x, int | float)]


def _settings(model: nn.Module) -> list[object]:
    def counts(name: str, value: object) -> bool:
        return name == "reduction" or (isinstance(value, int | float) and not name.startswith("_"))

    return [(type(x).__name__, [y for y in vars(x).items() if counts(*y)]) for x in model.modules()]


def crc(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def digests(state: TrainState, rank: int) -> dict[tuple[object, ...], bytes]:
    """For each box of a leaf that this rank holds."""
    found = {}
    for name, piece in state_dict.pieces(state._fetched(), rank).items():
        data = state_dict.on_host(piece, copy=False)().flatten()
        values = data.view(torch.uint8).numpy().data if len(data) else b""
        found[piece.key(name)] = hashlib.sha256(values).digest()
    return found


def identify_state(state: TrainState, group: RankGroup) -> str:
    """Over all ranks."""
    own = hashlib.sha256(repr(sorted(digests(state, group.rank).items())).encode())
    return hashlib.sha256(b"".join(group.gather(own.digest()))).hexdigest()
