"""The training step for PyTorch as a pure function: `step(state, batch) -> (state, metrics)`."""

import importlib
from typing import TYPE_CHECKING, Any

from . import optim
from ._backend import Backend
from ._batch import Microbatches, Shared
from ._batch_types import register_batch
from ._compile import compile
from ._compile_report import compile_report
from ._errors import (
    ArgumentError,
    BackendError,
    BatchError,
    CheckpointError,
    CompositionError,
    DonatedStateError,
    LossError,
    ModelError,
    RankError,
    SkipError,
    StateError,
    StepfnError,
    StepfnWarning,
)
from ._evaluate import eval_step, evaluate
from ._explain import explain
from ._grad import grad
from ._grads import Grads
from ._loss import Context, Loss
from ._make_step import make_step
from ._members import stack, unstack
from ._metrics import Concat, Max, Mean, Sum
from ._optimize import optimize
from ._random import seeded
from ._scaler import DynamicScale
from ._stack import GradFn, Step
from ._state import TrainState, to_module
from ._terms import Term, Terms
from .combinators._accumulate import accumulate
from .combinators._accumulate_calls import accumulate_calls
from .combinators._add_noise import add_noise
from .combinators._all_reduce import all_reduce
from .combinators._clip_per_example import clip_per_example
from .combinators._derive import derive
from .combinators._drop_nonfinite import drop_nonfinite
from .combinators._ema import averaged, ema
from .combinators._precision import precision
from .combinators._project import project
from .combinators._prune import prune
from .combinators._report_norms import report_norms
from .combinators._shard import shard
from .combinators._skip_nonfinite import skip_nonfinite
from .combinators._skip_spikes import skip_spikes
from .combinators._split_on_oom import split_on_oom
from .combinators._vmap import vmap
from .combinators._with_totals import with_totals
from .combinators._wrap import wrap

if TYPE_CHECKING:
    from . import loop
    from .loop import fit, load, save
else:

    def __getattr__(name: str) -> Any:
        """The loop is imported only when it is asked for."""
        if name not in ("loop", "fit", "load", "save"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        loop = importlib.import_module(".loop", __name__)
        return loop if name == "loop" else getattr(loop, name)


__all__ = [
    "ArgumentError",
    "Backend",
    "BackendError",
    "BatchError",
    "CheckpointError",
    "CompositionError",
    "Concat",
    "Context",
    "DonatedStateError",
    "DynamicScale",
    "GradFn",
    "Grads",
    "Loss",
    "LossError",
    "Max",
    "Mean",
    "Microbatches",
    "ModelError",
    "RankError",
    "Shared",
    "SkipError",
    "StateError",
    "Step",
    "StepfnError",
    "StepfnWarning",
    "Sum",
    "Term",
    "Terms",
    "TrainState",
    "accumulate",
    "accumulate_calls",
    "add_noise",
    "all_reduce",
    "averaged",
    "clip_per_example",
    "compile",
    "compile_report",
    "derive",
    "drop_nonfinite",
    "ema",
    "eval_step",
    "evaluate",
    "explain",
    "fit",
    "grad",
    "load",
    "loop",
    "make_step",
    "optim",
    "optimize",
    "precision",
    "project",
    "prune",
    "register_batch",
    "report_norms",
    "save",
    "seeded",
    "shard",
    "skip_nonfinite",
    "skip_spikes",
    "split_on_oom",
    "stack",
    "to_module",
    "unstack",
    "vmap",
    "with_totals",
    "wrap",
]
