"""The skeleton for `as_loss`: the user's own module, and no copy of it.

For a pass its trained parameters make way for aliases of the same memory. So nothing that hangs on
the real ones, such as `.grad` or the hooks of DDP, hears of a microbatch.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from stepfn.errors import LossError
from stepfn.model.attributes import Tables
from stepfn.model.module import ModuleSkeleton
from stepfn.model.skeleton import Buffers, Skeleton
from stepfn.tensors import pytree
from stepfn.tensors.flat import layout_of
from stepfn.trial.compare import is_running


class LiveSkeleton(ModuleSkeleton):
    """One call's view of the module. Frozen parameters stay where they are, and in no state."""

    is_live = True

    def __init__(self, model: nn.Module) -> None:
        self.params = {name: x for name, x in model.named_parameters() if x.requires_grad}
        Skeleton.__init__(self, layout_of(self.params))
        self.name, self.root = type(model).__name__, model
        self.buffers_like = {name: x for name, x in model.named_buffers() if _can_be_refilled(x)}
        self._holes = {**self.params, **self.buffers_like}
        self._hooks = {name: [] for name in self.params}  # They run in the caller's backward pass.
        self._users = {
            name: SimpleNamespace(attributes=tuple(vars(x).items()), hooks=())
            for name, x in self.params.items()
        }
        self._patches, self._reshaped = [], set[str]()
        self._survey()

    def _may_hold_tensors(self, attribute: object) -> bool:
        """This is asked in every call, so a vocabulary or a dataset is not searched."""
        if isinstance(attribute, list | tuple | dict):
            return 0 < len(attribute) <= len(self._holes)
        return isinstance(attribute, Tensor)

    @functools.cached_property
    def _attributes(self) -> Tables:
        return Tables(self.root, deep=False)  # A host's module reaches its trainer and its data.

    @contextmanager
    def bound(self, params: Sequence[Tensor], buffers: Buffers, training: bool) -> Iterator[Any]:
        """In the module's present modes. Only what a trial does to its attributes is undone."""
        tensors = {**dict(zip(self.layout.names, params, strict=True)), **buffers}
        aliases = {
            name: x
            for name, x in tensors.items()
            if isinstance(x, nn.Parameter) and x.data_ptr() == self._holes[name].data_ptr()
        }
        reshaped = []
        with ExitStack() as stack:
            if is_trial := is_running():
                stack.enter_context(self._attributes.restored())
            stack.callback(torch.clear_autocast_cache)  # which would keep a cast of each alias
            sites = [x for x in self._buffer_sites if x.name not in self._reshaped]
            with self._holding(self._param_sites + sites, tensors.__getitem__):
                yield self.root
                reshaped = [(x, x.table.get(x.key)) for x in sites if x.name in self._reshaped]
            for site, buffer in reshaped:
                site.table[site.key] = buffer
        for name, alias in aliases.items():
            if not is_trial and alias.data_ptr() != self._holes[name].data_ptr():
                self._holes[name].data = alias.data  # as the forward pass has assigned it
            if alias.requires_grad:
                alias.register_hook(_refuse_late_gradient)

    def buffers_after(self, buffers: Buffers) -> Buffers:
        """One that changes its shape, as a cache does, is left to the module from then on."""
        moved = {}
        for table, key, name in self._buffer_sites:
            if name in self._reshaped or pytree.mismatch("", table.get(key), self._holes[name]):
                self._reshaped.add(name)
            elif name not in moved or table[key] is not buffers[name]:
                moved[name] = table[key]
        return moved

    def keep_buffers(self, moved: Buffers) -> None:
        for name, own in self.buffers_like.items():
            if name not in self._reshaped and moved[name] is not own:
                # With no new version: most are constants, which another graph may have saved.
                own.data.copy_(moved[name])

    @functools.cached_property
    def sparse(self) -> set[str]:
        """The parameters to which autograd would give a sparse gradient."""
        tables = [
            x for x in self._modules.values() if isinstance(x, nn.Embedding | nn.EmbeddingBag)
        ]
        names = [self._names.get(id(x.weight)) for x in tables if x.sparse]
        places = [site.name for site in self._param_sites]
        return {name for name in names if name and places.count(name) == names.count(name)}


def _can_be_refilled(buffer: Tensor) -> bool:
    is_dense = type(buffer) is Tensor and buffer.layout == torch.strided
    return is_dense and buffer.is_contiguous() and not buffer.requires_grad


def _refuse_late_gradient(_: Tensor) -> None:
    raise LossError(
        "This backward pass goes through a tensor that the model computed inside as_loss() and "
        "kept, and its gradient would be lost. Add that term in the loss function itself."
    )
