"""The cross-entropy of a linear layer, with its gradients, from a chunk of logits at a time.

To a compiler it is one operator, since the count of labelled rows shows only as it runs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.tensors import ops

_CHUNK_ELEMENTS, _LEAST_ROWS, _MOST_ROWS = 2**25, 64, 1024


def losses_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weights: Tensor | None,
    upstream: Tensor,
    smoothing: float,
    ignored: int,
    scale: float,
    cap: float | None,
    wanted: list[bool],
) -> list[Tensor]:
    """Each row's loss, and the gradients of `(losses * upstream).sum()` for the first three.

    The logits are `scale * linear(hidden)`, or with a `cap`, `cap * tanh` of that. A gradient that
    is not `wanted` is empty.
    """
    losses, d_hidden, d_weight, d_bias = results = _new_results(hidden, weight, wanted)
    torch_private.zero_all([losses, d_hidden, d_bias])
    counted = labels != ignored
    # Elsewhere, to find the labelled rows would mean waiting for the device.
    rows = counted.nonzero()[:, 0] if ops.readable(counted) else _all_rows(counted)
    size = min(max(_CHUNK_ELEMENTS // len(weight), _LEAST_ROWS), _MOST_ROWS)
    with devices.no_autocast(hidden.device):
        for index, chunk in enumerate(rows.tensor_split(max(-(-len(rows) // size), 1))):
            inputs, kept = hidden[chunk], counted[chunk, None]
            scores = ops.widen(F.linear(inputs, weight, bias))
            scores = scores if scale == 1 else scores.mul_(scale)
            bent = None if cap is None else scores.tanh_()
            scores = (scores if cap is None else scores * cap).log_softmax(1)
            targets = torch.where(kept, labels[chunk, None], 0)
            own, slope = _rows_loss(scores, targets, class_weights, smoothing, any(wanted))
            losses[chunk] = torch.where(kept, own, 0)[:, 0]
            if slope is None:
                continue
            slope.mul_(kept * upstream[chunk, None] * (scale if cap is None else scale * cap))
            if bent is not None:
                slope.mul_(bent.square_().neg_().add_(1))
            if wanted[2]:
                d_bias += slope.sum(0)
            slope = slope.to(weight.dtype)
            if wanted[0]:
                d_hidden[chunk] = slope @ weight
            if wanted[1] and d_weight.dtype == weight.dtype:
                d_weight.addmm_(slope.T, inputs, beta=min(index, 1))
            elif wanted[1]:
                (d_weight.add_ if index else d_weight.copy_)(slope.T @ inputs)
            del scores, slope, bent  # before the next chunk's are made
    return results


def _rows_loss(
    log_probs: Tensor, targets: Tensor, class_weights: Tensor | None, smoothing: float, slope: bool
) -> tuple[Tensor, Tensor | None]:
    """A row's loss is `-(mass * log_probs).sum()`, so its slope is `probs * mass.sum() - mass`.

    The slope is written over `log_probs`.
    """
    losses = -log_probs.gather(1, targets)
    on_label = torch.full_like(losses, 1 - smoothing)
    if class_weights is not None:
        on_label *= class_weights[targets]
    losses, mass, on_all = losses * on_label, on_label, None
    if smoothing:
        on_all = log_probs.new_full(log_probs.shape[1:], smoothing / log_probs.shape[1])
        on_all = on_all if class_weights is None else on_all * class_weights
        losses, mass = losses - log_probs @ on_all[:, None], on_label + on_all.sum()
    if not slope:
        return losses, None
    probs = log_probs.exp_()
    if smoothing or class_weights is not None:
        probs.mul_(mass)
    if on_all is not None:
        probs.sub_(on_all)
    return losses, probs.scatter_add_(1, targets, -on_label)


def _all_rows(flags: Tensor) -> Tensor:
    return torch.arange(len(flags), device=flags.device)


def _new_results(hidden: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    """Sums over chunks are fp32 or wider."""
    wide = ops.wide(weight.dtype)
    forms = (hidden.shape, hidden.dtype), (weight.shape, wide), (weight.shape[:1], wide)
    gradients = [
        hidden.new_empty(shape if is_wanted else 0, dtype=dtype)
        for (shape, dtype), is_wanted in zip(forms, wanted, strict=True)
    ]
    return [hidden.new_empty(hidden.shape[:1], dtype=wide), *gradients]


def _without_values(hidden: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    return _new_results(hidden, weight, rest[-1])


_NAME = "stepfn::head_cross_entropy"
torch.library.define(
    _NAME,
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? class_weights, "
    "Tensor upstream, float smoothing, int ignored, float scale, float? cap, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
torch.library.impl(_NAME, "default", lambda *args: tuple(losses_and_gradients(*args)))
torch.library.register_fake(_NAME, lambda *args: tuple(_without_values(*args)))
