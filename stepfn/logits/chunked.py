"""Running a function of each token's logits in chunks, and taking its gradient in chunks.

There are two sizes. The head's matrix products want many rows, and work in one buffer of a *block*
of logits. The function makes several tensors as large as its input, so it gets a *slice* of that
block at a time, and the slice's gradient is written over it.

The backward pass computes the logits again. That is saved where the gradient is known ahead but
for a factor: for a sum over the tokens, and for one number a token under a frozen head.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from stepfn.compat import devices, torch_private
from stepfn.errors import LossError
from stepfn.logits.deferred import Head, Program, slopes_of
from stepfn.tensors import ops, pytree
from stepfn.tensors.pytree import Tree

# On the host and on a device. malloc reuses a host slice's memory, where a larger tensor is mapped
# anew and costs as much in page faults as its matrix product.
_SLICE_ELEMENTS = 2**20, 2**25
_MOST_ROWS = 1024  # of a slice
# Each block reads all of the weight, and adds to all of its gradient, so a larger one is faster.
_LEAST_ROWS, _MOST_BYTES = 256, 2**29

Gradients = list[Tensor | None]
Upstream = Sequence[Tensor | None]  # the gradient of each result


def slice_rows(classes: int, device: torch.device) -> int:
    return min(max(_SLICE_ELEMENTS[device.type != "cpu"] // classes, 1), _MOST_ROWS)


def _block_rows(count: int, size: int, weights: Sequence[Tensor]) -> int:
    """A multiple of a slice's `size`, for equal blocks no larger than the weights in fp32."""
    budget = min(4 * sum(x.numel() for x in weights), _MOST_BYTES)
    row_bytes = sum(len(x) * x.element_size() for x in weights)
    blocks = -(-count // max(budget // max(row_bytes, 1), _LEAST_ROWS))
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
    is_users: bool = False,
) -> Tree:
    """`function(*args, **kwargs)`, whose `Deferred` and `ByRow` arguments come `size` rows a time.

    All dimensions of `like` but its last are the tokens. Tokens that are not `counted` must give
    zeros, and may be left out. With a `share`, the result is the sum over the tokens times that.
    """
    tokens, device = like.shape[:-1], like.device
    outside: list[Tensor] = []
    while True:
        program = Program(_with_outside(function, [*map(id, outside)]), device)
        tensors = program.take([outside, *args], kwargs, len(tokens))
        job = _Job(program, size, is_users, tensors)
        flat = counted if counted is None else counted.flatten()
        try:
            with devices.no_autocast(device):
                results = _InChunks.apply(job, flat, share, *tensors)  # type: ignore[no-untyped-call]
            break
        except _Reaches as more:
            outside = [*outside, *more.args]
    found = iter(results if share is not None else [x.unflatten(0, tokens) for x in results])
    # The caller may write to them, and the backward pass wants them as they were.
    return pytree.map_leaves(lambda x: next(found).clone() if x is Tensor else x, job.form)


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
        results, ctx.gradients = _opaquely(job.run, tensors, counted, None, ahead)
        if share is not None:
            results = [results[0].sum() * share]
        ctx.job = job
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(counted, share, *tensors, *(results if job.is_users else ()))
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
            _, gradients = _opaquely(job.run_again, tensors, counted, upstream, first)
        return None, None, None, *gradients


def _times(gradient: Tensor, factor: Tensor) -> Tensor:
    if factor.ndim:
        return gradient.mul_(factor.view(-1, *[1] * (gradient.ndim - 1)))
    return gradient if type(factor) is Tensor and ops.known(factor) == 1 else gradient.mul_(factor)


class _Job:
    """One call of `in_chunks`. It learns the form of the results as it runs."""

    def __init__(self, program: Program, size: int, is_users: bool, tensors: list[Tensor]) -> None:
        self.program, self.size, self.is_users = program, size, is_users
        self.taped = torch.is_grad_enabled()
        self.wanted = [self.taped and x.requires_grad for x in tensors]
        self.form: Tree = None  # with the class `Tensor` for each tensor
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
        if torch_private.is_stand_in(tensors[0]):  # One slice tells a compiler all the forms.
            kept = torch.zeros(self.size, dtype=torch.int64, device=tensors[0].device)
        elif counted is not None and ops.readable(counted):  # Elsewhere it would mean waiting.
            kept = counted.nonzero()[:, 0]
        else:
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
        return [spread(x) for x in results], gradients

    def run_again(
        self, tensors: Sequence[Tensor], counted: Tensor | None, upstream: Upstream, first: Any
    ) -> tuple[None, Gradients]:
        """`first` has the results of the forward pass, if the function is the user's."""
        given = pytree.tensors(upstream)
        if not self.is_users and ops.readable(given[0]):  # Masked tokens need no work.
            flags = [x.reshape(len(x), x[:1].numel()).any(1) for x in given]
            needed = torch.stack(flags).any(0)
            counted = needed if counted is None else needed & counted
        results, gradients = self.run(tensors, counted, upstream)
        assert gradients is not None
        for old, new, slope in zip(first, results, upstream, strict=False):
            if slope is not None and not torch_private.is_stand_in(new):
                ops.require(is_same := old.isclose(new, 1e-2, 1e-4, True).all(), _has_changed)
                if not ops.readable(is_same):
                    min(pytree.tensors(gradients), key=Tensor.numel, default=new).masked_fill_(
                        ~is_same, torch.nan
                    )
        return None, gradients

    def _in_blocks(
        self, tensors: Sequence[Tensor], upstream: Upstream | None, ahead: Tensor | None
    ) -> tuple[list[Tensor], Gradients | None]:
        count, heads, size = self.count(tensors), self.program.heads, self.size
        devices.keep_freed_memory()
        weights = [tensors[head.weight] for head in heads]
        block = _block_rows(count, size, weights)
        # Fresh memory costs a third as much to touch in order as from within a matrix product.
        new = Tensor.new_zeros if tensors[0].is_cpu else Tensor.new_empty
        buffers = [new(x, (min(block, count), len(x))) for x in weights]
        sums, results = _Sums(tensors, self.wanted, count > block), list[Tensor]()
        for start in range(0, max(count, 1), block):
            rows, reached = slice(start, start + block), set()
            logits = [_logits(*pair, tensors, rows) for pair in zip(heads, buffers, strict=True)]
            for first in range(start, max(min(start + block, count), 1), size):
                own = slice(first, first + size)
                parts = [x[first - start :][:size] for x in logits]
                outputs, inputs = self._on_slice(parts, tensors, own, upstream is None)
                # Small tensors that stayed between the large ones would scatter malloc's memory.
                results = results or [x.new_empty(count, *x.shape[1:]) for x in outputs]
                for result, output in zip(results, outputs, strict=True):
                    result[own] = output.detach()
                if ahead is not None and first == 0:
                    live = [x for x in outputs if x.requires_grad]
                    if len(live) == 1 and live[0].shape[1:].numel() == 1:
                        upstream = [ahead.to(x.dtype).expand_as(x) for x in results]
                if upstream is None:
                    continue
                slopes = slopes_of(outputs, inputs, pytree.map_tensors(lambda x: x[own], upstream))  # noqa: B023
                for index, part in enumerate(parts):
                    if (slope := slopes[index]) is not None:
                        reached.add(index)
                    part.zero_() if slope is None else part.copy_(slope)
                for index, slope in enumerate(slopes[len(heads) :]):
                    if slope is not None:
                        total = sums.of(index, wide=not self.program.by_row[index])
                        (total[own] if self.program.by_row[index] else total).add_(slope)
            for index in reached:
                sums.add_head(heads[index], logits[index], rows)
        buffers = logits = parts = inputs = []  # before the sums are narrowed
        return results, None if upstream is None else sums.narrowed()

    def _on_slice(
        self, logits: list[Tensor], tensors: Sequence[Tensor], rows: slice, is_forward: bool
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """The function's outputs, on a tape of their own, and its leaves."""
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
        with torch.set_grad_enabled(self.taped), saved_tensors_hooks(_pack, _unpack):
            result = program(logits, given)
        outputs, leaves = pytree.tensors(result), [*logits, *given]
        if is_forward:
            if self.is_users and _reaches_others(outputs, leaves):
                raise _Reaches(*_found_outside(program, logits, given))
            self.form = pytree.map_tensors(lambda _: Tensor, result)
            flags = self.differentiable or [False] * len(outputs)
            self.differentiable = [
                a or x.requires_grad for a, x in zip(flags, outputs, strict=True)
            ]
        return outputs, leaves


def _logits(head: Head, buffer: Tensor, tensors: Sequence[Tensor], rows: slice) -> Tensor:
    hidden, weight = tensors[head.hidden][rows], tensors[head.weight]
    if head.bias is None:
        return torch.mm(hidden, weight.T, out=buffer[: len(hidden)])
    return torch.addmm(tensors[head.bias], hidden, weight.T, out=buffer[: len(hidden)])


class _Sums:
    """The gradients so far. One that nothing has reached stays `None`."""

    def __init__(self, tensors: Sequence[Tensor], wanted: list[bool], has_blocks: bool) -> None:
        self._tensors, self._wanted, self._has_blocks = tensors, wanted, has_blocks
        self._sums: dict[int, Tensor] = {}

    def of(self, index: int, wide: bool = False) -> Tensor:
        if index not in self._sums:
            x = self._tensors[index]
            self._sums[index] = x.new_zeros(x.shape, dtype=ops.wide(x.dtype) if wide else x.dtype)
        return self._sums[index]

    def add_head(self, head: Head, slope: Tensor, rows: slice) -> None:
        hidden, weight = self._tensors[head.hidden][rows], self._tensors[head.weight]
        if self._wanted[head.hidden]:
            self.of(head.hidden)[rows].addmm_(slope, weight)
        if head.bias is not None and self._wanted[head.bias]:
            self.of(head.bias, wide=True).add_(slope.sum(0))
        if not self._wanted[head.weight]:
            return
        if self._has_blocks and ops.is_half(weight.dtype):
            # The sum is wide. In slabs, its terms take little memory.
            size = slice_rows(weight.shape[1], weight.device) * 8
            totals = self.of(head.weight, wide=True).split(size)
            for total, part in zip(totals, slope.split(size, 1), strict=True):
                total.add_(part.T @ hidden)
        else:
            self.of(head.weight).addmm_(slope.T, hidden)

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


def _has_changed() -> Exception:
    return LossError(
        "The function of per_token() gave another result when the backward pass ran it again. It "
        "must draw no random numbers, and what it reads must not change after the call. Pass "
        "noise as one more tensor, and bind a loop's variable as in `lambda x, t=t: ...`."
    )


# A function may close over tensors that require grad, such as a learnt temperature. Those are found
# when its outputs first lead to one. It then starts again, with them among its arguments.


class _Reaches(Exception):
    """With the tensors."""


class _Swapping(TorchFunctionMode):
    def __init__(self, swap: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._swap = swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.map_tensors(self._swap, (args, kwargs or {}))
        return func(*args, **kwargs)


def _with_outside(function: Callable[..., Tree], ids: list[int]) -> Callable[..., Tree]:
    def run(outside: list[Tensor], *args: Any, **kwargs: Any) -> Tree:
        if not ids:
            return function(*args, **kwargs)
        table = dict(zip(ids, outside, strict=True))
        with _Swapping(lambda x: table.get(id(x), x)):
            return function(*args, **kwargs)

    return run


def _reaches_others(outputs: list[Tensor], leaves: list[Tensor | None]) -> bool:
    ends = [x.variable for x in ops.graph_nodes(*outputs) if hasattr(x, "variable")]
    return not set(map(id, ends)) <= set(map(id, leaves))


def _found_outside(program: Program, logits: list[Tensor], given: Any) -> list[Tensor]:
    found: dict[int, Tensor] = {}

    def note(x: Tensor) -> Tensor:
        return found.setdefault(id(x), x).detach() if x.requires_grad else x

    logits, given = pytree.map_tensors(Tensor.detach, (logits, given))
    with torch.no_grad(), _Swapping(note):
        program(logits, given)
    if not found:
        raise LossError(
            "The function of per_token() hands a tensor from outside that requires grad straight "
            "to a custom autograd function. Pass it `tensor.clone()` instead."
        )
    return [*found.values()]


# To a compiler all of the above is one operator, since the count of chunks shows only as it runs.

_TRACED: list[Callable[[list[Tensor]], list[Tensor]]] = []


def _opaquely(function: Callable[..., Any], *args: Tree) -> Any:
    if not any(map(torch_private.is_stand_in, tensors := pytree.tensors(args))):
        return function(*args)
    forms = {"args": pytree.map_tensors(lambda _: Tensor, args)}

    def filled(name: str, values: list[Tensor]) -> Tree:
        found = iter(values)
        return pytree.map_leaves(lambda x: next(found) if x is Tensor else x, forms[name])

    def flat(values: list[Tensor]) -> list[Tensor]:
        with torch_private.with_autograd(False):
            result = function(*filled("args", values))
        forms["result"] = pytree.map_tensors(lambda _: Tensor, result)
        return pytree.tensors(result)

    _TRACED.append(flat)
    return filled("result", torch.ops.stepfn.in_chunks(len(_TRACED) - 1, tensors))


def _run_traced(index: int, tensors: list[Tensor]) -> list[Tensor]:
    return _TRACED[index](tensors)


torch.library.define("stepfn::in_chunks", "(int index, Tensor[] tensors) -> Tensor[]")
torch.library.impl("stepfn::in_chunks", "default", _run_traced)
torch.library.register_fake("stepfn::in_chunks", _run_traced)
