"""`chain`: optimizers one after another."""

from collections.abc import Sequence

import attrs
from torch import Tensor

from stepfn.errors import ArgumentError, CompositionError
from stepfn.optim._decay_mask import Ties
from stepfn.optim._transform import Composite, Optimizer, Settings, Transform, as_transform
from stepfn.optim._update_mask import UpdateMask
from stepfn.tensors.pytree import Tree


def chain(*optimizers: Optimizer) -> Optimizer:
    """Feed each optimizer's updates to the next as its gradients.

    Args:
        *optimizers: In order, such as a clip and then the optimizer that makes the step.

    Raises:
        CompositionError: If two of them make a step, since the second would climb the loss.

    Examples:
        >>> optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(3e-4, weight_decay=0.1))
        chain(clip_by_global_norm(1.0), adamw(0.0003, weight_decay=0.1))
    """
    if not optimizers:
        raise ArgumentError("chain() needs at least one optimizer.")
    links = tuple(map(as_transform, optimizers))
    for link in links:
        link.check_part_of("chain")
    if len(descents := [link for link in links if link.descends()]) > 1:
        raise CompositionError(
            f"{descents[1]} would take the step of {descents[0]} for a gradient, and so climb the "
            "loss.\nKeep one of them, or give each its own parameters with groups()."
        )
    return Chain(links)


@attrs.frozen(repr=False, eq=False)
class Chain(Composite):
    links: tuple[Transform, ...]

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.links))})"

    def children(self) -> Sequence[Transform]:
        return self.links

    def init_state(self, params: Tree) -> Tree:
        return tuple(link.init_state(params) for link in self.links)

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        return {"inner": [link.settings(params, count, ties) for link in self.links]}

    def apply(
        self,
        grads: Tree,
        opt_state: Tree,
        params: Tree,
        count: Tensor,
        settings: Settings,
        moves: UpdateMask | None,
    ) -> tuple[Tree, Tree]:
        states = []
        for link, state, own in zip(self.links, opt_state, settings["inner"], strict=True):
            grads, state = link.apply(grads, state, params, count, own, moves)
            states.append(state)
        return grads, tuple(states)

    def bare_clip(self) -> Transform | None:
        clips = [link.bare_clip() for link in self.links]
        return clips[-1] if all(clips) else None
