"""`F.cross_entropy` of deferred logits."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.logits.chunked import losses_and_gradients
from stepfn.logits.deferred import Deferred
from stepfn.tensors import ops

_SIGNATURE = inspect.signature(F.cross_entropy)


class CrossEntropy(NamedTuple):
    """The arguments of one call, but for the logits."""

    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float

    @staticmethod
    def of(logits: Deferred, args: Sequence[Any], kwargs: dict[str, Any]) -> "CrossEntropy | None":
        """`None` for a call that is left to torch, such as one with soft labels or a mistake."""
        call = _SIGNATURE.bind(None, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        loss = CrossEntropy(*[given[name] for name in CrossEntropy._fields])
        fits = (
            (logits.transposed or logits.hidden.ndim == 2)
            and (given["size_average"], given["reduce"]) == (None, None)
            and loss.reduction in ("mean", "sum", "none")
            and isinstance(loss.ignore_index, int)
            and isinstance(loss.label_smoothing, int | float)
            and 0 <= loss.label_smoothing <= 1
            and isinstance(loss.target, Tensor)
            and loss.target.dtype == torch.int64
            and loss.target.shape == logits.hidden.shape[:-1]
        )
        if fits and (weight := loss.weight) is not None:
            fits = weight.shape == logits.weight.shape[:1] and not weight.requires_grad
        return loss if fits else None

    def __call__(self, logits: Deferred) -> Tensor:
        rows = logits._replace(hidden=logits.hidden.flatten(0, -2), transposed=False)
        flat = self._replace(target=self.target.flatten())
        count = self._count() if self.reduction == "mean" else flat.target.new_ones(())
        share = 1 / torch.where(count == 0, 1, count).to(ops.wide(logits.weight.dtype))
        loss: Tensor = _Fused.apply(rows, flat, share, *rows.operands)  # type: ignore[no-untyped-call]
        if self.reduction == "none":
            loss = loss.view(self.target.shape)
        elif self.reduction == "mean":
            loss = loss + torch.where(count == 0, torch.nan, 0)
        widened = torch.is_autocast_enabled(loss.device.type)
        return loss.to(ops.wide(logits.dtype) if widened else logits.dtype, copy=True)

    def _count(self) -> Tensor:
        counted = self.target != self.ignore_index
        if self.weight is None:
            return counted.sum()
        return (ops.widen(self.weight)[self.target * counted] * counted).sum()

    def plainly(self, logits: Tensor) -> Tensor:
        """What `_Fused` gives for a share of one."""
        logits = ops.widen(logits)
        return F.cross_entropy(
            logits,
            self.target,
            None if self.weight is None else self.weight.to(logits.dtype),
            ignore_index=self.ignore_index,
            reduction="none" if self.reduction == "none" else "sum",
            label_smoothing=self.label_smoothing,
        )

    def in_chunks(self, logits: Deferred, upstream: Tensor, wanted: list[bool]) -> Any:
        is_real = type(logits.hidden) is Tensor
        run: Any = losses_and_gradients if is_real else torch.ops.stepfn.head_cross_entropy
        settings = self.label_smoothing, self.ignore_index, logits.scale, logits.cap
        return run(*logits.operands, self.target, self.weight, upstream, *settings, wanted)


class _Fused(torch.autograd.Function):
    """The rows' losses, or their sum times `share`.

    A sum's gradients are made along with it, which saves computing the logits again. In fp16 they
    have to wait for the loss scale.
    """

    calls_backward = False

    @staticmethod
    def forward(
        ctx: Any, logits: Deferred, loss: CrossEntropy, share: Tensor, *operands: Tensor
    ) -> Tensor:
        wanted, shares = list(ctx.needs_input_grad[3:]), share.expand(loss.target.shape)
        ahead = loss.reduction != "none" and logits.weight.dtype != torch.float16
        losses, *gradients = loss.in_chunks(logits, shares, wanted if ahead else [False] * 3)
        ctx.save_for_backward(*operands, loss.target, loss.weight, share)
        ctx.forms, ctx.gradients = (logits[3:], loss[2:]), gradients if ahead else None
        return losses if loss.reduction == "none" else losses.sum() * share  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (*saved, share), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[3:])
        logits = Deferred._make([*saved[:3], *ctx.forms[0]])
        loss = CrossEntropy._make([*saved[3:], *ctx.forms[1]])
        if torch.is_grad_enabled():  # for a second derivative
            return None, None, None, *logits.gradients(loss.plainly, upstream * share)
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            _, *gradients = loss.in_chunks(
                logits, (upstream * share).expand(loss.target.shape), wanted
            )
        elif not (type(upstream) is Tensor and ops.readable(upstream) and upstream == 1):
            gradients = [gradient.mul_(upstream) for gradient in gradients]
        found = zip(gradients, wanted, strict=True)
        return None, None, None, *[x.to(logits.weight.dtype) if want else None for x, want in found]
