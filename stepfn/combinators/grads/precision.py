"""`precision`: autocast, and the loss scale that fp16 needs."""

import attrs
import torch

from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, GradFn, forbid, require_grad_fn
from stepfn.core.loss_scale import DynamicScale, fixed_scale, is_fixed, new_scaler
from stepfn.core.state import TrainState
from stepfn.errors import ArgumentError

_POLICIES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def precision(grads: GradFn, policy: str, loss_scale: DynamicScale | float | None = None) -> GradFn:
    """Run the forward pass under autocast: `"fp32"` (none), `"bf16"` or `"fp16"`.

    The weights keep their dtype. `"fp16"` has a `DynamicScale()` unless given another, and then
    needs `skip_nonfinite`. A number is a fixed scale.
    """
    require_grad_fn(
        grads, "precision", "Move it inside: optimize(precision(grads, ...), optimizer)."
    )
    forbid(grads, "precision", "precision() stands twice, and the inner one would win.\nKeep one.")
    if not isinstance(policy, str) or policy not in _POLICIES:
        raise ArgumentError(
            f"The precision policy must be 'fp32', 'bf16' or 'fp16', not {policy!r}."
        )
    if loss_scale is None:
        return Precision(grads, policy, DynamicScale() if policy == "fp16" else None)
    rule = loss_scale if isinstance(loss_scale, DynamicScale) else fixed_scale(loss_scale)
    return Precision(grads, policy, rule)


@attrs.frozen(repr=False, eq=False)
class Precision(GradFn):
    inner: GradFn
    policy: str
    loss_scale: DynamicScale | None

    _name = "precision"

    def _run(self, state: TrainState, batch: Batch) -> Grads:
        autocast = _POLICIES[self.policy]
        if autocast is not None or self.loss_scale is not None:
            state = state.within(autocast=autocast, loss_scale=self.loss_scale)
        return self.inner(state, batch)

    def _setup(self, state: TrainState) -> TrainState:
        if self.loss_scale is not None:
            state = state.evolve(scaler=new_scaler(self.loss_scale, state.device))
        return self.inner._setup(state)

    def _arguments(self) -> list[str]:
        rule = self.loss_scale
        if rule is None or (self.policy == "fp16" and rule == DynamicScale()):
            return [repr(self.policy)]
        return [repr(self.policy), f"loss_scale={rule.init_scale if is_fixed(rule) else rule}"]
