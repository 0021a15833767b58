"""`F.cross_entropy` of deferred logits, with its gradients, from a chunk of them at a time.

To a compiler it is one operator, since the count of labelled rows shows only as it runs.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.logits.deferred import Deferred
from stepfn.tensors import ops

_CHUNK_ELEMENTS, _LEAST_ROWS, _MOST_ROWS = 2**25, 64, 1024
_SIGNATURE = inspect.signature(F.cross_entropy)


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
    is not `wanted` is empty. The weight's is widened only if it is a sum over chunks.
    """
    losses, d_hidden, d_weight, d_bias = results = _new_results(hidden, weight, wanted)
    torch_private.zero_all([losses, d_hidden, d_bias])
    counted = labels != ignored
    rows = torch.arange(len(labels), device=labels.device)
    if ops.readable(counted):  # Elsewhere, to find the labelled rows would mean waiting.
        rows = rows[counted]
    size = min(max(_CHUNK_ELEMENTS // len(weight), _LEAST_ROWS), _MOST_ROWS)
    chunks = rows.tensor_split(max(-(-len(rows) // size), 1))
    if wanted[1] and len(chunks) == 1:  # Two casts of a head cost a product.
        results[2] = d_weight = weight.new_empty(weight.shape)
    with devices.no_autocast(hidden.device):
        for index, chunk in enumerate(chunks):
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


def _new_results(hidden: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    """Sums over chunks are fp32 or wider."""
    wide = ops.wide(weight.dtype)
    forms = (hidden.shape, hidden.dtype), (weight.shape, wide), (weight.shape[:1], wide)
    gradients = [
        hidden.new_empty(shape if is_wanted else 0, dtype=dtype)
        for (shape, dtype), is_wanted in zip(forms, wanted, strict=True)
    ]
    return [hidden.new_empty(hidden.shape[:1], dtype=wide), *gradients]


def _as_declared(*args: Any) -> tuple[Tensor, ...]:
    """An operator's dtypes cannot depend on the count of chunks."""
    losses, d_hidden, d_weight, d_bias = losses_and_gradients(*args)
    return losses, d_hidden, ops.widen(d_weight), d_bias


_NAME = "stepfn::head_cross_entropy"
torch.library.define(
    _NAME,
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? class_weights, "
    "Tensor upstream, float smoothing, int ignored, float scale, float? cap, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
torch.library.impl(_NAME, "default", _as_declared)
torch.library.register_fake(
    _NAME, lambda hidden, weight, *rest: tuple(_new_results(hidden, weight, rest[-1]))
)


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
        is_real = type(logits.hidden) is Tensor  # A tracer's stand-in needs the operator.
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
        elif not (type(upstream) is Tensor and ops.known(upstream) == 1):
            gradients = [gradient.mul_(upstream) for gradient in gradients]
        found = zip(gradients, wanted, strict=True)
        return None, None, None, *[x.to(logits.weight.dtype) if want else None for x, want in found]
