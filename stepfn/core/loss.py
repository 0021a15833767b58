"""What a loss function receives and returns."""

import numbers
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.errors import LossError
from stepfn.tensors import ops, pytree
from stepfn.tensors.pytree import Tree


# Dynamo cannot trace the `__init__` that attrs writes for a frozen class, hence those by hand.
@attrs.frozen(init=False, eq=False)
class Loss:
    """A summed loss, and the weight that it sums over.

    A step trains on the sum of all totals over the sum of all weights. So its gradient is that of
    `(total / weight).backward()` on the whole batch, however the batch is split.

    Args:
        total: A scalar sum, such as `F.cross_entropy(..., reduction="sum")`.
        weight: The count of tokens, examples or boxes in it.
        metrics: By name. A tensor or a number is a mean with this weight. `Sum`, `Mean`, `Max` and
            `Concat` give other rules.
        carry: A pytree of tensors for the next microbatch, such as an RNN's state.

    Examples:
        >>> def loss_fn(model, batch):
        ...     ids, labels = batch
        ...     total = F.cross_entropy(model(ids), labels, reduction="sum")
        ...     return sf.Loss(total, weight=(labels != -100).sum())
        >>> grads, batch = sf.grad(loss_fn), (torch.tensor([0, 1]), torch.tensor([2, -100]))
        >>> grads(grads.init(nn.Embedding(2, 3)), batch).weight
        tensor(1)
    """

    total: Tensor
    weight: Tensor | float
    metrics: dict[str, Any]
    carry: Tree

    def __init__(
        self,
        total: Tensor,
        weight: Tensor | float,
        metrics: Mapping[str, Any] | None = None,
        carry: Tree = None,
    ) -> None:
        check_scalar("Loss.total", total)
        _check_weight(weight)
        object.__setattr__(self, "total", total)
        object.__setattr__(self, "weight", weight)
        object.__setattr__(self, "metrics", as_dict("Loss.metrics", metrics))
        object.__setattr__(self, "carry", carry)

    @classmethod
    def from_mean(
        cls,
        mean: Tensor,
        weight: Tensor | float,
        metrics: Mapping[str, Any] | None = None,
        carry: Tree = None,
    ) -> "Loss":
        """The loss of a model that returns a mean, as those of Hugging Face do.

        Args:
            mean: The scalar mean. With a weight of zero it may be NaN.
            weight: What the mean has been divided by.
            metrics: As for `Loss`.
            carry: As for `Loss`.

        Examples:
            >>> sf.Loss.from_mean(torch.tensor(1.5), weight=4).total
            tensor(6.)
        """
        check_scalar("The loss", mean)
        _check_weight(weight)
        return cls(ops.widen(mean) * weight, weight, metrics, carry)


@attrs.frozen(init=False, eq=False)
class Context:
    """The optional third argument of a loss function.

    Args:
        updates: The count of applied updates, as a tensor.
        training: False under `eval_step`.
        carry: What the last microbatch returned as `Loss.carry`.
        totals: The counts of `with_totals`, over all microbatches and ranks.

    Examples:
        >>> grads = sf.grad(lambda w, x, context: w * x * (context.updates + 2))
        >>> grads(grads.init(torch.zeros(())), torch.tensor(3.0)).mean()
        tensor(6.)
    """

    updates: Tensor
    training: bool
    carry: Tree
    totals: dict[str, Tensor]

    def __init__(
        self,
        updates: Tensor,
        training: bool,
        carry: Tree = None,
        totals: Mapping[str, Tensor] | None = None,
    ) -> None:
        object.__setattr__(self, "totals", as_dict("Context.totals", totals))
        object.__setattr__(self, "updates", updates)
        object.__setattr__(self, "training", training)
        object.__setattr__(self, "carry", carry)


def as_loss(result: object) -> Loss:
    if isinstance(result, Loss):
        return result
    raise LossError(
        f"The loss function returned {pytree.summary(result)}. Return a scalar tensor, or "
        "Loss(total, weight, metrics={...})."
    )


def as_weight(weight: Tensor | float, total: Tensor) -> Tensor:
    """The weight as a scalar beside the total: int64 for a count, so that its sums are exact."""
    if isinstance(weight, Tensor):
        dtype = total.dtype if weight.is_floating_point() else torch.int64
        return weight.detach().reshape(()).to(total.device, dtype, copy=True)
    dtype = torch.int64 if isinstance(weight, (int, numbers.Integral)) else total.dtype
    return torch.full((), weight, dtype=dtype, device=total.device)


def as_dict(name: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise LossError(f"{name} must be a dict, not {pytree.summary(value)}.")
    return {} if value is None else dict(value)


def check_scalar(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        raise LossError(
            f"{name} must be a floating-point scalar tensor, but is {pytree.summary(value)}. "
            "Return a mean, or Loss(losses.sum(), weight=count)."
        )


def _check_weight(weight: Any) -> None:
    if isinstance(weight, Tensor) and weight.numel() == 1:
        if weight.requires_grad:
            raise LossError(
                "Loss.weight requires grad, but the division by it is not differentiated. Detach "
                "it, or divide in the loss function and return that mean."
            )
    elif not isinstance(weight, (int, float, numbers.Real)):
        raise LossError(
            f"Loss.weight must be a number or a scalar tensor, but is {pytree.summary(weight)}. "
            "For a mask, use mask.sum()."
        )
    elif weight < 0:
        raise negative_weight(weight)


def negative_weight(weight: object) -> LossError:
    return LossError(f"Loss.weight is {weight}, but a weight must not be negative.")
