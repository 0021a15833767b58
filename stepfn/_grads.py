"""What a gradient function returns."""

from typing import Any

import attrs
import torch
from torch import Tensor

from . import _pytree, _torch, _tree
from ._errors import ArgumentError
from ._loss import as_metrics, as_weight
from ._packed import Layout, Packed, unpack
from ._pytree import Tree
from ._state import TrainState

_FIELDS = ("sums", "used", "total", "weight", "metrics", "buffers", "carry")


@attrs.frozen(init=False, eq=False, repr=False)
class Grads:
    """Summed gradients, with the total and the weight of the loss that they come from.

    `metrics` are means over `weight`. `buffers` and `carry` are as the forward pass left them.
    """

    # The sums are `_raw * _factor`. Whoever reads them next multiplies, which saves a pass over
    # memory. Both trees are `None` under `eval_step`.
    _raw: Packed | None
    _factor: Tensor
    _used: Packed | None
    total: Tensor
    weight: Tensor
    metrics: dict[str, Tensor]
    buffers: dict[str, Tensor]
    carry: Tree
    _shares: dict[str, Tensor]  # the weights of metrics that only some of the parts reported
    _lent: list[tuple[Tree, object]]  # the sums, once asked for, and marks that show an edit

    def __init__(self, **fields: Any) -> None:
        fields.setdefault("lent", [])
        for alias, name in _ATTRIBUTES.items():
            object.__setattr__(self, name, fields[alias])

    @property
    def sums(self) -> Tree:
        """The gradient of `total`, shaped like the parameters: fp32 or wider, never scaled."""
        if self._raw is None:
            return {}
        if _torch.tracing():
            return self._times(self._factor).tree()
        if not self._lent:
            sums = self._times(self._factor).tree()
            self._lent.append((sums, _marks(sums)))
        return self._lent[0][0]

    @property
    def used(self) -> Tree:
        """A bool per parameter: whether the loss reached it. Unused ones stand still."""
        return {} if self._used is None else _tree.clone(self._used).tree()

    def mean(self) -> Tree:
        """The gradient of `total / weight`, and zeros if the weight is zero."""
        if self._raw is None:
            return {}
        return self._times(_tree.divide(self._factor, self.weight) * (self.weight != 0)).tree()

    def replace(self, **changes: Any) -> "Grads":
        """These gradients with some fields changed."""
        for name in changes:
            if name not in _FIELDS:
                raise ArgumentError(f"Grads has no field {name!r}; it has {', '.join(_FIELDS)}.")
        device = self.total.device
        sums, used = changes.pop("sums", None), changes.pop("used", None)
        if self._raw is not None and sums is not None:
            changes["raw"] = _pack_sums(self._raw.layout, sums, device)
            changes["factor"] = torch.ones_like(self._factor)
        if self._used is not None and used is not None:
            changes["used"] = _pack_used(self._used.layout, used, device)
        if "total" in changes:
            changes["total"] = _tree.widen(torch.as_tensor(changes["total"], device=device))
        if "weight" in changes:
            changes["weight"] = as_weight(changes["weight"], self.total)
        if "metrics" in changes:
            changes["metrics"] = as_metrics(changes["metrics"], device)
        return self._with(**changes)

    def __repr__(self) -> str:
        return f"Grads(total={self.total}, weight={self.weight}, metrics={list(self.metrics)})"

    def _with(self, **changes: Any) -> "Grads":
        fields = {alias: getattr(self, name) for alias, name in _ATTRIBUTES.items()}
        if "raw" in changes:
            fields["lent"] = []
        return Grads(**{**fields, **changes})

    def _edited(self) -> bool:
        """Whether someone has written to `sums`, which is only a copy."""
        return any(_marks(sums) != marks for sums, marks in self._lent)

    def _times(self, factor: Tensor) -> Packed:
        """`_raw * factor`, in new buffers."""
        packed: Packed = _tree.map(lambda raw: _tree.weigh(raw, factor), self._raw)
        return packed


_ATTRIBUTES = {field.name.lstrip("_"): field.name for field in attrs.fields(Grads)}


def _marks(tree: Tree) -> object:
    return [(x.data_ptr(), _torch.version(x)) for x in _pytree.tensors(tree)]


def empty_grads(state: TrainState) -> Grads:
    """What a batch without examples gives."""
    layout, device = state._skeleton.layout, state._device
    zero = torch.zeros((), dtype=_tree.wide(layout.dtypes[0]).to_real(), device=device)
    return Grads(
        raw=layout.zeros(device) if state.training else None,
        factor=zero.clone(),
        used=layout.flags((False,) * len(layout.names), device) if state.training else None,
        total=zero,
        weight=torch.zeros((), dtype=torch.int64, device=device),
        metrics={},
        buffers=state.buffers,
        carry=state.carry,
        shares={},
    )


def _pack_sums(layout: Layout, sums: Tree, device: torch.device) -> Packed:
    if fault := _pytree.mismatch("sums", sums, layout.like, dtypes=False):
        raise ArgumentError(f"{fault}: sums must be shaped like state.params.")
    leaves = zip(layout.flatten(sums), _pytree.leaves(layout.like), strict=True)
    return layout.pack([leaf.to(_tree.wide(param.dtype)) for leaf, param in leaves], device)


def _pack_used(layout: Layout, used: Tree, device: torch.device) -> Packed:
    flags = _pytree.map_leaves(lambda x: torch.as_tensor(x, device=device).bool(), unpack(used))
    if not layout.matches(flags) or any(flag.ndim for flag in _pytree.leaves(flags)):
        raise ArgumentError("used must hold one bool for each leaf of state.params.")
    return layout.pack_scalars(layout.flatten(flags))
