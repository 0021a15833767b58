"""The training step for PyTorch as a pure function: `step(state, batch) -> (state, metrics)`."""

from . import optim
from ._batch import Microbatches, Shared
from ._compile import compile
from ._errors import (
    ArgumentError,
    BackendError,
    BatchError,
    CompositionError,
    DonatedStateError,
    LossError,
    ModelError,
    RankError,
    StateError,
    StepfnError,
    StepfnWarning,
)
from ._evaluate import eval_step, evaluate
from ._grad import grad
from ._grads import Grads
from ._loss import Context, Loss
from ._make_step import make_step
from ._optimize import optimize
from ._random import seeded
from ._scaler import DynamicScale
from ._stack import GradFn, Step
from ._state import TrainState, to_module
from .combinators._accumulate import accumulate
from .combinators._all_reduce import all_reduce
from .combinators._precision import precision
from .combinators._skip_nonfinite import skip_nonfinite
from .combinators._wrap import wrap

__all__ = [
    "ArgumentError",
    "BackendError",
    "BatchError",
    "CompositionError",
    "Context",
    "DonatedStateError",
    "DynamicScale",
    "GradFn",
    "Grads",
    "Loss",
    "LossError",
    "Microbatches",
    "ModelError",
    "RankError",
    "Shared",
    "StateError",
    "Step",
    "StepfnError",
    "StepfnWarning",
    "TrainState",
    "accumulate",
    "all_reduce",
    "compile",
    "eval_step",
    "evaluate",
    "grad",
    "make_step",
    "optim",
    "optimize",
    "precision",
    "seeded",
    "skip_nonfinite",
    "to_module",
    "wrap",
]
