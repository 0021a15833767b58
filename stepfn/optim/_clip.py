"""Gradient clipping."""

import attrs
from torch import Tensor

from stepfn.errors import check_number
from stepfn.optim._arithmetic import by_parts
from stepfn.optim._transform import Optimizer, Settings, Transform
from stepfn.printing import call_repr
from stepfn.tensors import ops
from stepfn.tensors.pytree import Tree


def clip_by_global_norm(max_norm: float) -> Optimizer:
    """Shrink all gradients together, as `clip_grad_norm_` does. It goes first in a `chain`.

    Args:
        max_norm: The largest norm.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.chain(optim.clip_by_global_norm(2), optim.sgd(1)))
        >>> step(step.init(torch.zeros(())), torch.tensor(50.0))[0].params
        tensor(-2.)
    """
    check_number("max_norm", max_norm, above=0)
    return ClipByGlobalNorm(max_norm)


def clip_by_value(limit: float) -> Optimizer:
    """Clamp each element of the gradients, as `clip_grad_value_` does. It goes first in a `chain`.

    Args:
        limit: The largest magnitude.

    Examples:
        >>> step = sf.make_step(torch.mul, optim.chain(optim.clip_by_value(2), optim.sgd(1)))
        >>> step(step.init(torch.zeros(())), torch.tensor(50.0))[0].params
        tensor(-2.)
    """
    check_number("limit", limit, above=0)
    return ClipByValue(limit)


class Clip(Transform):
    def only_clips(self) -> bool:
        return True

    def is_shardable(self) -> bool:
        return True

    def bare_clip(self) -> Transform:
        return self


@attrs.frozen(repr=False, eq=False)
class ClipByGlobalNorm(Clip):
    max_norm: float

    def __repr__(self) -> str:
        return call_repr(clip_by_global_norm, self)

    def compute(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, settings: Settings
    ) -> tuple[Tree, Tree]:
        return ops.scale(grads, self.factor(ops.global_norm(grads))), opt_state

    def factor(self, norm: Tensor) -> Tensor:
        return ops.hoist((self.max_norm / (norm + 1e-6)).clamp(max=1))


@attrs.frozen(repr=False, eq=False)
class ClipByValue(Clip):
    limit: float

    def __repr__(self) -> str:
        return call_repr(clip_by_value, self)

    def is_elementwise(self) -> bool:
        return True

    def compute(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, settings: Settings
    ) -> tuple[Tree, Tree]:
        return ops.map(by_parts(lambda g: g.clamp(-self.limit, self.limit)), grads), opt_state
