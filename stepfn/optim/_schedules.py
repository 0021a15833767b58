"""Learning rates as functions of the count of applied updates, which starts at 0."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stepfn.compat import devices
from stepfn.errors import ArgumentError, check_count, check_number
from stepfn.printing import printed_as
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import remembered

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

    __repr__ = printed_as(linear)


@attrs.frozen(repr=False)
class Cosine:
    start: float
    updates: int
    end: float

    def __call__(self, count: Tensor) -> Tensor:
        wave = torch.cos(math.pi * _progress(count, self.updates))
        return self.end + (self.start - self.end) / 2 * (1 + wave)

    __repr__ = printed_as(cosine)


@attrs.frozen(repr=False)
class StepDecay:
    start: float
    every: int
    gamma: float

    def __call__(self, count: Tensor) -> Tensor:
        rate: Tensor = self.start * self.gamma ** _as_float(count // self.every)
        return rate

    __repr__ = printed_as(step_decay)


@attrs.frozen(repr=False, eq=False)
class Warmup:
    lr: Rate
    updates: int

    def __call__(self, count: Tensor) -> Tensor:
        count = torch.as_tensor(count)
        rate = rate_at(self.lr, (count - self.updates).clamp(min=0))
        return rate * _progress(count + 1, max(self.updates, 1))

    __repr__ = printed_as(warmup)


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

    def fault() -> ArgumentError:
        upper = f"at most {at_most}" if at_most < below else f"below {below}"
        return ArgumentError(
            f"The value that {name} gives must be a finite number, at least 0 and {upper}, not "
            f"{float(rate)}."
        )

    rate = lr(count.clone()) if callable(lr) else lr
    dtype = ops.precise(count.device)
    if isinstance(rate, Tensor) and rate.numel() == 1:
        if (value := ops.known(rate)) is None or rate.requires_grad:
            ops.require((rate >= 0) & (rate < below) & (rate <= at_most), fault)
            return devices.send(rate.reshape(()).to(dtype, copy=True), count.device)
        rate = value  # whose copy to a device would wait
    if isinstance(rate, (int, float)):
        if not (0 <= rate < below and rate <= at_most):
            raise fault()
        return ops.number(rate, dtype, count.device)
    raise ArgumentError(
        f"The schedule given as {name} returned {pytree.summary(rate)}, not a scalar."
    )


def from_scheduler(scheduler: LRScheduler, updates: int, *, group: int | None = None) -> Schedule:
    """The rates that a torch or transformers scheduler gives if it steps after each update.

    Args:
        scheduler: A new one, on a new optimizer with the first rate. Neither is changed.
        updates: For how many updates its rates are taken. After those, the last one holds.
        group: The index of a parameter group, if the optimizer's groups differ in their rates.

    Raises:
        ArgumentError: For a scheduler that needs a metric, or that cycles the momentum too.

    Examples:
        >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        >>> schedule = optim.from_scheduler(torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), 5)
        >>> [float(schedule(torch.tensor(count))) for count in range(7)]
        [1.0, 1.0, 0.5, 0.5, 0.25, 0.25, 0.25]
    """
    _check(scheduler)
    check_count("updates", updates)
    groups = scheduler.optimizer.param_groups
    if group is not None and group not in range(len(groups)):
        raise ArgumentError(f"group must be an index below {len(groups)}, not {group!r}.")
    settings: list[dict[str, Any]] = [
        {**copy.deepcopy({**own, "params": None}), "params": []} for own in groups
    ]
    stand_in = torch.optim.Optimizer(settings, {})
    twin, rates = copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in}), []
    momenta = _momenta(stand_in)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # which never comes
        for count in range(updates):
            if count:
                twin.step()
            rates.append([float(own["lr"]) for own in stand_in.param_groups])
            if _momenta(stand_in) != momenta:
                raise ArgumentError(
                    f"This {type(scheduler).__name__} changes the momentum too, which a schedule "
                    "cannot. Make it with cycle_momentum=False."
                )
    if group is None and any(len(set(row)) > 1 for row in rates):
        raise ArgumentError(
            "The scheduler's parameter groups differ in their rates. Choose one with group=, for "
            "each optimizer of optim.groups()."
        )
    table = torch.tensor([row[group or 0] for row in rates], dtype=torch.float64, device="cpu")
    return Table(type(scheduler).__name__, {devices.HOST: table})


def _check(scheduler: object) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ArgumentError(
            "ReduceLROnPlateau needs a metric. Give fit() a loop.Validation(..., lr_patience=n)."
        )
    if not isinstance(scheduler, LRScheduler):
        raise ArgumentError(f"scheduler must be a torch LRScheduler, not {scheduler!r}.")
    if _has_stepped(scheduler):
        raise ArgumentError(
            "The scheduler has stepped already. Make a new one on a new optimizer, since the old "
            "one's rate has changed. A schedule starts at update 0; transfer() carries the count."
        )


def _has_stepped(scheduler: LRScheduler) -> bool:
    """One that is made of others may keep no count of its own."""
    parts = [x for x in pytree.leaves(vars(scheduler)) if isinstance(x, LRScheduler)]
    return getattr(scheduler, "last_epoch", 0) > 0 or any(map(_has_stepped, parts))


def _momenta(optimizer: torch.optim.Optimizer) -> list[object]:
    return [(own.get("momentum"), own.get("betas")) for own in optimizer.param_groups]


@attrs.frozen(repr=False, eq=False)
class Table:
    name: str
    rates: dict[torch.device, Tensor]

    def __call__(self, count: Tensor) -> Tensor:
        count = torch.as_tensor(count)
        device, table = count.device, self.rates[devices.HOST]
        rates = remembered(
            self.rates, device, lambda: devices.send(table.to(ops.precise(device)), device)
        )
        return rates.index_select(0, count.clamp(max=len(rates) - 1).view(1))[0]

    def __repr__(self) -> str:
        return f"from_scheduler({self.name}, {len(self.rates[devices.HOST])})"
