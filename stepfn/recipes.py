"""The usual stack in one call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from stepfn.combinators.grads.accumulate import accumulate, trim_padding
from stepfn.combinators.grads.fuse_head import Head, fuse_head
from stepfn.combinators.grads.grad import grad
from stepfn.combinators.grads.precision import precision as with_precision
from stepfn.combinators.grads.ranks import all_reduce
from stepfn.combinators.steps.optimize import optimize
from stepfn.combinators.steps.skips import skip_nonfinite
from stepfn.core import Step
from stepfn.errors import ArgumentError, check_number
from stepfn.optim import Optimizer, chain, clip_by_global_norm


def make_step(
    loss_fn: Callable[..., Any],
    optimizer: Optimizer,
    *,
    precision: str = "fp32",
    microbatches: int = 1,
    clip: float | None = None,
    wrt: str | Iterable[str] | None = None,
    trim: Mapping[Any, Iterable[Any]] | None = None,
    max_tokens: int | None = None,
    head: Head | Sequence[Head] | None = None,
    master_weights: bool = True,
) -> Step:
    """The usual step in one call: precision, accumulation, all-reduce, clipping and skipping.

    It equals the usual loop of `autocast`, `backward()`, `clip_grad_norm_` and `optimizer.step()`,
    with no update where the gradient is not finite.

    Args:
        loss_fn: `loss_fn(model, batch)`, as for `grad`.
        optimizer: One of `stepfn.optim`, such as `optim.adamw(3e-4)`.
        precision: `"fp32"`, or `"bf16"` or `"fp16"` for autocast.
        microbatches: Into how many parts each batch is split.
        clip: The largest norm of the gradient.
        wrt: Name patterns for the parameters that are trained. By default, all that are not frozen.
        trim: The masks for `trim_padding`, such as `{"attention_mask": ["input_ids", "labels"]}`.
        max_tokens: With `trim`, the most tokens in a microbatch.
        head: For `fuse_head`: the name of a linear layer, such as `"lm_head"`, or a list of heads.
        master_weights: Keep an fp32 copy of parameters in bf16 or fp16, as for `optimize`.

    Examples:
        >>> def loss_fn(model, batch): ...
        >>> sf.make_step(loss_fn, optim.adamw(3e-4), precision="bf16", microbatches=4, clip=1.0)
        skip_nonfinite(
            optimize(
                all_reduce(accumulate(precision(grad(loss_fn), 'bf16'), 4)),
                chain(clip_by_global_norm(1.0), adamw(0.0003)),
            ),
        )
    """
    grads = with_precision(grad(loss_fn, wrt), precision)
    if head is not None:
        grads = fuse_head(grads, head)
    if trim is not None:
        grads = trim_padding(grads, trim, max_tokens)
    elif max_tokens is not None:
        raise ArgumentError("max_tokens needs the masks that count the tokens. Pass trim too.")
    if trim is None or microbatches != 1:
        grads = accumulate(grads, microbatches)
    if clip is not None:
        check_number("clip", clip, above=0)
        optimizer = chain(clip_by_global_norm(clip), optimizer)
    return skip_nonfinite(optimize(all_reduce(grads), optimizer, master_weights=master_weights))
