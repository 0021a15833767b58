"""Optimizers as pure functions: pairs of `init(params)` and `update(grads, opt_state, ...)`."""

from stepfn.optim._adam import adam, adamw
from stepfn.optim._chain import chain, clip_by_global_norm, clip_by_value
from stepfn.optim._elementwise import adagrad, lion, rmsprop, sgd
from stepfn.optim._from_torch import from_torch
from stepfn.optim._groups import groups
from stepfn.optim._lbfgs import lbfgs
from stepfn.optim._master_weights import master_weights
from stepfn.optim._matrices import adafactor, muon
from stepfn.optim._schedules import Schedule, cosine, from_scheduler, linear, step_decay, warmup
from stepfn.optim._transform import Optimizer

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
    "from_scheduler",
    "from_torch",
    "groups",
    "lbfgs",
    "linear",
    "lion",
    "master_weights",
    "muon",
    "rmsprop",
    "sgd",
    "step_decay",
    "warmup",
]
