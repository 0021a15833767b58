"""Labels whose values the host still knows after a loss has shifted and flattened them.

A fused head can then leave out the rows that have none, with no wait for the device.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.tensors import mirrors, ops, pytree

_FOLLOWED = {
    *(Tensor.__getitem__, Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous),
    *(Tensor.roll, Tensor.long, torch.reshape, torch.flatten, torch.roll, F.pad),
}


class Labels(Tensor):
    """The result of any call but those above is a plain tensor."""

    @classmethod
    @torch_private.never_compiled_alone
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (cls, Tensor) for kind in types):
            return NotImplemented  # so that lazy logits are asked
        kwargs = kwargs or {}
        with torch_private.as_plain_tensors():
            if func not in _FOLLOWED or not args or pytree.tensors((args[1:], kwargs)):
                return func(*args, **kwargs)
            result = mirrors.mapped(lambda x: func(x, *args[1:], **kwargs), args[0])
        result.__class__ = cls
        return result


def followed(tensor: Tensor) -> Tensor:
    """A loss's own copy of a tensor in the batch. Labels are told by a negative value, as -100."""
    if type(tensor) is Tensor and tensor.dtype == torch.int64:
        values = mirrors.of(tensor)
        if torch.is_tensor(values) and values.lt(0).any():
            tensor.__class__ = Labels
    return tensor


def rows_where(counted: Tensor) -> Tensor | None:
    """The places of a vector's true values, unless to count them would mean waiting."""
    if ops.readable(counted):
        return counted.nonzero()[:, 0]
    if (values := mirrors.of(counted)) is None or values.all():
        return None
    return counted.nonzero_static(size=int(values.sum()))[:, 0]
