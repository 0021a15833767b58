"""Logits as a recipe: a linear layer's operands, and what has been done to its output since."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.compat import devices
from stepfn.tensors import pytree
from stepfn.tensors.pytree import Tree


@attrs.frozen(eq=False)
class ByRow:
    """An argument with a row for each token. A bare tensor is the same for all tokens."""

    tensor: Tensor


@attrs.frozen(eq=False)
class Deferred:
    """A call whose result for a token depends on that token alone. `F.linear` is a head.

    Its arguments may be deferred too. Whatever selects or reshapes tokens is done to the `ByRow`
    tensors at the ends of that tree, such as the head's input.
    """

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype
    classes: int
    requires_grad: bool
    transposed: bool = False  # to (examples, classes, positions), as cross_entropy wants them

    @staticmethod
    def head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "Deferred":
        trained = any(x.requires_grad for x in (hidden, weight, bias) if x is not None)
        args = ByRow(hidden), weight, bias
        return Deferred(F.linear, args, {}, weight.dtype, weight.shape[0], trained)

    @property
    def hidden(self) -> Tensor:
        """The input of one of its heads, which tells the device and the tokens."""
        if self.function is F.linear:
            return self.args[0].tensor  # type: ignore[no-any-return]
        return deferred_in((self.args, self.kwargs))[0].hidden

    @property
    def tokens(self) -> torch.Size:
        return self.hidden.shape[:-1]

    @property
    def shape(self) -> tuple[int, ...]:
        tokens = self.tokens
        return (tokens[0], self.classes, tokens[1]) if self.transposed else (*tokens, self.classes)

    def with_rows(self, change: Callable[[Tensor], Tensor], done: Any = None) -> "Deferred":
        """`done` has the nodes that are changed already, so that one node stays one."""
        done = {} if done is None else done

        def changed(x: Any) -> Any:
            if isinstance(x, ByRow):
                return ByRow(change(x.tensor))
            return x.with_rows(change, done) if isinstance(x, Deferred) else x

        if self not in done:
            args, kwargs = pytree.map_leaves(changed, (self.args, self.kwargs))
            done[self] = attrs.evolve(self, args=args, kwargs=kwargs)
        return done[self]  # type: ignore[no-any-return]

    def detached(self) -> "Deferred":
        if not self.requires_grad:
            return self
        form = self.dtype, self.classes, False, self.transposed
        return Deferred(Tensor.detach, (self,), {}, *form)


def constant(x: Any) -> Any:
    """A tracer's symbol as its number, for a program, which outlives the trace."""
    return (
        int(x) if isinstance(x, torch.SymInt) else float(x) if isinstance(x, torch.SymFloat) else x
    )


def deferred_in(tree: Tree) -> list[Deferred]:
    return [x for x in pytree.leaves(tree) if isinstance(x, Deferred)]


@attrs.frozen
class _Slot:
    """Where a program finds a value: among its `tensors`, its heads' `logits` or its `steps`."""

    table: str
    index: int


class Head(NamedTuple):
    """Places among a program's tensors."""

    hidden: int
    weight: int
    bias: int | None


class Program:
    """`function(*args, **kwargs)` for any rows of the tokens.

    It holds no tensor. They are handed in as a list, so that autograd and a compiler see them all.
    """

    def __init__(self, function: Callable[..., Tree], device: torch.device) -> None:
        self._function = function
        self.heads: list[Head] = []
        self.by_row: list[bool] = []  # for each tensor
        self.read: set[int] = set()  # the tensors that go anywhere but into a head
        self.steps: list[tuple[Any, Tree, torch.dtype]] = []
        self.has_fp16 = False
        self._arguments: Tree = None
        self._autocast = devices.autocast_as_now(device)

    @staticmethod
    def of(logits: Deferred, dims: int = 1) -> tuple["Program", list[Tensor]]:
        """One that gives the logits themselves, and its tensors."""
        program = Program(lambda x: x, logits.hidden.device)
        return program, program.take([logits], {}, dims)

    def take(self, args: Sequence[Any], kwargs: dict[str, Any], dims: int) -> list[Tensor]:
        """Note the call's arguments, and return its tensors, with `dims` dimensions made one."""
        tensors: list[Tensor] = []
        self._arguments = self._slots((tuple(args), kwargs), tensors, {})
        # An inference tensor, such as a teacher's, could not be saved for the backward pass.
        tensors = [
            x.clone() if x.is_inference() and torch.is_grad_enabled() else x for x in tensors
        ]
        pairs = zip(tensors, self.by_row, strict=True)
        return [x.flatten(0, dims - 1) if by_row else x for x, by_row in pairs]

    def _slots(self, tree: Tree, tensors: list[Tensor], seen: dict[Any, Any]) -> Tree:
        def place(x: Tensor | ByRow) -> int:
            tensor = x.tensor if isinstance(x, ByRow) else x
            if (key := (id(tensor), tensor is x)) not in seen:
                seen[key] = len(tensors)
                tensors.append(tensor)
                self.by_row.append(tensor is not x)
            return int(seen[key])

        def slot(x: Any) -> Any:
            if isinstance(x, Tensor | ByRow):
                self.read.add(index := place(x))
                return _Slot("tensors", index)
            if not isinstance(x, Deferred) or x in seen:
                return seen[x] if isinstance(x, Deferred) else x
            self.has_fp16 |= x.dtype == torch.float16
            if x.function is F.linear:
                self.heads.append(Head._make(y if y is None else place(y) for y in x.args))
                return seen.setdefault(x, _Slot("logits", len(self.heads) - 1))
            self.steps.append((x.function, self._slots((x.args, x.kwargs), tensors, seen), x.dtype))
            return seen.setdefault(x, _Slot("steps", len(self.steps) - 1))

        return pytree.map_leaves(slot, tree)

    def __call__(self, logits: Sequence[Tensor], tensors: Sequence[Any]) -> Tree:
        """On some rows of each head's output, and the same rows of the tensors that have rows."""
        tables: dict[str, Any] = {"logits": logits, "tensors": tensors, "steps": []}

        def filled(arguments: Tree, dtype: torch.dtype | None = None) -> Any:
            def value(x: Any) -> Any:
                if not isinstance(x, _Slot):
                    return x
                found = tables[x.table][x.index]
                # That does what autocast and type promotion did when the call was made.
                return found if dtype is None or x.table == "tensors" else found.to(dtype)

            return pytree.map_leaves(value, arguments)

        for function, arguments, dtype in self.steps:
            args, kwargs = filled(arguments, dtype)
            tables["steps"].append(function(*args, **kwargs))
        args, kwargs = filled(self._arguments)
        with self._autocast():
            return self._function(*args, **kwargs)

    def outline(self) -> Hashable:
        """What it calls, which is the same from step to step."""
        inside = [cell.cell_contents for cell in getattr(self._function, "__closure__", None) or ()]
        functions = self._function, *filter(callable, inside), *[step[0] for step in self.steps]
        return tuple(getattr(x, "__code__", x) for x in functions)

    def operands(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Those of each head."""
        return [[i if i is None else tensors[i] for i in head] for head in self.heads]

    def on_all(self, tensors: Sequence[Tensor]) -> Tree:
        return self([F.linear(*x) for x in self.operands(tensors)], tensors)

    def gradients(
        self, tensors: Sequence[Tensor], upstream: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """By plain autograd on all the logits, so that they can be differentiated again."""
        twice = torch.is_grad_enabled()
        with torch.enable_grad(), devices.no_autocast(tensors[0].device):
            own = [x.view_as(x) for x in tensors]
            return slopes_of(pytree.tensors(self.on_all(own)), own, upstream, twice)


def slopes_of(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor | None],
    upstream: Sequence[Tensor | None],
    twice: bool = False,
) -> list[Tensor | None]:
    """`torch.autograd.grad`, with `None` for whatever takes no part."""
    pairs = zip(outputs, upstream, strict=True)
    roots = [(x, slope) for x, slope in pairs if slope is not None and x.requires_grad]
    live = {i: x for i, x in enumerate(inputs) if x is not None and x.requires_grad}
    if not (roots and live):
        return [None] * len(inputs)
    ends, slopes = zip(*roots, strict=True)
    # A device's own thread may hold on to the results until the next slice has made its own.
    with torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(
            ends, [*live.values()], slopes, allow_unused=True, create_graph=twice
        )
    by_place = dict(zip(live, found, strict=True))
    return [by_place.get(index) for index in range(len(inputs))]
