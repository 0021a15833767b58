"""Which of the changes that a step undoes in a module's attributes the user has to hear of."""

import enum
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stepfn.compat import torch_private
from stepfn.errors import ModelError, warn
from stepfn.model.attributes import ABSENT, Change

_SETTINGS = (str, enum.Enum, torch.dtype, torch.device)


class LostState:
    """Warns once for each attribute. `own` names those that stepfn itself sets for a pass."""

    def __init__(self, modules: Mapping[str, nn.Module], own: set[str]) -> None:
        self._modules, self._told = modules, set(own)

    def report(self, changes: list[Change]) -> None:
        lost = [c.name for c in changes if c.name not in self._told and self._is_state(c)]
        if not lost:
            return
        self._refuse_lost_counts({change.name for change in changes})
        self._told.update(lost)
        warn(
            f"The forward pass changes the attribute {', '.join(map(repr, lost[:5]))}. A step "
            "undoes that, while changes to buffers last, so the next pass sees the old value. "
            "Unless it is only a cache, make it a buffer, or pass it on as Loss.carry."
        )

    def _is_state(self, change: Change) -> bool:
        name, old, new = change
        prefix, _, key = name.rpartition(".")
        if prefix in self._modules and torch_private.is_derived(self._modules[prefix], key):
            return False
        if old is ABSENT:  # an output that is kept for logging, unless it counts something
            return type(new) in (int, float)
        if old is None:  # A setting that is filled in on first use is filled in again.
            return not isinstance(new, _SETTINGS)
        if isinstance(old, (int, float, *_SETTINGS)) and isinstance(new, (int, float, *_SETTINGS)):
            return old != new
        return not (isinstance(old, Tensor) and old.is_meta)  # from parameters, on every pass

    def _refuse_lost_counts(self, changed: set[str]) -> None:
        """A torchmetrics metric that is called gives the batch's value. `update` only counts."""
        for name, module in self._modules.items():
            counted = hasattr(module, "metric_state") and f"{name}._update_count" in changed
            if counted and f"{name}._forward_cache" not in changed:
                raise ModelError(
                    f"The submodule {name!r} is a torchmetrics metric, which counts in attributes "
                    "that a step does not keep. Return the counts as Loss(..., metrics={'correct': "
                    "Sum(n)}), or the predictions as Concat(rows), and update the metric outside "
                    "the step."
                )
