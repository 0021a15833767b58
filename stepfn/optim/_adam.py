"""Adam and AdamW."""

import attrs
import torch
from torch import Tensor

from .. import _torch, _tree
from .._errors import check_flag, check_number
from .._packed import Packed
from .._pytree import Tree
from ._arithmetic import average, average_square, by_parts, sqrt
from ._descent import Descent, check_betas
from ._mask import Mask, ModelNames, as_mask, check_mask
from ._schedules import Rate, check_rate, rate_at
from ._transform import Optimizer, Settings, call_repr

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_DECAYS = 2**62  # a flag above any step count


def adam(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    mask: Mask | None = None,
) -> Optimizer:
    """`torch.optim.Adam`, whose weight decay is added to the gradient. See `adamw` for `mask`."""
    return Adam(lr, betas, eps, weight_decay, amsgrad, maximize, mask, decoupled=False)


def adamw(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    mask: Mask | None = None,
) -> Optimizer:
    """`torch.optim.AdamW`. `lr` is a number or a function of the count of applied updates.

    `mask` says which parameters decay: a collection of names, or a function from a name to a bool.
    """
    return Adam(lr, betas, eps, weight_decay, amsgrad, maximize, mask, decoupled=True)


@attrs.frozen(repr=False, eq=False)
class Adam(Descent):
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    amsgrad: bool
    maximize: bool
    mask: Mask | None = attrs.field(converter=as_mask)
    decoupled: bool

    def __attrs_post_init__(self) -> None:
        check_rate("lr", self.lr)
        check_betas(self.betas)
        check_number("eps", self.eps)
        check_number("weight_decay", self.weight_decay)
        check_flag("amsgrad", self.amsgrad)
        check_flag("maximize", self.maximize)

    def __repr__(self) -> str:
        return call_repr(adamw if self.decoupled else adam, self)

    def _check_names(self, model: ModelNames) -> None:
        if isinstance(self.mask, frozenset):
            check_mask(self.mask, model)

    def _init(self, params: Tree) -> Tree:
        moments = _MOMENTS if self.amsgrad else _MOMENTS[:2]
        return {"step": _tree.counts(params), **{name: _tree.zeros(params) for name in moments}}

    def _settings(self, params: Tree, count: Tensor) -> Settings:
        mask, names = self.mask, _tree.names(params)
        if mask is None:
            decays = (True,) * len(names)
        else:
            decays = tuple(bool(mask(name)) if callable(mask) else name in mask for name in names)
        return {"lr": rate_at(self.lr, count)[None], "decays": _tree.flags(params, decays)}

    def _update(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, settings: Settings
    ) -> tuple[Tree, Tree]:
        lr, (beta1, beta2) = settings["lr"][0], self.betas
        decay = _tree.map(lambda flag: flag.to(lr.dtype) * self.weight_decay, settings["decays"])
        if self.maximize:
            grads = _tree.map(torch.neg, grads)
        if self.weight_decay and not self.decoupled:
            grads = _tree.map(_tree.add_times, grads, params, decay)

        step = _tree.map(lambda n: n + 1, opt_state["step"])
        mean = average(opt_state["exp_avg"], grads, beta1)
        square = average_square(opt_state["exp_avg_sq"], grads, beta2)
        new_state = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = _tree.map(by_parts(torch.maximum), opt_state["max_exp_avg_sq"], square)
            new_state["max_exp_avg_sq"] = square

        def descend(mean: Tensor, square: Tensor, step: Tensor) -> Tensor:
            # lr * (mean / bias1) / (sqrt(square / bias2) + eps), with the scalars gathered.
            bias1, root2 = 1 - beta1 ** step.to(lr.dtype), (1 - beta2 ** step.to(lr.dtype)).sqrt()
            size = _tree.hoist((-lr * root2 / bias1).to(mean.dtype))
            # The floor keeps 0 / 0 out of a packed tree's padding when eps is 0.
            eps = (self.eps * root2).to(mean.dtype).clamp(min=torch.finfo(mean.dtype).tiny)
            return mean / (sqrt(square) + _tree.hoist(eps)) * size

        updates = _tree.map(by_parts(descend), mean, square, step)
        if self.weight_decay and self.decoupled:
            updates = _tree.map(
                _tree.add_times, updates, params, _tree.map(lambda d: -lr * d, decay)
            )
        return updates, new_state

    def _can_write(self, params: Packed) -> bool:
        return self.eps > 0 and set(params.layout.dtypes) <= {torch.float32, torch.float64}

    def _write(
        self,
        grads: Packed,
        opt_state: Tree,
        params: Packed,
        used: Packed,
        settings: Settings,
        norm: Tensor | None,
    ) -> None:
        trees = [params, grads, *(opt_state.get(name) for name in _MOMENTS)]
        for group, steps in enumerate(opt_state["step"].buffers):
            moves, decays = used.buffers[group], settings["decays"].buffers[group]
            steps += moves
            # The kernel takes one step count and one decay, so it gets runs of rows that agree.
            kinds, lengths = (
                (steps * moves).add(decays, alpha=_DECAYS).unique_consecutive(False, True)
            )
            start = 0
            for kind, length in zip(kinds.tolist(), lengths.tolist(), strict=True):
                rows, start = slice(start, start + length), start + length
                if step := kind % _DECAYS:
                    tensors = [[tree.buffers[group][rows]] if tree else [] for tree in trees]
                    _torch.fused_adam(
                        self.decoupled,
                        [*tensors, [torch.full((), step, dtype=torch.float32, device="cpu")]],
                        lr=settings["lr"].item(),
                        beta1=self.betas[0],
                        beta2=self.betas[1],
                        weight_decay=self.weight_decay * (kind // _DECAYS),
                        eps=self.eps,
                        amsgrad=self.amsgrad,
                        maximize=self.maximize,
                    )
