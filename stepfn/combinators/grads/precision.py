"""`precision`: autocast, and the loss scale that fp16 needs."""

import attrs
import torch

from stepfn.core import Batch, GradFn, Grads, Rules, TrainState, Traits
from stepfn.core.loss_scale import DynamicScale, check_scaler, fixed_scale, is_fixed, new_scaler
from stepfn.errors import ArgumentError

POLICIES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_USUAL_SCALES = {"fp16": DynamicScale()}


def precision(grads: GradFn, policy: str, loss_scale: DynamicScale | float | None = None) -> GradFn:
    """Run the forward pass under `torch.autocast`, with a loss scale as in `GradScaler`.

    The weights keep their dtype, and the gradients come out unscaled.

    Args:
        grads: The gradient function.
        policy: `"fp32"` (no autocast), `"bf16"` or `"fp16"`.
        loss_scale: A `DynamicScale`, or a number for a fixed scale. `"fp16"` has `DynamicScale()`
            by default.

    Raises:
        CompositionError: From `init`, for a dynamic scale in a step without `skip_nonfinite`.

    Examples:
        >>> grads = sf.precision(sf.grad(lambda model, x: model(x).sum()), "bf16")
        >>> grads(grads.init(nn.Linear(2, 1)), torch.ones(1, 2)).mean()["weight"]
        tensor([[1., 1.]])
    """
    if not isinstance(policy, str) or policy not in POLICIES:
        raise ArgumentError(
            f"The precision policy must be 'fp32', 'bf16' or 'fp16', not {policy!r}."
        )
    if loss_scale is None:
        return Precision(grads, policy)
    rule = loss_scale if isinstance(loss_scale, DynamicScale) else fixed_scale(loss_scale)
    return Precision(grads, policy, loss_scale=rule)


@attrs.frozen
class Precision(GradFn):
    inner: GradFn
    policy: str
    loss_scale: DynamicScale | None = attrs.field(
        kw_only=True,
        default=attrs.Factory(lambda self: _USUAL_SCALES.get(self.policy), takes_self=True),
        repr=lambda rule: str(rule.init_scale if rule and is_fixed(rule) else rule),
    )

    _rules = Rules("precision", once="the inner one would win.\nKeep one.")

    @property
    def _traits(self) -> Traits:
        return Traits(loss_scale=self.loss_scale)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        if self.loss_scale is not None and state.training:
            check_scaler(state.scaler, self.loss_scale)
        autocast = POLICIES[self.policy]
        return self.inner(state if autocast is None else state._within(autocast=autocast), batch)

    def init_slots(self, state: TrainState) -> TrainState:
        return state._evolve(scaler=self.loss_scale and new_scaler(self.loss_scale, state.device))
