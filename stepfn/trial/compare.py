"""Whether two ways to compute something differ by more than rounding and chance.

Most agree at once. Where a tensor does not, both ways run again with another seed, and with inputs
that are moved by a rounding error. Whatever that changes is noise, as Adam's update of a bias
before a BatchNorm is. A difference counts only if it stands out from the noise every time.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch

from stepfn.compat import devices
from stepfn.errors import RankError
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.flat import FlatTree, LooseTree, storage
from stepfn.tensors.pytree import Tree
from stepfn.trial.sandbox import CannotCompare, Sandbox
from stepfn.trial.summary import Name, Sketch, Summary, norm

_ATTEMPTS = 8
# By the narrowest dtype: the share of a tensor's norm that passes at once, that of a nudge, and
# what passes with sharded parameters. In fp32, GPT-2's gradient can be off by 1e-3, through sums
# over its vocabulary. That error changes with the scale of the loss, and not with a nudge.
_PRECISIONS = {
    torch.bfloat16: (3e-2, 2**-8, 3e-1),
    torch.float16: (5e-3, 2**-10, 5e-2),
    torch.float32: (1e-3, 1e-5, 1e-3),
    torch.float64: (1e-8, 1e-9, 1e-7),
}

_suspended = ContextVar("suspended", default=False)
_running = ContextVar("running", default=False)


class Attempt(NamedTuple):
    """How one run of each way differs from the call that is on trial."""

    seed: int  # which is added to the state's
    nudge: float
    number: int

    def nudged(self, tree: Tree) -> Tree:
        """Zeros move too: at LoRA's start no other parameter would change a rounding."""
        if not self.nudge:
            return tree
        is_loose = isinstance(tree, LooseTree)  # whose buffers are copies already
        moved = ops.map(lambda x: x if is_loose else x.detach().clone(), tree)
        generator = torch.Generator().manual_seed(self.number)
        size = sum(x.abs().mean().item() for x in storage(moved)) or 1.0
        for leaf in [x for own in pytree.leaves(moved) for x in _leaves(own)]:
            signs = torch.randn(leaf.shape[-1:], generator=generator, device="cpu")
            leaf.addcmul_(leaf.abs().add_(size), signs.to(leaf), value=self.nudge)
        return moved


def _leaves(node: Tree) -> list[torch.Tensor]:
    return node.leaves() if isinstance(node, FlatTree) else [node]


Way = Callable[[Attempt], Summary]


class Verdict(NamedTuple):
    differing: Mapping[str, str] = {}  # by each tensor's name, how much
    obstacle: str | None = None  # why the two could not be compared
    degenerate: bool = False  # whether a later trial may show more

    def __str__(self) -> str:
        if not self.differing:
            return self.obstacle or "nothing differs"
        (first, how), *others = self.differing.items()
        names = [name for name, _ in others[:2]] + [f"{len(others) - 2} more"] * (len(others) > 2)
        also = f", as {'do' if len(others) > 1 else 'does'} {', '.join(names)}" if others else ""
        return f"{first} differs by {how}{also}"


def compare(
    plain: Way, shortcut: Way, sandbox: Sandbox, device: torch.device, reseed: bool = True
) -> Verdict:
    """`plain` must run in the sandbox. Without `reseed`, what differs by chance differs too."""
    wanted: list[Summary] = []
    found: list[Summary] = []
    suspects: Iterable[Name] = ()
    for number in range(_ATTEMPTS):
        # A nudge copies the parameters, which dropout alone gives no cause for.
        nudge = _precision(sandbox, device)[1] if number > (reseed and sandbox.has_drawn) else 0.0
        attempt = Attempt(1 + number * reseed, nudge, number)
        for way, runs in (plain, wanted), (shortcut, found):
            try:
                runs.append(_run(way, attempt, sandbox, device))
            except CannotCompare as error:
                return Verdict(obstacle=str(error))
            # Whether fp16 overflows is a matter of rounding.
            if runs[-1].void and (way is plain or torch.float16 in sandbox.dtypes):
                return Verdict(obstacle="the result is empty or not finite", degenerate=True)
        if not number:
            # A graph may report more metrics: it computes a part of a step even if that is idle.
            more = [x for x in found[0].sketches if x[0] != "metrics"]
            suspects = dict.fromkeys([*wanted[0].sketches, *more])
            room = _room(wanted[0], _precision(sandbox, device)[0])
        suspects = [x for x in suspects if _is_apart(_of(found, x), _of(wanted, x), room(x))]
        if not suspects:
            break
    pairs = {"".join(x): _of([found[0], wanted[0]], x) for x in suspects}
    differing = {x: f"{norm(a - b):.3g} (its norm is {norm(b):.3g})" for x, (a, b) in pairs.items()}
    return Verdict(differing, degenerate=wanted[0].degenerate or found[0].degenerate)


def _run(way: Way, attempt: Attempt, sandbox: Sandbox, device: torch.device) -> Summary:
    """An error of the loss's own is for the real call to raise, if it has that error too."""
    with prng.LOCK, _setting(_running), devices.no_autocast(device):
        try:
            with prng.host_generators(attempt.seed), prng.device_generator(device, attempt.seed):
                return way(attempt)
        except (CannotCompare, RankError, Warning):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        finally:
            sandbox.restore()
    raise CannotCompare(f"the trial fails with {cause}")


def suspended() -> AbstractContextManager[None]:
    """No trial of a bare loss or of a graph starts in this block."""
    return _setting(_suspended)


def is_running() -> bool:
    return _running.get()


def is_suspended() -> bool:
    return _suspended.get() or _running.get()


@contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def _precision(sandbox: Sandbox, device: torch.device) -> tuple[float, float]:
    dtypes = {dtype.to_real() for dtype in sandbox.dtypes}
    if device.type != "cpu" and sandbox.may_use_tf32:  # which has the digits of fp16
        dtypes.add(torch.float16)
    narrowest = next((x for x in _PRECISIONS if x in dtypes), torch.float32)
    tolerance, nudge, sharded = _PRECISIONS[narrowest]
    # Parameters that lie on other ranks cannot be nudged, so their noise stays unknown.
    return (sharded, 0.0) if sandbox.sharded else (tolerance, nudge)


def _room(wanted: Summary, tolerance: float) -> Callable[[Name], float]:
    """A tensor that is tiny beside the others of its group is mostly their rounding."""
    sizes = {name: np.nan_to_num(norm(x), posinf=0) for name, x in wanted.sketches.items()}
    floors = {"metrics": 100.0}  # whose units are unknown
    for (group, _), size in sizes.items():
        floors[group] = max(floors.get(group, 0), size)

    def room(name: Name) -> float:
        size = sizes.get(name, 0) + floors.get(name[0], 0) / 100
        return float(tolerance * size + np.nan_to_num(wanted.rounding.get(name, 0)))

    return room


def _of(runs: list[Summary], name: Name) -> list[Sketch]:
    """A gradient that a run lacks is zero."""
    return [run.sketches.get(name, np.zeros(1)) for run in runs]


def _is_apart(found: list[Sketch], wanted: list[Sketch], room: float) -> bool:
    found_sizes, wanted_sizes = ([norm(x) for x in runs] for runs in (found, wanted))
    if not np.isfinite(wanted_sizes).all():
        return False
    if not np.isfinite(found_sizes).all():
        return not np.isfinite(found_sizes).any()
    gap = min(norm(a - b) for a in found for b in wanted)
    pairs = [*itertools.combinations(found, 2), *itertools.combinations(wanted, 2)]
    noise = max((norm(a - b) for a, b in pairs), default=0.0)
    # Under dropout the noise is as large as the gradient, but leaves its norm about the same.
    low, high = sorted([found_sizes, wanted_sizes], key=max)
    return gap > 3 * noise + room or min(high) > 1.5 * max(low) + room


_MOST_RETRIES, _MOST_NEWS = 4, 16


class Schedule:
    """When a shortcut is tried: at once, and then after each of these many steps."""

    def __init__(self, waits: Iterable[int] = (16, 256, 4096, 65536)) -> None:
        self._waits = list(waits)
        self._last, self.wait = 0, 0.0
        self._retries = 0
        self._seen: set[Hashable] = set()

    def is_due(self, step: int, signs: Iterable[Hashable] = ()) -> bool:
        """A sign that no trial has seen brings one on, the first few times."""
        is_new = bool(signs) and len(self._seen) < _MOST_NEWS and not self._seen.issuperset(signs)
        return is_new or abs(step - self._last) >= self.wait

    def note(self, step: int, verdict: Verdict, signs: Iterable[Hashable] = ()) -> None:
        """First steps are often degenerate, so that such a trial is soon repeated."""
        self._seen.update(signs)
        if self.wait and abs(step - self._last) < self.wait:  # It was brought on.
            return
        self._last = step
        if verdict.degenerate and self._retries < (_MOST_RETRIES if verdict.obstacle else 2):
            self.wait, self._retries = 2**self._retries, self._retries + 1
        else:
            self.wait = self._waits.pop(0) if self._waits else math.inf


class Shortcut:
    """One that is given up for good if a trial refuses it, on all ranks."""

    def __init__(self, name: str, tell: Callable[[str], None]) -> None:
        self.name, self._tell = name, tell
        self.refusal: str | None = None
        self._is_news = False

    def refuse(self, reason: str) -> None:
        self.refusal, self._is_news = reason, True
        self._tell(reason)

    def offer(self) -> object:
        """What the other ranks should hear, if anything."""
        is_news, self._is_news = self._is_news, False
        return self.refusal if is_news else None

    def hear(self, rank: int, offer: object) -> None:
        if self.refusal is None:
            self.refusal = f"{offer}, on rank {rank}"
            self._tell(self.refusal)
