"""Loss scaling for fp16."""

import attrs
import torch
from torch import Tensor

from stepfn.compat import records, torch_private
from stepfn.errors import CONVERT, ArgumentError, StateError, check_count, check_number


@attrs.frozen
class DynamicScale:
    """A loss scale that shrinks on overflow, and grows after a run of clean steps.

    The defaults are the rule of `torch.amp.GradScaler`, with a floor.

    Args:
        init_scale: The first scale.
        growth_interval: The clean steps in a row after which it grows.
        hysteresis: The overflows after which it shrinks. This budget refills when it grows.
        min_scale: The floor. By default 1, or `init_scale` if that is less.
        growth_factor: By how much it grows.
        backoff_factor: By how much it shrinks.

    Examples:
        >>> grads = sf.precision(sf.grad(torch.mul), "fp16", sf.DynamicScale(init_scale=128))
        >>> grads.init(torch.zeros(())).scaler.scale.item()
        128.0
    """

    init_scale: float = 2.0**16
    growth_interval: int = 2000
    hysteresis: int = 1
    min_scale: float = attrs.Factory(lambda self: _default_floor(self.init_scale), takes_self=True)
    growth_factor: float = attrs.field(default=2.0, kw_only=True)
    backoff_factor: float = attrs.field(default=0.5, kw_only=True)

    def __attrs_post_init__(self) -> None:
        largest = torch.finfo(torch.float32).max
        check_number("init_scale", self.init_scale, above=0, below=largest)
        check_count("growth_interval", self.growth_interval)
        check_count("hysteresis", self.hysteresis)
        check_number("min_scale", self.min_scale, above=0)
        check_number("growth_factor", self.growth_factor, above=0)
        check_number("backoff_factor", self.backoff_factor, above=0, below=1)
        if self.growth_factor < 1:
            raise ArgumentError(f"growth_factor must be at least 1, not {self.growth_factor}.")
        if self.min_scale > self.init_scale:
            raise ArgumentError(
                f"min_scale ({self.min_scale}) must not exceed init_scale ({self.init_scale})."
            )


def _default_floor(init_scale: float) -> float:
    check_number("init_scale", init_scale, above=0)
    return min(1.0, init_scale)


def fixed_scale(scale: float) -> DynamicScale:
    check_number("loss_scale", scale, above=0)
    return DynamicScale(scale, min_scale=scale, growth_factor=1.0)


def is_fixed(rule: DynamicScale) -> bool:
    return rule.growth_factor == 1 and rule.min_scale == rule.init_scale


@attrs.frozen(init=False, eq=False)
class Scaler:
    """A rule and where it stands. `scale` is the value in force."""

    rule: DynamicScale
    scale: Tensor
    clean_steps: Tensor
    budget: Tensor

    def __init__(
        self, rule: DynamicScale, scale: Tensor, clean_steps: Tensor, budget: Tensor
    ) -> None:
        records.fill(self, rule=rule, scale=scale, clean_steps=clean_steps, budget=budget)

    def tensors(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "clean_steps": self.clean_steps, "budget": self.budget}


torch_private.register_pytree(
    Scaler,
    lambda scaler: (scaler.tensors(), scaler.rule),
    lambda children, rule: Scaler(rule, **children),
)


def new_scaler(rule: DynamicScale, device: torch.device) -> Scaler:
    return Scaler(
        rule,
        scale=torch.full((), rule.init_scale, dtype=torch.float32, device=device),
        clean_steps=torch.zeros((), dtype=torch.int64, device=device),
        budget=torch.full((), rule.hysteresis, dtype=torch.int64, device=device),
    )


def check_scaler(scaler: Scaler | None, wanted: DynamicScale | None) -> None:
    rule = None if scaler is None else scaler.rule
    if rule is not wanted and rule != wanted:
        raise StateError(
            f"state.scaler follows {rule}, but this step's loss scale is {wanted}: the state is "
            f"from another step. {CONVERT}"
        )


def adjust_scale(scaler: Scaler, clean: Tensor, overflow: Tensor) -> Scaler:
    """The scaler after a step. One without data is neither clean nor an overflow."""
    rule, scale = scaler.rule, scaler.scale
    clean_steps = torch.where(overflow, 0, scaler.clean_steps + clean)
    budget = (scaler.budget - overflow.long()).clamp(min=0)
    grow = clean_steps >= rule.growth_interval
    larger, smaller = scale * rule.growth_factor, scale * rule.backoff_factor
    scale = torch.where(grow & larger.isfinite(), larger, scale)
    scale = torch.where(overflow & (budget == 0), smaller.clamp(min=rule.min_scale), scale)
    return Scaler(
        rule, scale, torch.where(grow, 0, clean_steps), torch.where(grow, rule.hysteresis, budget)
    )
