"""Optimizers as pure functions: pairs of `init(params)` and `update(grads, opt_state, ...)`."""

from ._adam import adam, adamw
from ._chain import chain
from ._clip import clip_by_global_norm
from ._schedules import Schedule, cosine, linear, step_decay, warmup
from ._sgd import sgd
from ._transform import Optimizer

__all__ = [
    "Optimizer",
    "Schedule",
    "adam",
    "adamw",
    "chain",
    "clip_by_global_norm",
    "cosine",
    "linear",
    "sgd",
    "step_decay",
    "warmup",
]
