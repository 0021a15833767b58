"""Gradient clipping."""

import attrs
from torch import Tensor

from .. import _tree
from .._errors import check_number
from .._pytree import Tree
from ._transform import Optimizer, Settings, Transform, call_repr


def clip_by_global_norm(max_norm: float) -> Optimizer:
    """Shrink all gradients together to a norm of `max_norm`, as `clip_grad_norm_` does."""
    check_number("max_norm", max_norm, above=0)
    return ClipByGlobalNorm(max_norm)


@attrs.frozen(repr=False, eq=False)
class ClipByGlobalNorm(Transform):
    max_norm: float

    def __repr__(self) -> str:
        return call_repr(clip_by_global_norm, self)

    def _update(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, settings: Settings
    ) -> tuple[Tree, Tree]:
        factor = _tree.hoist((self.max_norm / (_tree.global_norm(grads) + 1e-6)).clamp(max=1))
        return _tree.scale(grads, factor), opt_state
