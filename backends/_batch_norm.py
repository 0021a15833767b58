"""torch_xla moves BatchNorm's `running_var` by the biased variance, and torch by the unbiased."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepfn._state import TrainState


def unbiased_variance(state: TrainState) -> AbstractContextManager[Any]:
    has_one = any(name.endswith("running_var") for name in state.buffers)
    return _Corrected() if has_one else nullcontext()


class _Corrected(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"] and args[2] is not None:
            args = *args[:2], _move(args[2], args[0], kwargs["momentum"], 0)
        elif (
            func is F.instance_norm
            and kwargs["use_input_stats"]
            and kwargs["running_var"] is not None
        ):
            spare = _move(kwargs["running_var"], args[0], kwargs["momentum"], 2)
            kwargs = {**kwargs, "running_var": spare}
        return func(*args, **kwargs)


def _move(running: Tensor, x: Tensor, momentum: float, first: int) -> Tensor:
    """Move it as torch does, and return a copy for torch_xla to write to."""
    spare, dims = running.clone(), [dim for dim in range(first, x.ndim) if dim != 1]
    with torch.no_grad():
        variance = x.to(running.dtype).var(dims)
        running.lerp_(variance.mean(0) if first else variance, momentum)
    return spare
