"""`chain`: optimizers one after another."""

from typing import Any

import attrs
import torch
from torch import Tensor

from .._errors import ArgumentError, CompositionError
from .._packed import Packed
from .._pytree import Tree
from ._adam import Adam
from ._clip import ClipByGlobalNorm
from ._sgd import Sgd
from ._transform import Optimizer, Settings, Transform, as_transform


def chain(*optimizers: Optimizer) -> Optimizer:
    """Feed each optimizer's updates to the next as its gradients.

    >>> from stepfn import optim
    >>> optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(3e-4, weight_decay=0.1))
    chain(clip_by_global_norm(1.0), adamw(0.0003, weight_decay=0.1))
    """
    if not optimizers:
        raise ArgumentError("chain() needs at least one optimizer.")
    result = Chain(tuple(map(as_transform, optimizers)))
    if len(descents := [link for link in _links(result) if isinstance(link, Sgd | Adam)]) > 1:
        raise CompositionError(
            f"{descents[1]} would take the step of {descents[0]} for a gradient, and so climb the "
            "loss.\nKeep one of them."
        )
    return result


def _links(transform: Transform) -> list[Transform]:
    if not isinstance(transform, Chain):
        return [transform]
    return [link for inner in transform.links for link in _links(inner)]


def only_clips(transform: Transform) -> bool:
    return all(isinstance(link, ClipByGlobalNorm) for link in _links(transform))


@attrs.frozen(repr=False, eq=False)
class Chain(Transform):
    links: tuple[Transform, ...]

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.links))})"

    def init(self, params: Tree) -> Tree:
        return tuple(link.init(params) for link in self.links)

    def _settings(self, params: Tree, count: Tensor) -> Settings:
        return [link._settings(params, count) for link in self.links]

    def _update(
        self, grads: Tree, opt_state: Tree, params: Tree, count: Tensor, settings: Settings
    ) -> tuple[Tree, Tree]:
        states = []
        for link, state, own in zip(self.links, opt_state, settings, strict=True):
            grads, state = link._update(grads, state, params, count, own)
            states.append(state)
        return grads, tuple(states)

    def _can_write(self, params: Packed) -> bool:
        return all(map(only_clips, self.links[:-1])) and self.links[-1]._can_write(params)

    def _write(
        self, grads: Packed, opt_state: Tree, params: Packed, used: Packed, settings: Settings
    ) -> None:
        for clip, state, own in zip(self.links[:-1], opt_state, settings, strict=False):
            grads, _ = clip._update(grads, state, params, torch.zeros(()), own)
        self.links[-1]._write(grads, opt_state[-1], params, used, settings[-1])

    def _rate(self, settings: Settings) -> Tensor | None:
        rates = [link._rate(own) for link, own in zip(self.links, settings, strict=True)]
        return next((rate for rate in rates if rate is not None), None)

    def _user_code(self) -> list[Any]:
        return [code for link in self.links for code in link._user_code()]
