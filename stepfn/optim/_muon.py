"""Muon."""

import math
from numbers import Real

import attrs
import torch
from torch import Tensor

from stepfn.compat.devices import device_ops
from stepfn.errors import ArgumentError, check_count, check_flag, check_number
from stepfn.optim._descent import (
    Descent,
    average,
    check_length,
    check_real,
    decayed,
    packed_as,
    per_tensor,
)
from stepfn.optim._schedules import Rate, check_rate
from stepfn.optim._transform import Optimizer, Settings, Updates
from stepfn.printing import call_repr
from stepfn.tensors import ops
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import ShardInfo

_ADJUSTMENTS = (None, "original", "match_rms_adamw")


def muon(
    lr: Rate = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Optimizer:
    """`torch.optim.Muon`, for matrices. `groups` gives the rest to another optimizer.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        weight_decay: Each update shrinks the parameters by `lr` times this.
        momentum: The decay of the velocity.
        nesterov: Use Nesterov's momentum.
        ns_coefficients: Those of the Newton-Schulz polynomial, which orthogonalizes the update.
        eps: The floor for the update's norm before that.
        ns_steps: The count of Newton-Schulz iterations.
        adjust_lr_fn: How the rate follows a matrix's shape: `"original"` or `"match_rms_adamw"`.

    Raises:
        ArgumentError: From `init`, for a parameter that is no real matrix.

    Examples:
        >>> optim.groups({"blocks.*.weight": optim.muon(0.02)}, default=optim.adamw(3e-4))
        groups({'blocks.*.weight': muon(0.02)}, default=adamw(0.0003))
    """
    check_rate("lr", lr)
    check_number("weight_decay", weight_decay)
    check_number("momentum", momentum, below=1)
    check_flag("nesterov", nesterov)
    check_length("ns_coefficients", ns_coefficients, 3)
    if not all(isinstance(c, Real) and math.isfinite(c) for c in ns_coefficients):
        raise ArgumentError(f"ns_coefficients must be finite numbers, not {ns_coefficients!r}.")
    check_number("eps", eps)
    check_count("ns_steps", ns_steps, least=0)
    if adjust_lr_fn not in _ADJUSTMENTS:
        raise ArgumentError(f"adjust_lr_fn must be one of {_ADJUSTMENTS}, not {adjust_lr_fn!r}.")
    return Muon(lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn)


@attrs.frozen(repr=False, eq=False)
class Muon(Descent):
    weight_decay: float
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    eps: float
    ns_steps: int
    adjust_lr_fn: str | None

    def __repr__(self) -> str:
        return call_repr(muon, self)

    def init_state(self, params: Tree) -> Tree:
        check_real("muon", params)
        for name, param in by_name(params).items():
            if param.ndim != 2:
                raise ArgumentError(
                    f"muon() takes only matrices, but {name!r} has shape {tuple(param.shape)}. "
                    "Give it the hidden layers' weights, and the rest to another optimizer: "
                    "groups({'blocks.*.linear.weight': muon()}, default=adamw())."
                )
        return {"momentum_buffer": ops.zeros(params)}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        lr = settings["lr"][0]
        velocity = average(opt_state["momentum_buffer"], grads, self.momentum)
        ahead = average(velocity, grads, self.momentum) if self.nesterov else velocity
        updates = ops.scale(packed_as(ahead, per_tensor(self._direction, ahead)), -lr)
        return decayed(updates, params, lr, self.weight_decay), {"momentum_buffer": velocity}

    def _direction(self, part: Tensor, info: ShardInfo) -> Tensor:
        """A sharded matrix is gathered in bf16, and each rank keeps its part of the result."""
        rows, columns = info.shape
        # Hoisted, here and below, so that a compiler rounds to bf16 where torch does.
        matrix = info.whole(ops.hoist(part.bfloat16()))
        flat = self._orthogonal(matrix.T).T if rows > columns else self._orthogonal(matrix)
        flat = info.part(flat).to(part.dtype)
        if self.adjust_lr_fn == "match_rms_adamw":
            return flat * (0.2 * math.sqrt(max(rows, columns)))
        return flat * math.sqrt(max(1, rows / columns))

    def _orthogonal(self, x: Tensor) -> Tensor:
        """Newton-Schulz steps on a wide matrix, which bring every singular value near 1."""
        linear, cubic, quintic = self.ns_coefficients
        norm = ops.hoist(torch.linalg.vector_norm(x))
        x = x / ops.hoist(norm.clamp(min=max(self.eps, torch.finfo(x.dtype).tiny)))
        addmm = device_ops(x.device).addmm
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = addmm(x, addmm(gram, gram, gram, cubic, quintic), x, linear)
        return x
