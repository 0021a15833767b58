"""Optimizers as pure functions: pairs of `init(params)` and `update(grads, opt_state, ...)`."""

from ._adafactor import adafactor
from ._adagrad import adagrad
from ._adam import adam, adamw
from ._chain import chain
from ._clip import clip_by_global_norm, clip_by_value
from ._from_torch import from_torch
from ._groups import groups
from ._lion import lion
from ._muon import muon
from ._rmsprop import rmsprop
from ._schedules import Schedule, cosine, linear, step_decay, warmup
from ._sgd import sgd
from ._transform import Optimizer

__all__ = [
    "Optimizer",
    "Schedule",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "chain",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine",
    "from_torch",
    "groups",
    "linear",
    "lion",
    "muon",
    "rmsprop",
    "sgd",
    "step_decay",
    "warmup",
]
