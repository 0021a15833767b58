"""Dropout in a tensor-parallel model.

The ranks of a model axis draw the same numbers, as they must for an activation that all of them
hold whole. For one that is sharded, each part would so get the same mask. Such an activation is an
ordinary tensor, so one forward pass finds them by their values, which differ between the ranks.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from stepfn.comm.group import RankGroup
from stepfn.compat import torch_private
from stepfn.errors import ModelError, users_line
from stepfn.model.module import ModuleSkeleton
from stepfn.tensors.sharding import is_dtensor

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_NOISES = (torch.rand_like, torch.randn_like, torch.bernoulli, torch.dropout)
_SAMPLE = 256


def give_own_masks(
    skeleton: ModuleSkeleton, group: Any, forward_pass: Callable[[], object]
) -> None:
    """Have each dropout layer on a sharded activation draw masks for all parts, and use one."""
    watch = _Watch(RankGroup(group))
    layers = {m: name for name, m in skeleton.root.named_modules() if torch_private.is_dropout(m)}
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(watch.enter))
            hooks.enter_context(layer.register_forward_hook(watch.leave))
        with watch:
            forward_pass()
    for site, verdicts in watch.is_sharded.items():
        if True in verdicts and (isinstance(site, str) or False in verdicts):
            where = site if isinstance(site, str) else f" in {layers[site]!r}"
            raise ModelError(
                f"The model draws random numbers{where} for a sharded activation, and each rank's "
                "part would get the same ones. Give that activation an nn.Dropout layer of its "
                "own, or set this probability to 0."
            )
    for site, verdicts in watch.is_sharded.items():
        if True in verdicts and isinstance(site, nn.Module) and "forward" not in vars(site):
            own = functools.partial(_own_part, site, dist.get_rank(group), group.size())
            skeleton.replace_forward(layers[site], own)


def _own_part(layer: nn.Module, rank: int, ranks: int, input: Any) -> Any:
    part = input.to_local() if is_dtensor(input) else input
    part = type(layer).forward(layer, torch.cat([part] * ranks)).chunk(ranks)[rank].clone()
    if not is_dtensor(input):
        return part
    placed = input.device_mesh, input.placements
    return type(input).from_local(part, *placed, shape=input.shape, stride=input.stride())


class _Watch(TorchFunctionMode):
    def __init__(self, ranks: RankGroup) -> None:
        super().__init__()
        self.is_sharded: dict[nn.Module | str, set[bool]] = {}  # by layer, or else by line
        self._ranks = ranks
        self._layer: nn.Module | None = None

    def enter(self, layer: nn.Module, _: object) -> None:
        self._layer = layer

    def leave(self, *_: object) -> None:
        self._layer = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and _draws(func, args, kwargs or {}):
            site = self._layer or users_line()
            self.is_sharded.setdefault(site, set()).add(self._differs(args[0]))
        return func(*args, **(kwargs or {}))

    def _differs(self, tensor: Any) -> bool:
        if is_dtensor(tensor):
            return any(placement.is_shard() for placement in tensor.placements)
        values = tensor.detach().clone().flatten()  # A view would not wait for its all-reduce.
        sample = values[:: max(1, len(values) // _SAMPLE) | 1].float().cpu()
        first, *others = self._ranks.gather(sample)
        return not all(
            x.shape == first.shape and torch.allclose(x, first, 1e-3, 1e-6, equal_nan=True)
            for x in others
        )


def _draws(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    if func is F.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if func in _DROPOUTS:
        given = inspect.signature(func).bind(*args, **kwargs)
        given.apply_defaults()
        return bool(given.arguments["p"] and given.arguments["training"])
    return func in _NOISES and all(args[1:]) and kwargs.get("generator") is None
