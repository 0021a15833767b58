"""Adafactor and Muon, whose updates need each parameter's shape."""

import math
from collections.abc import Callable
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
    packed_as,
    per_tensor,
    signed,
)
from stepfn.optim._schedules import Rate, Schedule
from stepfn.optim._transform import Mask, Optimizer, Settings, Updates
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, layout_of
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import ShardInfo


def adafactor(
    lr: Rate = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: float | Schedule = 0.0,
    *,
    maximize: bool = False,
    mask: Mask | None = None,
) -> Optimizer:
    """`torch.optim.Adafactor`, as a pure optimizer.

    With sharding, each rank keeps its part of each factor, and a copy of any factor that averages
    over the sharded dimension. An update makes up to four small all-reduces per tensor and mesh
    axis, and gathers nothing.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        beta2_decay: The newest square counts by the count of updates to this power.
        eps: The floors for the estimate of squares, and for a parameter's scale.
        d: An update whose root mean square is above this is clipped.
        weight_decay: Each update shrinks the parameters by `lr` times this. It may be a schedule.
        maximize: Climb the loss.
        mask: Which parameters decay: a collection of names, or a function from a name to a bool.

    Raises:
        ArgumentError: From `init`, for a complex parameter.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.adafactor(0.5))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-0.0005)
    """
    if not (isinstance(beta2_decay, Real) and beta2_decay <= 0):
        raise ArgumentError(f"beta2_decay must be a number, at most 0, not {beta2_decay!r}.")
    check_length("eps", eps, 2)
    if eps[0] is not None:
        check_number("eps[0]", eps[0])
    check_number("eps[1]", eps[1])
    if not (isinstance(d, Real) and d >= 1):
        raise ArgumentError(f"d must be a number, at least 1, not {d!r}.")
    check_flag("maximize", maximize)
    return Adafactor(lr, beta2_decay, eps, d, maximize, weight_decay=weight_decay, mask=mask)


@attrs.frozen(repr=False, eq=False)
class Adafactor(Descent):
    """A vector is not factored: its `row_var` is its whole variance, and `col_var` goes unread."""

    beta2_decay: float
    eps: tuple[float | None, float]
    d: float
    maximize: bool

    made_by = staticmethod(adafactor)

    def init_state(self, params: Tree) -> Tree:
        check_real("adafactor", params)
        rows = _first_variance(params, _row_means, lambda ndim: max(ndim - 1, 1))
        columns = _first_variance(params, _column_means, lambda ndim: max(ndim - 2, 0))
        return {"step": ops.counts(params), "row_var": rows, "col_var": columns}

    def compute(self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings) -> Updates:
        lr = settings["lr"][0]
        grads = ops.map(ops.widen, signed(grads, self.maximize))
        step = ops.map(lambda n: n + 1, opt_state["step"])
        share = ops.map(lambda n: n.to(lr.dtype) ** self.beta2_decay, step)
        rate = ops.map(lambda n: torch.minimum(lr, n.to(lr.dtype).rsqrt()), step)

        rows = _blended(opt_state["row_var"], per_tensor(_row_means, grads), share)
        columns = _blended(opt_state["col_var"], per_tensor(_column_means, grads), share)
        updates = packed_as(grads, per_tensor(self._descend, grads, params, rows, columns, rate))
        new_state = {"step": step, "row_var": rows, "col_var": columns}
        return self.decayed(updates, params, settings), new_state

    def _descend(
        self,
        grad: Tensor,
        info: ShardInfo,
        param: Tensor,
        rows: Tensor,
        columns: Tensor,
        rate: Tensor,
    ) -> Tensor:
        eps = torch.finfo(param.dtype).eps if self.eps[0] is None else self.eps[0]
        tiny, variance = torch.finfo(grad.dtype).tiny, rows
        if grad.ndim > 1:
            variance = rows * columns / info.mean(rows, -2).clamp(min=max(eps, tiny))
        direction = grad * variance.clamp(min=max(eps * eps, tiny)).rsqrt()
        size = info.rms(ops.widen(param)).clamp(min=self.eps[1])
        size = size / (info.rms(direction) / self.d).clamp(min=1)
        return direction * ops.hoist(size * -rate.to(size.dtype))


def _row_means(grad: Tensor, info: ShardInfo) -> Tensor:
    return info.mean(grad.square(), -1) if grad.ndim > 1 else grad.square()


def _column_means(grad: Tensor, info: ShardInfo) -> Tensor:
    return info.mean(grad.square(), -2) if grad.ndim > 1 else grad.new_zeros(())


def _first_variance(
    params: Tree, means: Callable[..., Tensor], lost_dim: Callable[[int], int]
) -> Tree:
    """Zeros, which are sharded as the parameters are, except along the dimension that is lost."""
    if not isinstance(params, FlatTree) or (spec := params.layout.shard_spec) is None:
        return per_tensor(means, ops.zeros(params))
    like = per_tensor(means, ops.zeros(params.layout.like))
    spec = spec.reduced([lost_dim(len(shape)) for shape in params.layout.shapes])
    return layout_of(like, spec).zeros(params.device)


def _blended(old: Tree, new: Tree, share: Tree) -> Tree:
    def blend(old: Tensor, _: ShardInfo, new: Tensor, share: Tensor) -> Tensor:
        return old.lerp(new, share.to(old.dtype))

    return packed_as(old, per_tensor(blend, old, new, share))


_ADJUSTMENTS = (None, "original", "match_rms_adamw")


def muon(
    lr: Rate = 1e-3,
    weight_decay: float | Schedule = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    mask: Mask | None = None,
) -> Optimizer:
    """`torch.optim.Muon`, for matrices. `groups` gives the rest to another optimizer.

    Like torch's, it orthogonalizes in bf16, so results on different devices or under `vmap` agree
    only to bf16 rounding. With sharding, each rank keeps its part of the momentum, gathers one
    matrix at a time in bf16, and orthogonalizes every matrix.

    Args:
        lr: The learning rate: a number, or a schedule of the count of applied updates.
        weight_decay: Each update shrinks the parameters by `lr` times this. It may be a schedule.
        momentum: The decay of the velocity.
        nesterov: Use Nesterov's momentum.
        ns_coefficients: Those of the Newton-Schulz polynomial, which orthogonalizes the update.
        eps: The floor for the update's norm before that.
        ns_steps: The count of Newton-Schulz iterations.
        adjust_lr_fn: How the rate follows a matrix's shape: `"original"` or `"match_rms_adamw"`.
        mask: Which parameters decay: a collection of names, or a function from a name to a bool.

    Raises:
        ArgumentError: From `init`, for a parameter that is no real matrix.

    Examples:
        >>> optim.groups({"blocks.*.weight": optim.muon(0.02)}, default=optim.adamw(3e-4))
        groups({'blocks.*.weight': muon(0.02)}, default=adamw(0.0003))
    """
    check_number("momentum", momentum, below=1)
    check_flag("nesterov", nesterov)
    check_length("ns_coefficients", ns_coefficients, 3)
    if not all(isinstance(c, Real) and math.isfinite(c) for c in ns_coefficients):
        raise ArgumentError(f"ns_coefficients must be finite numbers, not {ns_coefficients!r}.")
    check_number("eps", eps)
    check_count("ns_steps", ns_steps, least=0)
    if adjust_lr_fn not in _ADJUSTMENTS:
        raise ArgumentError(f"adjust_lr_fn must be one of {_ADJUSTMENTS}, not {adjust_lr_fn!r}.")
    return Muon(
        lr,
        momentum,
        nesterov,
        ns_coefficients,
        eps,
        ns_steps,
        adjust_lr_fn,
        weight_decay=weight_decay,
        mask=mask,
    )


@attrs.frozen(repr=False, eq=False)
class Muon(Descent):
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    eps: float
    ns_steps: int
    adjust_lr_fn: str | None

    made_by = staticmethod(muon)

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
        return self.decayed(updates, params, settings), {"momentum_buffer": velocity}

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
