"""Learning rates as functions of the count of applied updates, which starts at 0."""

import math
from collections.abc import Callable
from typing import TypeAlias

import attrs
import torch
from torch import Tensor

from stepfn.compat import devices
from stepfn.errors import ArgumentError, check_count, check_number
from stepfn.printing import call_repr
from stepfn.tensors import ops, pytree, trace

Schedule: TypeAlias = Callable[[Tensor], Tensor | float]
"""A function from the count of applied updates, which is a tensor that starts at 0, to a value."""

Rate: TypeAlias = float | Tensor | Schedule


def linear(start: float, end: float, updates: int) -> Schedule:
    """A schedule along a straight line, as `LinearLR` gives, which then stays at `end`.

    Args:
        start: The first rate.
        end: The last rate.
        updates: After how many updates it reaches `end`.

    Examples:
        >>> [float(optim.linear(1.0, 0.0, updates=2)(torch.tensor(count))) for count in range(4)]
        [1.0, 0.5, 0.0, 0.0]
    """
    check_number("start", start)
    check_number("end", end)
    check_count("updates", updates)
    return Linear(start, end, updates)


def cosine(start: float, updates: int, end: float = 0.0) -> Schedule:
    """A schedule along half a cosine wave, as `CosineAnnealingLR` gives, which then stays at `end`.

    Args:
        start: The first rate.
        updates: After how many updates it reaches `end`.
        end: The last rate.

    Examples:
        >>> [float(optim.cosine(1.0, updates=2)(torch.tensor(count))) for count in range(4)]
        [1.0, 0.5, 0.0, 0.0]
    """
    check_number("start", start)
    check_number("end", end)
    check_count("updates", updates)
    return Cosine(start, updates, end)


def step_decay(start: float, every: int, gamma: float = 0.1) -> Schedule:
    """A schedule that falls in stairs, as `StepLR` does.

    Args:
        start: The first rate.
        every: The updates on each stair.
        gamma: The factor from one stair to the next.

    Examples:
        >>> [float(optim.step_decay(1.0, 2, gamma=0.5)(torch.tensor(count))) for count in range(4)]
        [1.0, 1.0, 0.5, 0.5]
    """
    check_number("start", start)
    check_count("every", every)
    check_number("gamma", gamma)
    return StepDecay(start, every, gamma)


def warmup(lr: Rate, updates: int) -> Schedule:
    """A schedule that climbs in equal steps to the first value of `lr`, and then follows `lr`.

    Args:
        lr: A number, or a schedule, which starts from its own beginning after the climb.
        updates: The length of the climb.

    Examples:
        >>> schedule = optim.warmup(optim.linear(1.0, 0.0, updates=2), updates=4)
        >>> [float(schedule(torch.tensor(count))) for count in range(7)]
        [0.25, 0.5, 0.75, 1.0, 1.0, 0.5, 0.0]
    """
    check_rate("lr", lr)
    check_count("updates", updates, least=0)
    return Warmup(lr, updates)


@attrs.frozen(repr=False)
class Linear:
    start: float
    end: float
    updates: int

    def __call__(self, count: Tensor) -> Tensor:
        done = _progress(count, self.updates)
        return self.start * (1 - done) + self.end * done

    def __repr__(self) -> str:
        return call_repr(linear, self)


@attrs.frozen(repr=False)
class Cosine:
    start: float
    updates: int
    end: float

    def __call__(self, count: Tensor) -> Tensor:
        wave = torch.cos(math.pi * _progress(count, self.updates))
        return self.end + (self.start - self.end) / 2 * (1 + wave)

    def __repr__(self) -> str:
        return call_repr(cosine, self)


@attrs.frozen(repr=False)
class StepDecay:
    start: float
    every: int
    gamma: float

    def __call__(self, count: Tensor) -> Tensor:
        rate: Tensor = self.start * self.gamma ** _as_float(count // self.every)
        return rate

    def __repr__(self) -> str:
        return call_repr(step_decay, self)


@attrs.frozen(repr=False, eq=False)
class Warmup:
    lr: Rate
    updates: int

    def __call__(self, count: Tensor) -> Tensor:
        count = torch.as_tensor(count)
        rate = rate_at(self.lr, (count - self.updates).clamp(min=0))
        return rate * _progress(count + 1, max(self.updates, 1))

    def __repr__(self) -> str:
        return call_repr(warmup, self)


def _as_float(count: Tensor) -> Tensor:
    count = torch.as_tensor(count)
    return count.to(ops.precise(count.device))


def _progress(count: Tensor, updates: int) -> Tensor:
    return (_as_float(count) / updates).clamp(max=1)


def check_rate(name: str, lr: object) -> None:
    if isinstance(lr, torch.optim.lr_scheduler.LRScheduler):
        raise ArgumentError(
            f"{name} is a {type(lr).__name__}, which belongs to a torch optimizer. Take its rates: "
            f"{name}=optim.from_scheduler(scheduler, updates=max_updates)."
        )
    if not callable(lr) and not (isinstance(lr, Tensor) and lr.numel() == 1):
        check_number(name, lr)


def rate_at(
    lr: Rate, count: Tensor, name: str = "lr", below: float = math.inf, at_most: float = math.inf
) -> Tensor:
    """The rate for this update, as a new scalar tensor beside `count`."""

    def check(value: float) -> None:
        check_number(f"The value that {name} gives", value, below=below)
        if value > at_most:
            raise ArgumentError(f"The value that {name} gives must be at most {at_most}: {value}.")

    rate = lr(count.clone()) if callable(lr) else lr
    dtype = ops.precise(count.device)
    if isinstance(rate, Tensor) and rate.numel() == 1:
        if ops.readable(rate):
            check(rate.item())
            if count.device != rate.device and not rate.requires_grad:  # A copy would wait.
                return ops.number(rate.item(), dtype, count.device)
        trace.require(lambda: (rate >= 0) & (rate < below) & (rate <= at_most))
        return devices.send(rate.reshape(()).to(dtype, copy=True), count.device)
    if isinstance(rate, (int, float)):
        if callable(lr) and (trace.current() or not torch.compiler.is_compiling()):
            check(rate)
        return ops.number(rate, dtype, count.device)
    raise ArgumentError(
        f"The schedule given as {name} returned {pytree.summary(rate)}, not a scalar."
    )
