"""A sum of gradients, each of which is added as the backward pass makes it."""

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, Layout

_TOGETHER_BYTES = 2**26  # On a device, smaller gradients wait for others to share their kernels.


class RunningSum:
    """Its buffers are made as late as can be."""

    def __init__(self, layout: Layout, device: torch.device, wide: bool = True) -> None:
        self.layout, self.device, self._wide = layout, device, wide
        self._sums: FlatTree | None = None
        self._waiting: dict[int, Tensor] = {}
        self._factor, self._bytes = Tensor(), 0  # of those

    @property
    def sums(self) -> FlatTree:
        self._flush()
        return self._buffers()

    def _buffers(self) -> FlatTree:
        if self._sums is None:
            self._sums = self.layout.zeros(self.device, self._wide)
        return self._sums

    def take(self, index: int, gradient: Tensor, factor: Tensor, last: bool = False) -> None:
        if ops.readable(gradient) or gradient.nbytes >= _TOGETHER_BYTES:
            ops.add_weighted_(self._buffers().leaves()[index], gradient, factor)
            return
        if factor is not self._factor or index in self._waiting:
            self._flush()
        self._waiting[index], self._factor = gradient, factor
        self._bytes += gradient.nbytes
        if self._bytes >= _TOGETHER_BYTES:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, {}, 0
        for dtype in dict.fromkeys(x.dtype for x in waiting.values()):
            own = {index: x for index, x in waiting.items() if x.dtype == dtype}
            totals = [self._buffers().leaves()[index] for index in own]
            _add_all(totals, [*own.values()], self._factor)


def _add_all(totals: list[Tensor], gradients: list[Tensor], factor: Tensor) -> None:
    """`ops.add_weighted_` for each. One kernel serves many only if their forms all agree."""
    alpha = ops.known(factor)
    if alpha is None or gradients[0].dtype != totals[0].dtype:
        joined = torch.cat([x.flatten() for x in gradients]).to(totals[0].dtype)
        if alpha is None:
            joined, alpha = joined.masked_fill_(factor == 0, 0).mul_(factor), 1
        parts = zip(joined.split([x.numel() for x in gradients]), gradients, strict=True)
        gradients = [part.view(x.shape) for part, x in parts]
    if alpha:
        torch_private.add_all(totals, gradients, alpha)
