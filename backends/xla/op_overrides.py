"""Operators that torch_xla 2.9 gets wrong, written with others.

They go into torch's dispatcher, where a checkpointed block finds them when it is run again.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepfn._backend_api import ops, torch_private


@contextmanager
def mended() -> Iterator[None]:
    with torch_private.aten_overrides() as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("batch_norm", _batch_norm, "AutogradXLA")
            library.impl("randperm", _randperm, "XLA")
        yield


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Theirs moves `running_var` by the biased variance, and has no gradient in eval mode."""
    dims, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    wide = ops.widen(x)
    if training:
        mean = wide.mean(dims)
        variance = (wide - mean.view(shape)).square().mean(dims)
        if running_mean is not None and running_var is not None and x.numel():
            count = x.numel() // x.shape[1]
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    elif running_mean is None or running_var is None:
        raise RuntimeError("batch_norm needs running_mean and running_var in eval mode.")
    else:
        mean, variance = running_mean, ops.widen(running_var)
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    out = (wide - mean.view(shape)) * factor.view(shape)
    return (out if bias is None else out + bias.view(shape)).to(x.dtype)


def _randperm(n: int, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    """Theirs draws from a generator that no seed reaches."""
    keys = torch.randint(2**31 - 1, (n,), device=device)
    return keys.argsort().to(dtype or torch.int64)
