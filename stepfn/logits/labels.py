"""Labels whose values the host still knows after a loss has shifted and flattened them.

A fused head can then leave out the rows that have none, with no wait for the device.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core.batch import Batch, batch_tensors
from stepfn.errors import StepfnError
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
        kwargs = kwargs or {}
        if torch_private.is_compiling():
            with torch_private.as_plain_tensors():
                return func(*args, **kwargs)
        given = pytree.tensors((args, kwargs))
        own: list[Tensor] = [x for x in given if type(x) is cls]
        if not own:  # as in a container that no pytree opens
            with torch_private.as_plain_tensors():
                return func(*args, **kwargs)
        for x in own:  # For the call they are plain, with all that torch does for those.
            x.__class__ = Tensor
        try:
            if getattr(func, "__self__", None) is Tensor.data:  # whose writes go uncounted
                mirrors.forget(args[0])
            if func not in _FOLLOWED or len(given) > 1 or not args:
                return func(*args, **kwargs)
            own.append(mirrors.mapped(lambda x: func(x, *args[1:], **kwargs), args[0]))
            return own[-1]
        finally:
            for x in own:
                x.__class__ = cls


class WantsPlainLabels(Exception):
    """The loss has failed, and the subclass may be the cause: not all of torch takes one."""


def following_labels(loss_fn: Callable[..., Any], model: Any, batch: Batch, *context: Any) -> Any:
    """The loss on its own copy of a batch, in which labels are told by a negative value."""
    integers = [x for x in batch_tensors(batch) if type(x) is Tensor and x.dtype == torch.int64]
    labels = [x for x in integers if torch.is_tensor(own := mirrors.of(x)) and own.lt(0).any()]
    for x in labels:
        x.__class__ = Labels
    try:
        return loss_fn(model, batch, *context)
    except Exception as error:
        if not labels or isinstance(error, StepfnError | torch.OutOfMemoryError):
            raise
        raise WantsPlainLabels from error


def rows_where(counted: Tensor) -> Tensor | None:
    """The places of a vector's true values, unless to count them would mean waiting."""
    if ops.readable(counted):
        return counted.nonzero()[:, 0]
    if (values := mirrors.of(counted)) is None or values.all():
        return None
    return counted.nonzero_static(size=int(values.sum()), fill_value=0)[:, 0]
