"""What the laws observe: how two trees differ, and whether anything is compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.compiler.backend import LISTENERS, Event
from stepfn.core import TrainState
from stepfn.core.batch import Shared
from stepfn.errors import StepfnError
from stepfn.tensors import pytree
from stepfn.tensors.flat import unpack
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import full_tensor

Leaves = dict[str, Any]

# By how much of the largest value two roundings of one computation may differ.
_ROUNDING = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class LawError(StepfnError, AssertionError):
    """A broken law. `law` is its name, and `batch` the smallest that was found to break it."""

    law: str
    batch: Any = None


class Broken(Exception):
    """Raised by a law, with what was found and its usual cause."""


class Exempt(Exception):
    """Raised by a law that does not apply, with the reason."""


class Inconclusive(Exempt):
    """Raised where it is the step that a law cannot judge, however other batches come out."""


class Difference(NamedTuple):
    leaf: str
    how: str

    def __str__(self) -> str:
        return f"{self.leaf} {self.how}"


def leaves(name: str, tree: Tree) -> Leaves:
    """A copy of each leaf, under the expression that reaches it."""
    found: Leaves = {}
    if isinstance(tree, TrainState):
        fields = unpack((tree := tree._fetched())._trees())
        if tree.scaler is not None:
            fields["scaler"] = tree.scaler.tensors()
        for field, part in fields.items():
            found |= leaves(f"{name}.{field}", part)
        return found
    for path, leaf in pytree.walk(tree):
        where = pytree.describe(name, path)
        if isinstance(leaf, Shared):
            found |= leaves(where, leaf.value)
        elif isinstance(leaf, Tensor):
            found[where] = devices.fetch(full_tensor(leaf)).detach().to_dense().clone()
        elif isinstance(leaf, int | float | str):
            found[where] = leaf
    return found


def outcome(state: TrainState, metrics: Tree) -> Leaves:
    return {**leaves("state", state), **leaves("metrics", metrics)}


def rounding(*dtypes: torch.dtype) -> float:
    return max(_ROUNDING.get(dtype.to_real(), 0.0) for dtype in dtypes)


def largest(found: Leaves) -> float:
    sizes = [x.nan_to_num(0, 0, 0).abs().max().item() for x in found.values() if _is_real(x)]
    return float(max(sizes, default=0.0))


def differ(
    found: Leaves, wanted: Leaves, tolerance: float = 0.0, scale: float = 0.0
) -> Difference | None:
    """The first difference of more than `tolerance` times the leaf's size, or times `scale`."""
    for name in [*wanted, *found]:
        if name not in found or name not in wanted:
            return Difference(name, "is missing" if name in wanted else "is new")
    for name, expected in wanted.items():
        if how := _how(found[name], expected, tolerance, scale):
            return Difference(name, how)
    return None


def _how(value: Any, expected: Any, tolerance: float, scale: float) -> str | None:
    if not (isinstance(value, Tensor) and isinstance(expected, Tensor)):
        same = type(value) is type(expected) and repr(value) == repr(expected)
        return None if same else f"is {value!r}, not {expected!r}"
    if value.shape != expected.shape or (value.dtype != expected.dtype and not tolerance):
        return f"is {pytree.summary(value)}, not {pytree.summary(expected)}"
    wide = torch.complex128 if value.is_complex() or expected.is_complex() else torch.float64
    a, b = value.cpu().to(wide), expected.cpu().to(wide)
    alike = ~a.isfinite() & ~b.isfinite() if tolerance else a.isnan() & b.isnan()
    gaps = torch.where((a == b) | alike, 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))
    limit = tolerance * max(scale, largest({"": b.abs()})) if _is_real(expected) else 0
    if not gaps.numel() or gaps.max() <= limit:
        return None
    gap, got, wanted = (x.flatten()[gaps.argmax()].item() for x in (gaps, a, b))
    digits = next((n for n in (6, 9) if f"{got:.{n}g}" != f"{wanted:.{n}g}"), 17)
    return f"differs by {gap:.3g} ({got:.{digits}g} against {wanted:.{digits}g})"


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0


@contextmanager
def compilations() -> Iterator[list[str]]:
    """Afterwards the list tells what the block compiled, and why."""
    found: list[str] = []
    events: list[Event] = []
    before = torch_private.graphs_compiled()
    LISTENERS.append(events.append)
    try:
        yield found
    finally:
        LISTENERS.remove(events.append)
    found += [event.what for event in events if event.kind != "fallback"]
    if not found and torch_private.graphs_compiled() > before:
        found.append("torch.compile compiled a graph outside the step")


@contextmanager
def assert_no_compilation() -> Iterator[None]:
    """Fail if a `with` block compiles anything. Warm the step up before it.

    Raises:
        AssertionError: With the cause of each compilation.

    Examples:
        >>> step = sf.compile(sf.make_step(torch.mul, optim.sgd()), "eager")
        >>> with testing.assert_no_compilation():
        ...     _ = step(step.init(torch.ones(())), torch.tensor(2.0))
    """
    with compilations() as found:
        yield
    if found:
        raise AssertionError("The block compiled:\n" + "\n".join(found))
