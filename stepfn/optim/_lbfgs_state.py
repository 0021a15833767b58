"""The state of `torch.optim.LBFGS`, to and from tensors of fixed shapes.

torch keeps vectors over all parameters. Here each is split by parameter name, so that a checkpoint
does not depend on their order. Of the history, the first `count` rows are filled, oldest first.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from stepfn.tensors import ops
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree

_VECTORS = ("d", "prev_flat_grad")
_HISTORIES = ("old_dirs", "old_stps")


def first(params: Tree, history_size: int) -> Tree:
    return from_torch({}, params, history_size)


def to_torch(opt_state: Tree, params: Tree) -> dict[str, Any]:
    """In new memory, since torch writes to it."""
    names, count = ops.names(params), int(opt_state["count"])

    def joined(key: str, rows: slice = slice(None)) -> Tensor:
        return torch.cat([opt_state[key][name][rows] for name in names], -1)

    return {
        **{key: opt_state[key].item() for key in ("n_iter", "func_evals", "t")},
        **{key: joined(key) for key in _VECTORS},
        # Each row on its own, since BLAS may round differently at another alignment.
        **{key: [row.clone() for row in joined(key, slice(count))] for key in _HISTORIES},
        "ro": list(opt_state["ro"][:count].clone()),
        "H_diag": opt_state["H_diag"].clone(),
    }


def from_torch(state: dict[str, Any], params: Tree, history_size: int) -> Tree:
    named = by_name(params)
    sizes = [param.numel() * (2 if param.is_complex() else 1) for param in named.values()]
    dtypes = [ops.wide(param.dtype).to_real() for param in named.values()]
    dtype, device = functools.reduce(torch.promote_types, dtypes), next(iter(named.values())).device

    def scalar(value: float | Tensor, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(value, dtype=dtype, device=device).clone()

    def table(rows: list[Tensor], length: int, *shape: int) -> Tensor:
        filled = torch.zeros(length, *shape, dtype=dtype, device=device)
        if rows:
            torch.stack(rows, out=filled[: len(rows)])
        return filled

    def split(vectors: Tensor) -> dict[str, Tensor]:
        return dict(zip(named, vectors.split(sizes, -1), strict=True))

    zeros = functools.partial(torch.zeros, sum(sizes), dtype=dtype, device=device)
    return {
        **{key: scalar(state.get(key, 0), torch.int64) for key in ("n_iter", "func_evals")},
        "t": scalar(state.get("t", 0), ops.precise(device)),
        **{key: split(state[key] if key in state else zeros()) for key in _VECTORS},
        **{key: split(table(state.get(key, []), history_size, sum(sizes))) for key in _HISTORIES},
        "ro": table(state.get("ro", []), history_size),
        "H_diag": scalar(state.get("H_diag", 1), dtype),
        "count": scalar(len(state.get("ro", [])), torch.int64),
    }
