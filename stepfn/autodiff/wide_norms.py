"""Normalisation layers under autocast and `vmap`, whose rules there refuse mixed dtypes."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from stepfn.tensors import ops


class WideNorms(TorchFunctionMode):
    """Computes them in fp32, as their kernels do, and rounds the result."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (func is F.batch_norm or (func is F.layer_norm and args[0].is_cpu)):
            return func(*args, **(kwargs or {}))
        return func(ops.widen(args[0]), *args[1:], **(kwargs or {})).to(args[0].dtype)
