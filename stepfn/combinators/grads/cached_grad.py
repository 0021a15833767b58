"""`cached_grad`: the gradient of a loss that couples its examples, in one microbatch's memory.

It takes three kinds of pass. Each microbatch is embedded, and only its rows are kept. The loss is
differentiated with respect to all rows. Then each microbatch is embedded again, with the same
random numbers, and its rows' gradient is carried back to the parameters.
"""

from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.combinators.grads.grad import Grad, check_pass, wants_context
from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.core.batch import check_devices, unmark
from stepfn.core.grads import empty_grads
from stepfn.core.split import count_examples, sized_parts
from stepfn.distributed.division import Span, gather_rows
from stepfn.errors import CompositionError, LossError, check_count, check_function
from stepfn.execution.accumulation import GradSum, Partial, pass_executor
from stepfn.execution.executor import Differentiated
from stepfn.execution.forward import LossInputs
from stepfn.execution.passes import PassResult
from stepfn.execution.rows import Embed, Head, Slopes, Whole, checked_rows
from stepfn.tensors import ops, pytree
from stepfn.tensors.names import as_patterns, show_patterns
from stepfn.tensors.pytree import Tree


def cached_grad(
    embed_fn: Callable[..., Tree],
    loss_fn: Callable[..., Any],
    microbatches: int = 1,
    wrt: str | Iterable[str] | None = None,
) -> GradFn:
    """A gradient function for contrastive losses, which `accumulate` would change.

    It equals `loss_fn(model, embed_fn(model, batch)).backward()`, in the memory of one microbatch
    and for the price of a second forward pass.

    Args:
        embed_fn: `embed_fn(model, batch)` gives a pytree of tensors with a row per example.
        loss_fn: `loss_fn(model, rows)` gets the rows of the whole step, from all ranks under
            `all_reduce` or `shard`, and returns what any loss does.
        microbatches: Into how many parts the batch is split for `embed_fn`.
        wrt: Name patterns for the parameters that are trained, as for `grad`.

    Raises:
        LossError: From a call, if the second forward pass gives other rows than the first.

    Examples:
        >>> grads = sf.cached_grad(lambda w, x: w * x, lambda w, rows: rows.var(), microbatches=3)
        >>> grads(grads.init(torch.ones(())), torch.tensor([1.0, 2.0, 3.0])).mean()
        tensor(2.)
    """
    check_function("cached_grad", "embed_fn", embed_fn)
    check_count("microbatches", microbatches)
    patterns = None if wrt is None else as_patterns("wrt", wrt)
    return CachedGrad(embed_fn, loss_fn, int(microbatches), wrt=patterns)


@attrs.define
class FirstPass:
    state: TrainState  # with the buffers as it has left them
    parts: list[tuple[Batch, int, Tree]]  # each microbatch, with its size and its rows


@attrs.frozen
class CachedGrad(GradFn):
    embed_fn: Callable[..., Tree]
    loss_fn: Callable[..., Any]
    microbatches: int = 1
    _wrt: tuple[str, ...] | None = attrs.field(default=None, kw_only=True, repr=show_patterns)
    uncached: "InOnePass" = attrs.field(init=False)
    _head: Grad = attrs.field(init=False)
    _embed: "Embed" = attrs.field(init=False)

    _rules = Rules(
        "cached_grad",
        Level.COUPLED,
        refusal="{outer}() works on a part of the batch, and the loss of cached_grad() must see "
        "all of it.\nLeave it out. To split: cached_grad(embed_fn, loss_fn, microbatches).",
    )
    _traits = Traits(reads_grads=True, reads_params=True, decides=True)

    @uncached.default
    def _in_one_pass(self) -> "InOnePass":
        whole = Grad(Whole(self.embed_fn, self.loss_fn), wants_context(self.loss_fn), wrt=self._wrt)
        return InOnePass(whole, self.microbatches)

    @_head.default
    def _loss_of_rows(self) -> Grad:
        return Grad(Head(self.loss_fn), wants_context(self.loss_fn))

    @_embed.default
    def _embedding(self) -> "Embed":
        return Embed(self.embed_fn)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        ranks, executor = state._scope.position.ranks, pass_executor(state, batch)
        if isinstance(executor, Differentiated):  # where random numbers cannot be had twice
            if ranks is not None:
                raise CompositionError(
                    "cached_grad() cannot gather rows under vmap() or your own torch.compile.\n"
                    "Call the step directly, or through stepfn.compile()."
                )
            return self.uncached(state, batch)
        if state.training:
            executor.on_host("cached_grad() seeds the device again for its second pass")
        first = FirstPass(state, [])
        rows, span = gather_rows(lambda: self._embed_all(first, batch), ranks, state)
        if not first.parts:
            return empty_grads(state)
        head, slopes = self._loss(first.state, rows, span.total)
        total, start = GradSum(state), span.start
        total.add(_share_of(head, span))
        for index, (part, size, own) in enumerate(first.parts if state.training else ()):
            own_slopes = [None if x is None else x[start : start + size] for x in slopes]
            grads = _as_grads(self._pass(state, index, part, own_slopes), own, head)
            state, start = state._evolve(buffers=grads.buffers), start + size
            total.add(grads)
            del grads  # or its memory would be held through the next forward pass
        return total.result()._evolve(buffers=head.buffers, carry=head.carry)

    def _embed_all(self, first: FirstPass, batch: Batch) -> list[Tree]:
        check_pass(first.state, None)
        for index, (part, size) in enumerate(sized_examples(batch, self.microbatches)):
            result = self._pass(first.state, index, part, None)
            first.state = first.state._evolve(buffers=result.buffers)
            first.parts.append((part, size, checked_rows(result.outputs.carry, size)))
        return [rows for _, _, rows in first.parts]

    def _pass(
        self, state: TrainState, index: int, part: Batch, slopes: Slopes | None
    ) -> PassResult:
        """Without `slopes`, only the forward half. It is taped alike, so that it compiles alike."""
        check_devices(part := unmark(part), state.device)
        scale = state.scaler.scale if state.scaler is not None and state.training else None
        one = torch.ones_like(state.counters.steps)
        inputs = LossInputs(one, self._embed, (part, slopes), None, scale, {}, {}, watch="never")
        given = state._at(microbatch=(*state._scope.position.microbatch, index))
        return Partial(backward=slopes is not None).run(self, inputs, given)

    def _loss(self, state: TrainState, rows: Tree, examples: int) -> tuple[Grads, Slopes]:
        """The loss as each rank computes it alike, and the gradient of its mean for each leaf."""
        slopes: Slopes = [None] * len(pytree.leaves(rows))
        given = state._within(executor=None, backprop=Partial()).fold_in("rows")
        head = self._head(given._at(rank=0, examples=examples), (rows, slopes.__setitem__))
        scale = 1 if state.scaler is None else state.scaler.scale
        return head, [None if x is None else ops.widen(x) / scale for x in slopes]


def _share_of(head: Grads, span: Span) -> Grads:
    """This rank's share of what all ranks have computed, so that the reduction gives it once."""
    head = head._evolve(guess=None)
    if span.stop - span.start == span.total:
        return head
    if head.weight.is_floating_point():
        weight = head.weight * ((span.stop - span.start) / span.total)
    else:
        weight = head.weight * span.stop // span.total - head.weight * span.start // span.total
    share = ops.divide(weight.to(head.total.dtype), head.weight)
    return head._evolve(
        weight=weight,
        total=head.total * share,
        factor=head._factor * share,
        metrics={} if span.start else head._metrics,
    )


def _as_grads(result: PassResult, first: Tree, head: Grads) -> Grads:
    """A second pass. Its rows must be those of the first, for which the gradient was computed."""
    pairs = zip(pytree.tensors(first), pytree.tensors(result.outputs.carry), strict=True)
    differs = torch.stack([_differ(a, b) for a, b in pairs]).any()
    ops.require(~differs, _other_rows)
    return Grads(
        raw=result.gradients,
        factor=result.outputs.factor * head.weight,
        used=ops.flags_if(head.weight, result.used),
        total=torch.where(differs, torch.nan, torch.zeros_like(head.total)),
        weight=torch.zeros_like(head.weight),
        metrics={},
        buffers=result.buffers,
        carry=head.carry,
    )


def _other_rows() -> LossError:
    return LossError(
        "The embed_fn of cached_grad() gave different rows when it was run again. Take its random "
        "numbers from the global generators, and keep what it changes in buffers."
    )


def _differ(first: Tensor, again: Tensor) -> Tensor:
    """By more than kernels that add in any order can."""
    if not first.is_floating_point():
        return (first != again).any()
    first, again = ops.widen(first), ops.widen(again)
    return (first - again).square().sum() > 1e-3 * first.square().sum()


@attrs.frozen
class InOnePass(GradFn):
    """The same gradient without the cache, in the memory of the whole batch."""

    inner: GradFn
    microbatches: int

    _rules = Rules("in_one_pass")

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        parts = sized_examples(batch, self.microbatches)
        given = state._at(examples=sum(size for _, size in parts))
        return self.inner(given, [part for part, _ in parts])._evolve(guess=None)


def sized_examples(batch: Batch, microbatches: int) -> list[tuple[Batch, int]]:
    """The microbatches that are not empty, with their sizes."""
    parts = sized_parts(batch, microbatches)
    sized = [(part, count_examples(part) if size is None else size) for part, size in parts]
    return [(part, size) for part, size in sized if size]
