"""A program's operators in few kernels, which inductor builds.

On a GPU each operator would read and write all of a slice, and together they would take longer
than the head's matrix products. Compiling takes seconds, so it is kept for large logits.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.errors import warn
from stepfn.logits.deferred import Program, slopes_of
from stepfn.tensors import pytree
from stepfn.tensors.pytree import Tree

_DEVICES = {"cuda"}
_LEAST_ELEMENTS = 2**25  # of all the logits
_TRIED_ROWS = 4

_compiled: dict[Hashable, Callable[..., Tree] | None] = {}  # `None` for one that has failed


def compiles_on(device: torch.device) -> bool:
    return device.type in _DEVICES


def is_worth_it(weight: Tensor, rows: int) -> bool:
    is_large = rows * len(weight) >= _LEAST_ELEMENTS
    return is_large and compiles_on(weight.device) and not torch_private.is_stand_in(weight)


def _call(program: Program, logits: Sequence[Tensor], tensors: Sequence[Any]) -> Tree:
    return program(logits, tensors)


def run(program: Program, logits: Sequence[Tensor], tensors: Sequence[Any], tried: bool) -> Tree:
    """`program(logits, tensors)`. If it is to be `tried`, its first call is checked."""
    key = program.outline(), *[(x.shape[1], x.dtype, x.requires_grad) for x in logits]
    if len(logits[0]) < _TRIED_ROWS or _compiled.get(key, _call) is None:
        return program(logits, tensors)
    for x, by_row in zip(tensors, program.by_row, strict=True):
        if by_row and x is not None:
            torch_private.let_sizes_vary(x, [0])
    for x in logits:
        torch_private.let_sizes_vary(x, [0])
    try:
        if (compiled := _compiled.get(key)) is None:
            compiled = torch.compile(torch_private.twin_of(_call), fullgraph=True)
            if tried:
                _compare(compiled, program, logits, tensors)
            _compiled[key] = compiled
        return compiled(program, logits, tensors)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    result = program(logits, tensors)  # which raises, if the fault was the loss's own
    _compiled[key] = None
    warn(f"The loss on a fused head runs uncompiled, which costs time and memory ({cause}).")
    return result


def _compare(
    compiled: Callable[..., Tree], program: Program, logits: Sequence[Tensor], tensors: Any
) -> None:
    """On the first rows, since the operators one by one would take much memory for all."""

    def first_rows(result: Tree, leaves: Sequence[Tensor]) -> list[Tensor]:
        outputs = [x for x in pytree.tensors(result) if x.is_floating_point()]
        slopes = slopes_of(outputs, leaves, [*map(torch.ones_like, outputs)])
        found = pytree.tensors((outputs, slopes))
        return [x[:_TRIED_ROWS].detach().float().nan_to_num(0, 0, 0) for x in found]

    few, pairs = [x[:_TRIED_ROWS] for x in logits], zip(tensors, program.by_row, strict=True)
    given = [x[:_TRIED_ROWS] if by_row and x is not None else x for x, by_row in pairs]
    rounding = max(1e-4, *[torch.finfo(x.dtype).eps for x in logits])
    found = first_rows(compiled(program, logits, tensors), logits)
    for own, expected in zip(found, first_rows(program(few, given), few), strict=True):
        if (own - expected).norm() > 0.05 * expected.norm() + rounding:
            raise RuntimeError("its kernels give a different result")
