"""Whether it matters that a step undoes what a pass does to a module's attributes.

It does not if later passes only set them again, which a tripwire shows. To tell a cache from a
counter or a memory, the pass is run again with the changes in place, as a plain loop would have
them. If the result is another, they matter. A value that changes with every pass may matter only
later, as a warm-up's count does, so the pass is also run with an `_Unread` in its place.
"""

import copy
import enum
import functools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from stepfn.compat import torch_private
from stepfn.errors import ModelError
from stepfn.model.attributes import ABSENT, OPAQUE, Change, Tables, can_watch, watching_uses
from stepfn.tensors import pytree
from stepfn.tensors.sharding import local_tensor

Changes = dict[str, Change]
Pass = Callable[[], Any]  # runs one, and gives a pytree of what it has computed

_SETTINGS = (str, enum.Enum, torch.dtype, torch.device)
_PLAIN = (int, float, complex, bytes, set, np.generic, type(None), *_SETTINGS)
_TRIED_PASSES = frozenset([1, 2, *(4**n for n in range(1, 20))])
_MOST_EARLY_TRIALS = 8  # A cache by length has a new key in most passes.


class LostState:
    """The states of one model share it."""

    def __init__(self, modules: Mapping[str, nn.Module], tables: Tables) -> None:
        self._modules, self._tables = modules, tables
        self.on_trial: list[Change] = []  # what the next pass starts with
        self.kept: Changes = {}  # as the first training pass that changed each has left it
        self._latest: Changes = {}
        self._watched: dict[str, tuple[object, str]] = {}  # each attribute's owner and key
        self._read_first: dict[str, bool] = {}  # of those that the last pass used
        self._seen: set[object] = set()
        self._early_trials = 0
        self._passes: WeakKeyDictionary[object, Counter[bool]] = WeakKeyDictionary()

    def watching(self) -> AbstractContextManager[None]:
        """Around a forward pass that runs as it is written. A compiler would trip over the wire."""
        if not self._watched or self.on_trial:
            return nullcontext()
        return watching_uses(self._watched, self._read_first)

    def note(self, changes: Iterable[Change]) -> None:
        """Hear what has been undone after a pass."""
        self._latest = {change.name: change for change in changes if self._may_matter(change)}
        if self._latest:
            self._leave_out_metrics()

    def is_untried(self, training: bool) -> bool:
        """Whether the first trials are still to come, which a recorded step would leave out."""
        return bool(self.kept) and all(n[training] < 2 for n in self._passes.values())

    def check(
        self, owner: object, training: bool, watched: bool, run: Callable[[bool], Any]
    ) -> None:
        """After a pass of `owner`'s loss, which `run` repeats with the same random numbers.

        Its argument says whether to start from the buffers that the pass has left. Those go with
        the changes that it has made, and the ones that it found go with earlier changes.
        """
        latest, read_first = self._latest, self._read_first
        self._latest, self._read_first = {}, {}
        if not (latest or self.kept):
            return
        fresh = {name: x for name, x in latest.items() if name not in self.kept}
        # What is set past the wire, through `__dict__`, may be read so too.
        unseen = (latest.keys() & self._watched.keys()) - read_first.keys()
        was_read = not watched or bool(unseen) or any(read_first.values())
        is_suspect = was_read or not all(map(self._watch, {**fresh, **self.kept}.values()))
        is_due = is_suspect and self._is_due(owner, training, latest)
        if not is_due and (is_suspect or not fresh):
            return
        lost = {**_copied(fresh), **self.kept}
        if is_due:
            try:
                self._try(lost, functools.partial(run, bool(fresh)), functools.partial(run, True))
            except ModelError:
                self._passes.clear()  # so that the next call is refused too
                raise
        # What evaluation caches may come from the weights, and `train()` would clear it.
        if training and not torch_private.transforming():
            self.kept = lost

    def _watch(self, change: Change) -> bool:
        """Whether later passes will show if they read it. A count is not left to the wire."""
        if change.name not in self._watched and not isinstance(change.new, dict | list | int):
            owner = self._tables.owners.get(id(change.holder))
            if owner is not None and can_watch(owner, change.key):
                self._watched[change.name] = owner, change.key
        return change.name in self._watched

    def _is_due(self, owner: object, training: bool, latest: Changes) -> bool:
        """Trials get ever rarer. A new attribute or size brings one on, the first few times."""
        passes = self._passes.setdefault(owner, Counter())
        passes[training] += 1
        news = {(name, x.new if type(x.new) is int else None) for name, x in latest.items()}
        if self._early_trials < _MOST_EARLY_TRIALS and not news <= self._seen:
            self._seen |= news
            self._early_trials += 1
            return True
        return passes[training] in _TRIED_PASSES

    def _try(self, lost: Changes, now: Pass, later: Pass) -> None:
        plain: dict[Pass, Any] = {}

        def left_by(run: Pass, changes: list[Change]) -> Changes | None:
            """What a pass leaves that starts with these changes, or `None` if they matter."""
            if run not in plain:
                plain[run] = self._run(run, [])[0]
            try:
                result, left = self._run(run, changes)
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError | MemoryError):
                    raise
                return None
            # With a generator of its own, or beside a thread that draws, any two runs may differ.
            again = [(plain[run], []), (result, changes)] * 2
            if _alike(result, plain[run]):
                return left
            return None if all(_alike(x, self._run(run, given)[0]) for x, given in again) else left

        if (second := left_by(now, [*lost.values()])) is None:
            raise _would_be_read([x for x in lost if left_by(now, [lost[x]]) is None] or [*lost])
        if not _differing(lost, second):
            return
        if (third := left_by(later, [*second.values()])) is None:
            raise _would_be_read(_differing(lost, second))
        moving = _differing(second, third)
        for answer in (False, True) if moving else ():
            stand_ins = {name: _Unread(answer) for name in moving}
            unread = [x for n in moving for x in self._tables.replacing(third[n], stand_ins[n])]
            if left_by(later, [*third.values(), *unread]) is None:
                raise _would_be_read(moving)
            if not any(x.asked for x in stand_ins.values()):
                return

    def _run(self, run: Pass, changes: Iterable[Change]) -> tuple[Any, Changes]:
        self.on_trial = given = [change._replace(new=_copy(change.new)) for change in changes]
        try:
            return run(), _copied({**{change.name: change for change in given}, **self._latest})
        finally:
            self.on_trial, self._latest = [], {}

    def _may_matter(self, change: Change) -> bool:
        name, _, key, old, new = change
        module = self._modules.get(name.rpartition(".")[0])
        if module is not None and isinstance(key, str) and torch_private.is_derived(module, key):
            return False
        if old is None or old is ABSENT:  # A setting that is filled in on first use is so again.
            return not isinstance(new, _SETTINGS)
        if isinstance(old, _PLAIN) and type(old) is type(new):
            return bool(old != new)
        return not (isinstance(old, Tensor) and old.is_meta)  # from parameters, on every pass

    def _leave_out_metrics(self) -> None:
        """A torchmetrics metric that is called gives the batch's value. `update` only counts."""
        for name, module in self._modules.items():
            if f"{name}._update_count" not in self._latest or not hasattr(module, "metric_state"):
                continue
            if f"{name}._forward_cache" not in self._latest:
                raise ModelError(
                    f"The submodule {name!r} is a torchmetrics metric, which counts in attributes "
                    "that a step does not keep. Return the counts as Loss(..., metrics={'correct': "
                    "Sum(n)}), or the predictions as Concat(rows), and update the metric outside "
                    "the step."
                )
            self._latest = {n: x for n, x in self._latest.items() if x.holder is not vars(module)}


def _would_be_read(names: list[str]) -> ModelError:
    return ModelError(
        f"The forward pass changes the attribute {', '.join(map(repr, names[:5]))}, and a later "
        "pass would read it. A step keeps only what happens to buffers, so that pass would get the "
        "old value. Make it a buffer in __init__, with register_buffer(name, tensor) in its final "
        "shape, or pass it on as Loss.carry. The count of updates is context.updates. If it "
        "changes only on first use, run one forward pass before step.init()."
    )


def _copied(changes: Changes) -> Changes:
    return {name: change._replace(new=_copy(change.new)) for name, change in changes.items()}


def _copy(value: Any) -> Any:
    """One that no pass can change, and that keeps no autograd graph alive."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.detach().clone()
        if _is_record(x):
            twin = copy.copy(x)
            vars(twin).update(_copy(vars(x)))
            return twin
        return copy.copy(x) if isinstance(x, np.ndarray | set | deque) else x

    return pytree.map_leaves(leaf, value)


def _is_record(value: object) -> bool:
    """A user's object, such as a meter. Nothing else can be copied with no harm."""
    if isinstance(value, (*OPAQUE, _Unread)) or callable(value) or not hasattr(value, "__dict__"):
        return False
    fields = pytree.leaves(vars(value))
    return all(isinstance(x, (*_PLAIN, Tensor, np.ndarray, deque)) for x in fields)


def _differing(before: Changes, after: Changes) -> list[str]:
    return [name for name in before if not _alike(before[name].new, after[name].new)]


def _alike(one: Any, other: Any) -> bool:
    """To rounding. Objects that cannot be compared are alike."""
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        with torch_private.outside_transforms():
            a, b = (local_tensor(torch_private.unwrapped(x)).detach() for x in (one, other))
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                return False
            rounding = 1e-5 if a.is_floating_point() or a.is_complex() else 0
            return torch.allclose(a.to_dense(), b.to_dense(), rounding, 0, equal_nan=True)
    if isinstance(one, _PLAIN) or type(one) is not type(other):
        return type(one) is type(other) and bool(one == other or one != one)
    if _is_record(one) and _is_record(other):
        return _alike(vars(one), vars(other))
    ours, theirs = (pytree.children(list(x) if isinstance(x, deque) else x) for x in (one, other))
    if ours is None or theirs is None:
        return True
    return len(ours) == len(theirs) and all(
        _alike(a, b) for (_, a), (_, b) in zip(ours, theirs, strict=True)
    )


class _Unread:
    """Stands for a value that may be only for logging.

    Whatever is computed from it is such a value too, so a pass fails if its loss is. Every branch
    on it goes the way that `answer` says, which shows whether the loss depends on one. After many
    branches the answer turns, or a `while` loop on the value would never end.
    """

    def __init__(self, answer: bool) -> None:
        self._answer, self.asked = answer, 0

    def __bool__(self) -> bool:
        self.asked += 1
        return self._answer != bool(self.asked // 64 % 2)

    def __len__(self) -> int:
        return 2**17 * bool(self)

    def __iter__(self) -> Iterator["_Unread"]:
        yield self

    def __format__(self, _: str) -> str:
        return "?"

    def __array_ufunc__(self, *_: object, out: tuple[object, ...] = (), **__: object) -> "_Unread":
        if not all(isinstance(x, _Unread) for x in out):
            raise TypeError("It would be written into an array.")
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
            raise TypeError("It would be written into a tensor.")
        return next(x for x in pytree.leaves((args, kwargs)) if isinstance(x, cls))

    def _absorb(self, *_: object, **__: object) -> "_Unread":
        return self

    __call__ = __getitem__ = __setitem__ = _absorb
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _absorb
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __or__ = _absorb
    __pow__ = __rpow__ = __neg__ = __abs__ = __round__ = _absorb
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __contains__ = _absorb  # type: ignore[assignment]


_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__set__")
