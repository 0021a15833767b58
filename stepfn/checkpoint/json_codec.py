"""Plain Python data as strict JSON and back, with none of pickle's power to run code.

What JSON lacks is written as an object with one key, which begins with `$`.
"""

import base64
import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from stepfn.checkpoint.files import is_storable
from stepfn.core.batch import Microbatches, Shared
from stepfn.errors import CheckpointError
from stepfn.tensors import pytree

_KINDS: dict[str, Any] = {
    "$tuple": tuple,
    "$set": set,
    "$counter": Counter,
    "$microbatches": Microbatches,
    "$shared": Shared,
}


def encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, Microbatches):
        return {"$microbatches": encode(list(value.parts))}
    if isinstance(value, Shared):
        return {"$shared": encode(value.value)}
    if isinstance(value, deque):
        return {"$deque": [encode(list(value)), value.maxlen]}
    if isinstance(value, Counter):
        return {"$counter": encode(dict(value))}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    for tag, kind in _KINDS.items():
        if type(value) is kind:
            return {tag: list(map(encode, value))}
    if isinstance(value, bytes):
        return {"$bytes": _text(value)}
    if isinstance(value, torch.Tensor) and is_storable(value.dtype):
        return {"$tensor": _text(safetensors.torch.save({"": value.detach().cpu().contiguous()}))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": _text(safetensors.numpy.save({"": value.copy()}))}
    raise CheckpointError(
        f"A checkpoint cannot hold {pytree.summary(value)}. In `info` and in a loader's "
        "state_dict(), use numbers, strings, tensors, arrays, and lists, tuples or dicts of them."
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    tag, content = next(iter(value.items()), ("", ""))
    if not tag.startswith("$"):
        return {key: decode(item) for key, item in value.items()}
    if tag == "$float":
        return float(content)
    if tag == "$dict":
        return dict(decode(content))
    if tag == "$deque":
        return deque(*decode(content))
    if tag in _KINDS:
        return _KINDS[tag](decode(content))
    data = base64.b64decode(content)
    if tag == "$bytes":
        return data
    return (safetensors.torch if tag == "$tensor" else safetensors.numpy).load(data)[""]


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
