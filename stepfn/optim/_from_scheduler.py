"""`from_scheduler`: the rates of a torch scheduler as a schedule."""

import copy
import warnings
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stepfn.compat import devices, torch_private
from stepfn.errors import ArgumentError, check_count
from stepfn.optim._schedules import Schedule
from stepfn.tensors import ops, pytree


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
        if (rates := self.rates.get(count.device)) is None:
            rates = devices.send(
                self.rates[devices.HOST].to(ops.precise(count.device)), count.device
            )
            if not torch_private.tracing():
                self.rates[count.device] = rates
        return rates.index_select(0, count.clamp(max=len(rates) - 1).view(1))[0]

    def __repr__(self) -> str:
        return f"from_scheduler({self.name}, {len(self.rates[devices.HOST])})"
