"""What the host knows of the values of a device's tensors, and so need not wait for.

That is a constant which it has made, or a matrix of a batch which it has sent or read. A write to
the tensor ends the knowledge.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfn.compat import torch_private

Values = Callable[[], Any]  # gives a number or a tensor on the host, or `None` if it no longer can

_known = WeakIdKeyDictionary()


def note(tensor: Tensor, values: Values) -> None:
    if not tensor.is_inference():  # which counts no writes
        _known[tensor] = torch_private.version(tensor), values


def note_copy(tensor: Tensor, source: Tensor) -> None:
    if not source.is_inference():
        version = torch_private.version(source)
        note(tensor, lambda: source if torch_private.version(source) == version else None)


def forget(tensor: Tensor) -> None:
    _known.pop(tensor, None)


def read_on_demand(tensor: Tensor) -> Tensor:
    """The tensor, or an alias for which the host waits once, when it is first asked for it."""
    if torch_private.tracing() or tensor.requires_grad or _values(tensor) is not None:
        return tensor
    note(alias := tensor.detach(), functools.cache(tensor.cpu))
    return alias


def of(tensor: Tensor) -> Any:
    """Its values on the host, or `None`."""
    values = _values(tensor)
    return values and values()


def mapped(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`function(tensor)`. If the host is asked for the result, it does the same to its own copy."""
    result = function(tensor)
    if result is not tensor and (values := _values(tensor)) is not None:
        note(result, lambda: None if (own := values()) is None else function(own))
    return result


def _values(tensor: Tensor) -> Values | None:
    if torch_private.tracing():
        return None
    version, values = _known.get(tensor, (None, None))
    return values if values and version == torch_private.version(tensor) else None
