"""The function of `per_token` in chunks, and the checks that chunks leave its result as it is."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepfn.compat import torch_private
from stepfn.errors import LossError
from stepfn.logits.chunked import Gradients, in_chunks
from stepfn.logits.deferred import ByRow, Deferred
from stepfn.logits.lazy import Watch, note_reduced, recipe_or_values, unread, values_of
from stepfn.tensors import ops, pytree
from stepfn.tensors.pytree import Tree

Function = Callable[..., Tree]

_HAS_CHANGED = (
    "The function of per_token() gave a different result when the backward pass ran it again. It "
    "must draw no random numbers, and what it reads must not change after the call. Pass noise as "
    "one more tensor, and bind a loop's variable as in `lambda x, t=t: ...`."
)
_MIXES = (
    "The function of per_token() gives a token a result that depends on the other tokens, so it "
    "cannot run in chunks. Take a mean, a count or a quantile over the tokens outside of it, and "
    "draw any noise there too."
)


def with_a_row_each(fn: Function, rows: Sequence[Tensor], outside: Sequence[Any] = ()) -> Tree:
    result = fn(*rows, *outside)
    for x in pytree.tensors(result):
        if x.shape[:1] != rows[0].shape[:1]:
            raise LossError(
                f"The function of per_token() got {len(rows[0])} tokens, and returned a tensor of "
                f"shape {tuple(x.shape)}. Return a row for each token, and sum or average after."
            )
    return result


def on_slices(
    fn: Function,
    size: int,
    tensors: Sequence[Tensor],
    outside: Sequence[Any],
    least: int,
    watch: Watch | None = None,
) -> Tree:
    """`fn` gets `size` rows of the tensors at a time, and then all of `outside`.

    `least` is as for `in_chunks`. A function without a `watch` is a traced graph.
    """
    tokens, count = tensors[0].shape[:-1], len(tensors)
    note_reduced(unread(tensors))

    def argument(x: Tensor) -> Deferred | ByRow:
        found = recipe_or_values(x)
        if isinstance(found, Deferred) and not found.transposed and found.tokens == tokens:
            return found
        return ByRow(values_of(x, "per_token, along another dimension than the classes,"))

    def on_copies(*args: Any) -> Tree:  # which it may write to
        return with_a_row_each(fn, [x.clone() for x in args[:count]], args[count:])

    args = [*map(argument, tensors), *values_of(outside, "the function of per_token")]
    check = functools.partial(_require_same, watch is not None and watch.is_first)
    options: Any = {"check": check, "least": least, "traceable": watch is None}
    return in_chunks(on_copies, args, {}, tensors[0], size, **options)


def _require_same(may_wait: bool, first: Tensor, again: Tensor, gradients: Gradients) -> None:
    is_same = first.isclose(again, rtol=1e-2, atol=1e-4, equal_nan=True).all()
    if not (may_wait or ops.readable(is_same)):
        smallest = min(pytree.tensors(gradients), key=Tensor.numel, default=again)
        smallest.masked_fill_(~is_same, torch.nan)
    elif not is_same:
        raise LossError(_HAS_CHANGED)


def as_written(fn: Function, size: int, tensors: Sequence[Tensor], watch: Watch) -> Tree:
    """Uncompiled, a function may close over tensors that require grad, such as a temperature.

    They are found when its outputs first lead to one. It then starts again, with them as arguments.
    """
    fn, outside = _tried_on_halves(fn, watch) if watch.is_first else fn, list[Tensor]()
    while True:
        closed = functools.partial(_with_outside, fn, len(tensors), [*map(id, outside)])
        try:
            # Of one row, `squeeze()` would leave no dimension.
            return on_slices(closed, size, tensors, outside, least=2, watch=watch)
        except _Reaches as more:
            outside += more.tensors


class _Reaches(LossError):
    """It gets out only from the backward pass, where the function has no new tensors to find."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__(_HAS_CHANGED)
        self.tensors = tensors


class _Swapping(TorchFunctionMode):
    def __init__(self, swap: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._swap = swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.map_tensors(self._swap, (args, kwargs or {}))
        return func(*args, **kwargs)


def _with_outside(fn: Function, count: int, ids: list[int], *args: Tensor) -> Tree:
    """The arguments after the first `count` stand for the tensors with these ids."""
    table, found = dict(zip(ids, args[count:], strict=True)), dict[int, Tensor]()
    own = _leaves(args)

    def note(x: Tensor) -> Tensor:
        if x.requires_grad and id(x) not in table:
            found[id(x)] = x
        return x.detach() if x.requires_grad else x

    with _Swapping(lambda x: table.get(id(x), x)) if ids else nullcontext():
        result = fn(*args[:count])
    if _leaves(pytree.tensors(result)) <= own:
        return result
    rows = [x.detach() for x in args[:count]]
    with torch.no_grad(), _Swapping(note):
        fn(*rows)
    if found:
        raise _Reaches([*found.values()])
    raise LossError(
        "The function of per_token() hands a tensor from outside that requires grad straight to a "
        "custom autograd function. Give that function `tensor.clone()` instead."
    )


def _leaves(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of those that their gradient would reach."""
    ends = [x.variable for x in ops.graph_nodes(*tensors) if hasattr(x, "variable")]
    return {id(x) for x in (*ends, *tensors) if x.is_leaf and x.requires_grad}


def _tried_on_halves(fn: Function, watch: Watch) -> Function:
    """Raise if the first half of a slice gives other results by itself than among all of it."""

    def tried(*rows: Tensor) -> Tree:
        if (half := len(rows[0]) // 2) < 2 or torch_private.backward_pass_id() != -1:
            return fn(*rows)
        device = rows[0].device
        with torch.random.fork_rng([] if rows[0].is_cpu else [device], device_type=device.type):
            alone = pytree.tensors(with_a_row_each(fn, [x[:half].clone() for x in rows]))
        result = with_a_row_each(fn, rows)
        for pair in zip(alone, pytree.tensors(result), strict=True):
            own, among_all = [x[:half].detach().float().nan_to_num(0, 0, 0) for x in pair]
            is_comparable = pair[1].is_floating_point() and own.shape == among_all.shape
            if is_comparable and (own - among_all).norm() > 0.05 * own.norm() + 1e-4:
                watch.error = LossError(_MIXES)
                raise watch.error
        return result

    return tried
