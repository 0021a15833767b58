"""Running a function of each token's logits in chunks, and taking its gradient in chunks.

There are two sizes. The head's matrix products want many rows, and work in one buffer of a *block*
of logits. The function makes several tensors as large as its input, so it gets a *slice* of that
block at a time, and the slice's gradient is written over it.

The backward pass computes the logits again. That is saved where the gradient is known ahead but
for a factor: for a sum over the tokens, and for one number a token under a frozen head.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from stepfn.compat import devices, torch_private
from stepfn.errors import LossError
from stepfn.logits import kernels
from stepfn.logits.deferred import Head, Program, slopes_of
from stepfn.logits.labels import rows_where
from stepfn.logits.opaque import filled, form_of, opaquely
from stepfn.tensors import mirrors, ops, pytree
from stepfn.tensors.pytree import Tree

# On the host and on a device. malloc reuses a host slice's memory, where a larger tensor is mapped
# anew and costs as much in page faults as its matrix product.
_SLICE_ELEMENTS = 2**20, 2**25
_COMPILED_SLICES = 4  # A compiled function makes fewer tensors, and so gets so many at once.
_MOST_ROWS = 1024  # of a slice
# Each block reads all of the weight, and adds to all of its gradient, so a larger one is faster.
_LEAST_ROWS, _MOST_BYTES = (256, 2048), 2**29

Gradients = list[Tensor | None]
Upstream = Sequence[Tensor | None]  # the gradient of each result
# Takes a result of the forward pass, the same from the backward pass, and the gradients.
Check = Callable[[Tensor, Tensor, Gradients], None]


def slice_rows(classes: int, device: torch.device, traceable: bool = True) -> int:
    slices = _COMPILED_SLICES if traceable and kernels.compiles_on(device) else 1
    return min(slices * _rows_of(classes, device), _MOST_ROWS)


def _rows_of(width: int, device: torch.device) -> int:
    return max(_SLICE_ELEMENTS[0 if device.type == "cpu" else 1] // width, 4)


def _block_rows(count: int, size: int, weights: Sequence[Tensor]) -> int:
    """A multiple of a slice's `size`, for equal blocks no larger than the weights in fp32."""
    budget = min(4 * sum(x.numel() for x in weights), _MOST_BYTES)
    row_bytes = sum(len(x) * x.element_size() for x in weights)
    least = _LEAST_ROWS[not weights[0].is_cpu]
    blocks = -(-count // max(budget // max(row_bytes, 1), least))
    return -(-count // (blocks * size)) * size if count else size


def in_chunks(
    function: Callable[..., Tree],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    like: Tensor,
    size: int,
    *,
    counted: Tensor | None = None,
    share: Tensor | None = None,
    check: Check | None = None,
    least: int = 0,
    traceable: bool = True,
) -> Tree:
    """`function(*args, **kwargs)`, which gets `size` rows of each `Deferred` and `ByRow` at a time.

    All dimensions of `like` but its last are the tokens. Tokens that are not `counted` must give
    zeros, and may be left out. With a `share`, the result is the sum over the tokens times that.
    A function that we do not know comes with a `check`, and gets the same slices in both passes.
    A last slice of fewer than `least` rows is filled up with its own. A function that is not
    `traceable` is never compiled.
    """
    tokens, program = like.shape[:-1], Program(function, like.device)
    tensors = program.take(args, kwargs, len(tokens))
    job = _Job(program, (least, size), check, traceable, tensors)
    flat = None if counted is None else mirrors.mapped(Tensor.flatten, counted)
    with devices.no_autocast(like.device):
        results = _InChunks.apply(job, flat, share, *tensors)  # type: ignore[no-untyped-call]
    # The caller may write to them, and the check wants them as they were.
    own = [x.clone() if share is not None else x.unflatten(0, tokens).clone() for x in results]
    return filled(job.form, own)


class _InChunks(torch.autograd.Function):
    calls_backward = False

    @staticmethod
    def forward(
        ctx: Any, job: "_Job", counted: Tensor | None, share: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        pairs = zip(job.wanted, job.program.by_row, strict=True)
        is_known = share is not None or all(by_row for wanted, by_row in pairs if wanted)
        ahead = None
        if is_known and any(job.wanted) and not job.program.has_fp16:  # which needs the loss scale
            ahead = tensors[0].new_ones((), dtype=torch.float32) if share is None else share
        results, ctx.gradients = opaquely(job.run, tensors, counted, None, ahead)
        if share is not None:
            results = [results[0].sum() * share]
        ctx.job = job
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(counted, share, *tensors, *(results if job.check else ()))
        flags = zip(results, job.differentiable, strict=True)
        ctx.mark_non_differentiable(*[x for x, flag in flags if not flag])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        job, (counted, share, *saved) = ctx.job, ctx.saved_tensors
        tensors, first = saved[: len(job.wanted)], saved[len(job.wanted) :]
        gradients, ctx.gradients = ctx.gradients, None
        if not (given := pytree.tensors(upstream)):
            return (None,) * (3 + len(tensors))
        if gradients is not None and not torch.is_grad_enabled():
            factor = given[0] if share is not None else given[0].flatten()
            return None, None, None, *[x if x is None else _times(x, factor) for x in gradients]
        if share is not None:
            upstream = ((given[0] * share).expand(job.count(tensors)),)
        if torch.is_grad_enabled():  # for a second derivative
            return None, None, None, *job.program.gradients(tensors, upstream)
        with devices.no_autocast(tensors[0].device):
            _, gradients = opaquely(job.run_again, tensors, counted, upstream, first)
        return None, None, None, *gradients


def _times(gradient: Tensor, factor: Tensor) -> Tensor:
    if factor.ndim:
        return gradient.mul_(factor.view(-1, *[1] * (gradient.ndim - 1)))
    return gradient if type(factor) is Tensor and ops.known(factor) == 1 else gradient.mul_(factor)


class _Job:
    """One call of `in_chunks`. It learns the form of the results as it runs."""

    def __init__(
        self,
        program: Program,
        rows: tuple[int, int],
        check: Check | None,
        traceable: bool,
        tensors: list[Tensor],
    ) -> None:
        self.program, (self.least, self.size), self.check = program, rows, check
        self.traceable, self.taped = traceable, torch.is_grad_enabled()
        self.wanted = [self.taped and x.requires_grad for x in tensors]
        self.form: Tree = None
        self.differentiable: list[bool] = []

    def count(self, tensors: Sequence[Tensor]) -> int:
        return tensors[self.program.by_row.index(True)].shape[0]

    def run(
        self,
        tensors: Sequence[Tensor],
        counted: Tensor | None,
        upstream: Upstream | None,
        ahead: Tensor | None = None,
    ) -> tuple[list[Tensor], Gradients | None]:
        """The results, and the gradients for `upstream` or, if it can be done, `ahead`."""
        kept: Tensor | None
        if torch_private.is_stand_in(tensors[0]):  # One slice tells a compiler all the forms.
            kept = torch.zeros(self.size, dtype=torch.int64, device=tensors[0].device)
        elif counted is None or (kept := rows_where(counted)) is None:
            return self._in_blocks(tensors, upstream, ahead)
        count, by_row = self.count(tensors), self.program.by_row

        def spread(rows: Tensor) -> Tensor:
            return rows.new_zeros(count, *rows.shape[1:]).index_copy_(0, kept, rows)

        results, gradients = self._in_blocks(
            [x[kept] if flag else x for x, flag in zip(tensors, by_row, strict=True)],
            pytree.map_tensors(lambda x: x[kept], upstream),
            ahead,
        )
        if gradients is not None:
            pairs = zip(gradients, by_row, strict=True)
            gradients = [spread(x) if flag and x is not None else x for x, flag in pairs]
        results = [spread(x) for x in results]
        if counted is not None and mirrors.of(counted) is not None:
            # The host's count is stale after a write that raises no version, as a broadcast's.
            results[0].masked_fill_(counted.sum() != len(kept), torch.nan)
        return results, gradients

    def run_again(
        self, tensors: Sequence[Tensor], counted: Tensor | None, upstream: Upstream, first: Any
    ) -> tuple[None, Gradients]:
        """`first` has the results of the forward pass, if there is a check."""
        given = pytree.tensors(upstream)
        if self.check is None and ops.readable(given[0]):  # Masked tokens need no work.
            flags = [x.reshape(len(x), x[:1].numel()).any(1) for x in given]
            needed = torch.stack(flags).any(0)
            counted = needed if counted is None else needed & counted
        results, gradients = self.run(tensors, counted, upstream)
        assert gradients is not None
        for old, new, slope in zip(first, results, upstream, strict=False):
            if self.check and slope is not None and not torch_private.is_stand_in(new):
                self.check(old, new, gradients)
        return None, gradients

    def _in_blocks(
        self, tensors: Sequence[Tensor], upstream: Upstream | None, ahead: Tensor | None
    ) -> tuple[list[Tensor], Gradients | None]:
        count, heads, size = self.count(tensors), self.program.heads, self.size
        weights = [tensors[head.weight] for head in heads]
        run: Callable[..., Tree] = self.program
        if self.traceable and kernels.is_worth_it(weights[0], max(count, self.least)):
            # A function that comes with a check is a graph's, which has a trial of its own.
            run = functools.partial(kernels.run, self.program, tried=self.check is None)
        block = _block_rows(count, size, weights)
        devices.keep_freed_memory()
        # Fresh memory costs a third as much to touch in order as from within a matrix product.
        new = Tensor.new_zeros if tensors[0].is_cpu else Tensor.new_empty
        buffers = [new(x, (min(block, count), len(x))) for x in weights]
        sums, results = _Sums(self, tensors, count > block), list[Tensor]()
        for start in range(0, max(count, 1), block):
            rows = slice(start, start + block)
            logits = [_logits(*pair, tensors, rows) for pair in zip(heads, buffers, strict=True)]
            for first in range(start, max(min(rows.stop, count), 1), size):
                own, parts = slice(first, first + size), [x[first - start :][:size] for x in logits]
                outputs, leaves = self._on_slice(run, parts, tensors, own)
                if first == 0:
                    # Small tensors that stayed between the large ones would scatter the heap.
                    results = [x.new_empty(count, *x.shape[1:]) for x in outputs]
                    upstream = upstream or self._upstream_ahead(results, ahead)
                results = [_with_rows(*x, own) for x in zip(results, outputs, strict=True)]
                if upstream is not None:
                    given = [x if x is None else x[own] for x in upstream]
                    sums.add_slice(slopes_of(outputs, leaves, given), parts, own)
            sums.add_block(logits, rows)
        del buffers, logits, parts, outputs, leaves  # before the sums are narrowed
        if upstream is None or (ahead is not None and sum(self.differentiable) != 1):
            return results, None
        return results, sums.narrowed()

    def _upstream_ahead(self, results: list[Tensor], ahead: Tensor | None) -> Upstream | None:
        """If the gradient flows back from just one number for each token."""
        live = [x for x, flag in zip(results, self.differentiable, strict=True) if flag]
        if ahead is None or len(live) != 1 or live[0].shape[1:].numel() != 1:
            return None
        return [ahead.to(x.dtype).expand_as(x) if x is live[0] else None for x in results]

    def _on_slice(
        self, run: Callable[..., Tree], logits: list[Tensor], tensors: Sequence[Tensor], rows: slice
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """The function's outputs, on a tape of their own, and its leaves: logits, then tensors."""
        program, wanted = self.program, self.wanted
        logits = [
            x.detach().requires_grad_(any(wanted[i] for i in head if i is not None))
            for x, head in zip(logits, program.heads, strict=True)
        ]
        given: list[Tensor | None] = [None] * len(tensors)
        for index in program.read:
            x = tensors[index][rows] if program.by_row[index] else tensors[index]
            given[index] = x.detach().requires_grad_(wanted[index])
        # A checkpoint around the loss must not take what is saved here.
        hooks = saved_tensors_hooks(_pack, _unpack) if torch_private.hooks_saving() else None
        with torch.set_grad_enabled(self.taped), hooks or nullcontext():
            result = self._filled_up(run, logits, given)
        outputs, self.form = pytree.tensors(result), form_of(result)
        flags = zip(self.differentiable or [False] * len(outputs), outputs, strict=True)
        self.differentiable = [flag or x.requires_grad for flag, x in flags]
        return outputs, [*logits, *given]

    def _filled_up(self, run: Callable[..., Tree], logits: list[Tensor], given: list[Any]) -> Tree:
        if not 0 < (count := len(logits[0])) < self.least:
            return run(logits, given)
        again = torch.arange(self.least, device=logits[0].device) % count
        pairs = zip(given, self.program.by_row, strict=True)
        given = [x[again] if by_row and x is not None else x for x, by_row in pairs]
        return pytree.map_tensors(lambda x: x[:count], run([x[again] for x in logits], given))


def _with_rows(result: Tensor, output: Tensor, rows: slice) -> Tensor:
    if output.shape[1:] != result.shape[1:]:
        raise LossError("The function of per_token() gives rows whose shape depends on the tokens.")
    result = result.to(torch.promote_types(result.dtype, output.dtype))
    result[rows] = output.detach()
    return result


def _logits(head: Head, buffer: Tensor, tensors: Sequence[Tensor], rows: slice) -> Tensor:
    hidden, weight = tensors[head.hidden][rows], tensors[head.weight]
    if head.bias is None:
        return torch.mm(hidden, weight.T, out=buffer[: len(hidden)])
    return torch.addmm(tensors[head.bias], hidden, weight.T, out=buffer[: len(hidden)])


class _Sums:
    """The gradients so far. One that nothing has reached stays `None`."""

    def __init__(self, job: _Job, tensors: Sequence[Tensor], has_blocks: bool) -> None:
        self._program, self._wanted = job.program, job.wanted
        self._tensors, self._has_blocks = tensors, has_blocks
        self._sums: dict[int, Tensor] = {}
        self._reached: set[int] = set()  # the heads that this block has a gradient for

    def _of(self, index: int, wide: bool = False) -> Tensor:
        if index not in self._sums:
            x = self._tensors[index]
            self._sums[index] = x.new_zeros(x.shape, dtype=ops.wide(x.dtype) if wide else x.dtype)
        return self._sums[index]

    def add_slice(self, slopes: Gradients, logits: list[Tensor], rows: slice) -> None:
        """The gradient of the logits is written over them."""
        for index, (part, slope) in enumerate(zip(logits, slopes, strict=False)):
            if slope is None:
                part.zero_()
            else:
                part.copy_(slope)
                self._reached.add(index)
        for index, slope in enumerate(slopes[len(logits) :]):
            if slope is not None and self._program.by_row[index]:
                self._of(index)[rows].add_(slope)
            elif slope is not None:
                self._of(index, wide=True).add_(slope)

    def add_block(self, slopes: list[Tensor], rows: slice) -> None:
        for index in sorted(self._reached):
            self._add_head(self._program.heads[index], slopes[index], rows)
        self._reached.clear()

    def _add_head(self, head: Head, slope: Tensor, rows: slice) -> None:
        hidden, weight = self._tensors[head.hidden][rows], self._tensors[head.weight]
        if self._wanted[head.hidden]:
            self._of(head.hidden)[rows].addmm_(slope, weight)
        if head.bias is not None and self._wanted[head.bias]:
            self._of(head.bias, wide=True).add_(slope.sum(0))
        if not self._wanted[head.weight]:
            return
        if not (self._has_blocks and ops.is_half(weight.dtype)):
            self._of(head.weight).addmm_(slope.T, hidden)
            return
        total = self._of(head.weight, wide=True)  # as a sum of many terms must be
        if total.is_cuda:
            torch.addmm(total, slope.T, hidden, out_dtype=total.dtype, out=total)
            return
        size = _rows_of(weight.shape[1], weight.device)  # In slabs, a term takes little memory.
        for slab, part in zip(total.split(size), slope.split(size, 1), strict=True):
            slab.add_(part.T @ hidden)

    def narrowed(self) -> Gradients:
        found = self._sums
        return [found[i].to(x.dtype) if i in found else None for i, x in enumerate(self._tensors)]


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), torch_private.version(tensor)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """With hooks, autograd leaves this check out."""
    if torch_private.version(packed[0]) != packed[1]:
        raise LossError("The function of per_token() writes to a tensor that its gradient needs.")
    return packed[0]
