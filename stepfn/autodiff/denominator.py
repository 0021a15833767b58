"""The weight of a bare loss: what its one mean cross-entropy divides by, or else its examples."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepfn.tensors import ops
from stepfn.tensors.sharding import full_tensor


class Denominators(TorchFunctionMode):
    """Adds to a list what each mean cross-entropy or NLL divides by, as a tensor on its device.

    The lists are the caller's, since Dynamo loses the mode itself at a graph break.
    """

    def __init__(self, found: list[Tensor], attentions: list[bool]) -> None:
        super().__init__()
        self._found, self._attentions = found, attentions

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # whose Python the Dynamo of torch 2.13 cannot trace
            return torch.unflatten(*args, **kwargs)
        result = func(*args, **kwargs)
        if func is F.cross_entropy or func is F.nll_loss:
            if (denominator := _denominator(*args, **kwargs)) is not None:
                self._found.append(denominator)
        elif func is F.multi_head_attention_forward and not result[0].requires_grad:
            self._attentions.append(True)  # which, without a mode, may take torch's fast path
        return result


def _denominator(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    is_legacy = size_average is not None or reduce is not None
    if (size_average is False or reduce is False) if is_legacy else reduction != "mean":
        return None
    if target.is_floating_point():  # probabilities, whose mean is over rows in any case
        rows = target.numel() // target.shape[min(1, target.ndim - 1)]
        return torch.full((), rows, dtype=torch.int64, device=target.device)
    labels = full_tensor(target).long()
    counted = labels != ignore_index
    if weight is None:
        return counted.sum()
    each = ops.widen(full_tensor(weight).detach()).index_select(0, (labels * counted).flatten())
    return (each * counted.flatten()).sum()


def bare_weight(mean: Tensor, found: list[Tensor], examples: Tensor) -> Tensor:
    if len(found) != 1:
        return examples
    count = found[0].to(examples.device)
    # Without a label the mean is NaN. A loss that is something all the same has other terms.
    value = full_tensor(mean).detach().reshape(()).to(examples.device)
    return torch.where((count == 0) & (value.abs() > 0), examples, count)


class WatchAgain(Exception):
    """The pass has run with the mode and should have without, or the other way round."""
