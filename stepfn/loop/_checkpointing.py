"""The checkpoints of one call of `fit`: whose they are, and which states are worth one."""

import dis
import hashlib
import inspect
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from stepfn.checkpoint import state_dict
from stepfn.checkpoint.files import Damaged, explained
from stepfn.checkpoint.manager import Checkpoints, own_info
from stepfn.checkpoint.manifest import decode
from stepfn.combinators.grads.ranks import AllReduce
from stepfn.combinators.steps.reports import Derived
from stepfn.comm.group import RankGroup
from stepfn.compat import devices
from stepfn.compiler.compile import Compiled
from stepfn.core import Step, TrainState
from stepfn.core.layer import Layer, children, layers, rules_of, user_code
from stepfn.core.slots import LR_SCALE
from stepfn.errors import CheckpointError, warn
from stepfn.loop._feed import ResumePoint
from stepfn.loop._options import Options
from stepfn.model.module import ModuleSkeleton
from stepfn.printing import field_arguments
from stepfn.tensors.flat import storage
from stepfn.tensors.sharding import local_tensor


class RunCheckpoints(Checkpoints):
    def __init__(self, options: Options, group: RankGroup, step: Step, given: TrainState) -> None:
        assert options.checkpoint_dir is not None
        super().__init__(
            options.checkpoint_dir,
            keep=options.keep,
            background=options.background,
            frozen=options.save_frozen,
        )
        self.group, self.positions = group, list[ResumePoint]()  # one for each rank that saved
        self._saved: dict[str, Any] = {}  # the `_run` of the checkpoint that is resumed
        self._nonfinite = _count_nonfinite(given)  # such as the -inf of a learned mask
        self._has_warned, self._limits = False, (options.max_updates, options.max_epochs)
        scale = given._extras[LR_SCALE].tolist() if LR_SCALE in given._extras else None
        self._run: dict[str, Any] = {
            "step": {**identify_step(step, given), "the window": options.window},
            "limits": self._limits,
            "first": [int(given.counters.steps.max()), scale],
        }

    def resumed(self, given: TrainState) -> TrainState | None:
        """The newest state, unless it would take the place of one that the user has worked on."""
        if (found := self._newest(given)) is None:
            return None
        state, infos = found[0], decode(found[1])
        if all(isinstance(info, dict) and "fit" in info for info in infos):
            self.positions = [info["fit"] for info in infos]
            self._saved = own_info(self.positions, self.group).get("run", {})
        saved, mark = self._saved, self._run["first"]
        # Until runs recorded their first state, its count of steps was the shift of the data.
        began = self.positions[0]["data"]["shift"] if self.positions else 0
        self._run["first"] = saved.get("first", [began, mark[1]])
        if mark in ([0, None], self._run["first"]):
            return state
        self._run["given"] = identify_state(given, self.group)
        if self._run["given"] in (saved.get("given"), identify_state(state, self.group)):
            return state
        with suppress(Damaged):  # An earlier call may have returned the best.
            best = self.best(given)
            if best is not None and identify_state(best, self.group) == self._run["given"]:
                return state
        raise CheckpointError(
            f"fit() would resume from step {int(state.counters.steps.max())} in {self.directory}, "
            f"and throw away the trained or edited state that you passed, from step {mark[0]}. To "
            "continue from your state, give another checkpoint_dir. To resume, pass "
            "step.init(model)."
        )

    def note_call(self, data: object) -> None:
        """A script may train in stages, and come to each of them again when it is restarted."""
        self._call = crc([self._run["step"], data, self._limits])
        earlier = [call for call in self._saved.get("calls", []) if call != self._call]
        self._run["calls"] = [*earlier, self._call]

    def check_finished(self, changes: list[str]) -> bool:
        """For a call with nothing to train. Whether it is the last one that the run has had."""
        saved, own, (position, *_) = self._saved, self._run["step"], self.positions
        if self._call in saved.get("calls", ()):
            return bool(self._call == saved["calls"][-1])
        if self.group.rank and len(self.positions) != self.group.size:  # A loss may read its rank.
            return True
        for name, old in saved.get("step", {}).items():
            if own.get(name, old) != old:
                changes += [f"the step, which was {old}" if name == "step" else name]
        counts = position["updates"], position["data"]["epoch"]
        limits = zip(self._limits, counts, saved.get("limits", self._limits), strict=True)
        if any(limit not in (None, old) and limit < count for limit, count, old in limits):
            changes += [f"the limit, which its {counts[0]} updates are past"]
        if changes:
            raise CheckpointError(
                f"{self.directory} holds a finished run, which fit() would return with no training."
                f" But since then this has changed: {'; '.join(dict.fromkeys(changes))}. For a new "
                "run, give another checkpoint_dir or delete this one. To train the old one further,"
                " raise the limit. To load or validate it, pass max_updates=0."
            )
        return True

    def prepare(self) -> None:
        """Find out before training that nothing can be saved."""
        with explained("write", self.directory):
            tempfile.TemporaryFile(dir=self.directory).close()

    def let_the_last_save_end(self) -> None:
        """Before the lock is released, and with no error to hide the one that ends the run."""
        with suppress(Exception):
            self.wait()

    def keep(self, state: TrainState, position: Callable[[], ResumePoint], best: bool) -> None:
        """Save the state unless it has diverged. A stack has not, while one member is finite."""
        own = (_count_nonfinite(state) > self._nonfinite).tolist()
        if not all(map(any, zip(*self.group.gather(own), strict=True))):
            self.save(state, info={"fit": {**position(), "run": self._run}}, best=best)
        elif not self._has_warned:
            self._has_warned = True
            warn(
                f"After update {int(state.counters.updates.max())}, parameters are NaN or "
                "infinite. Such states are not saved, so the last finite checkpoint is kept. Lower "
                "the learning rate, or clip the gradient."
            )


def _count_nonfinite(state: TrainState) -> Tensor:
    """Among this rank's trained values, for each member of a stack."""
    members = state.rng.shape[:-1].numel()
    counts = torch.zeros(members, dtype=torch.int64, device="cpu")
    for tensor in map(local_tensor, storage(state._params)):
        rows = devices.fetch(tensor).detach().reshape(members, tensor.numel() // members)
        if not rows.sum().isfinite():  # which takes no memory
            counts += (~rows.isfinite()).sum(1).cpu()
    return counts


# Texts and checksums by which two processes can tell whether they have the same step or state.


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
        data = piece.on_host().flatten()
        values = data.view(torch.uint8).numpy().data if len(data) else b""
        found[piece.key(name)] = hashlib.sha256(values).digest()
    return found


def identify_state(state: TrainState, group: RankGroup) -> str:
    """Over all ranks."""
    own = hashlib.sha256(repr(sorted(digests(state, group.rank).items())).encode())
    return hashlib.sha256(b"".join(group.gather(own.digest()))).hexdigest()
