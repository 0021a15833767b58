"""`per_token`: any function of each token's logits."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from stepfn.compat import torch_private
from stepfn.errors import ArgumentError, check_function
from stepfn.logits.chunked import slice_rows
from stepfn.logits.lazy import LazyLogits, can_defer, unread
from stepfn.logits.traced import marked, wants_marks
from stepfn.logits.users_function import as_written, with_a_row_each
from stepfn.tensors import pytree

T = TypeVar("T")


@torch_private.never_compiled_alone
def per_token(fn: Callable[..., T], logits: Tensor, *others: Tensor) -> T:
    """Apply a function to each token's logits. Under `fuse_head` they are never all held.

    It equals `fn` on all the tokens, with their dimensions flattened into one and then restored,
    and so do its gradients. Under `fuse_head`, `fn` is called on a few tokens at a time, and again
    in the backward pass. So it must treat each token by itself, and draw no random numbers.

    The first call tests whether `fn` mixes tokens, and every backward pass checks that its results
    are unchanged. On a GPU, a failure of that second check gives a NaN gradient instead of an
    error. `fn` is compiled only in a compiled step.

    Args:
        fn: Takes logits of shape `(tokens, classes)` and the same rows of `others`. It returns a
            tensor with a row for each token, or a tuple or dict of those.
        logits: Of shape `(..., classes)`.
        *others: Tensors whose shapes begin with the same `...`, such as labels or the logits of a
            second head.

    Raises:
        ArgumentError: If the shapes do not agree.
        LossError: If `fn` does not give a row for each token, or is found to mix the tokens.

    Examples:
        >>> def scores(logits, labels):
        ...     log_probs = logits.log_softmax(-1)
        ...     entropy = -(log_probs.exp() * log_probs).sum(-1)
        ...     return log_probs.gather(-1, labels[:, None])[:, 0], entropy
        >>> log_probs, entropy = sf.per_token(scores, torch.zeros(2, 3, 4), torch.ones(2, 3).long())
        >>> entropy.shape, round(entropy[0, 0].exp().item())
        (torch.Size([2, 3]), 4)
    """
    check_function("per_token", "fn", fn)
    tensors = (logits, *others)
    if torch_private.is_compiling() and any(isinstance(x, LazyLogits) for x in tensors):
        torch_private.graph_break()
    if not all(isinstance(x, Tensor) for x in tensors) or logits.ndim < 2:
        raise ArgumentError(
            "per_token() takes logits of shape (..., classes), and then other tensors. Give fn "
            "anything else with functools.partial."
        )
    tokens = logits.shape[:-1]
    for x in others:
        if x.shape[: len(tokens)] != tokens:
            raise ArgumentError(
                f"per_token() got logits for tokens of shape {tuple(tokens)}, and a tensor of "
                f"shape {tuple(x.shape)}. Slice or expand it so that it has a row for each token."
            )
    if not torch_private.is_compiling() and can_defer(lazies := unread(tensors)):
        size = slice_rows(logits.shape[-1], logits.device, traceable=False)
        return as_written(fn, size, tensors, lazies[0].watch)  # type: ignore[no-any-return]
    rows = [x.flatten(0, len(tokens) - 1) for x in tensors]
    is_marked = torch_private.is_compiling() and torch_private.from_graph(wants_marks)
    result = marked(fn, rows) if is_marked else with_a_row_each(fn, rows)
    return pytree.map_tensors(lambda x: x.unflatten(0, tokens), result)  # type: ignore[no-any-return]
