"""The training step for PyTorch as a pure function: `step(state, batch) -> (state, metrics)`."""

import importlib
from typing import TYPE_CHECKING, Any

from stepfn import optim
from stepfn.bridge import as_loss
from stepfn.checkpoint.transfer import transfer
from stepfn.combinators.grads.accumulate import accumulate, trim_padding
from stepfn.combinators.grads.cached_grad import cached_grad
from stepfn.combinators.grads.fuse_head import fuse_head
from stepfn.combinators.grads.grad import grad
from stepfn.combinators.grads.precision import precision
from stepfn.combinators.grads.privacy import add_noise, clip_per_example
from stepfn.combinators.grads.ranks import all_reduce, shard
from stepfn.combinators.grads.recovery import drop_nonfinite, split_on_oom
from stepfn.combinators.grads.with_totals import with_totals
from stepfn.combinators.steps.accumulate_calls import accumulate_calls
from stepfn.combinators.steps.averages import averaged, ema, track
from stepfn.combinators.steps.constraints import project, prune
from stepfn.combinators.steps.evaluate import eval_step, evaluate
from stepfn.combinators.steps.optimize import optimize
from stepfn.combinators.steps.repeat import every, repeat, scan
from stepfn.combinators.steps.reports import derive, report_norms
from stepfn.combinators.steps.sequence import sequence
from stepfn.combinators.steps.skips import skip_if, skip_nonfinite, skip_spikes
from stepfn.combinators.steps.vmap import vmap
from stepfn.combinators.wrap import wrap
from stepfn.compiler.backend import Backend
from stepfn.compiler.compile import compile, compile_report
from stepfn.core.batch import Microbatches, Shared, register_batch
from stepfn.core.ensemble import stack, unstack
from stepfn.core.grads import Grads
from stepfn.core.layer import GradFn, Step
from stepfn.core.loss import Context, Loss, Term, Terms
from stepfn.core.loss_scale import DynamicScale
from stepfn.core.seeding import seeded
from stepfn.core.split import split
from stepfn.core.state import TrainState, to_module
from stepfn.debug import explain
from stepfn.errors import (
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
from stepfn.execution.inference import forward
from stepfn.logits.per_token import per_token
from stepfn.metrics.rules import Concat, Max, Mean, Sum
from stepfn.recipes import make_step

if TYPE_CHECKING:
    from stepfn import loop
    from stepfn.loop import fit, load, save
else:

    def __getattr__(name: str) -> Any:
        """The loop is imported only when it is asked for."""
        if name not in ("loop", "fit", "load", "save"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        loop = importlib.import_module(".loop", __name__)
        return loop if name == "loop" else getattr(loop, name)


__version__ = "0.2.0"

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
    "as_loss",
    "averaged",
    "cached_grad",
    "clip_per_example",
    "compile",
    "compile_report",
    "derive",
    "drop_nonfinite",
    "ema",
    "eval_step",
    "evaluate",
    "every",
    "explain",
    "fit",
    "forward",
    "fuse_head",
    "grad",
    "load",
    "loop",
    "make_step",
    "optim",
    "optimize",
    "per_token",
    "precision",
    "project",
    "prune",
    "register_batch",
    "repeat",
    "report_norms",
    "save",
    "scan",
    "seeded",
    "sequence",
    "shard",
    "skip_if",
    "skip_nonfinite",
    "skip_spikes",
    "split",
    "split_on_oom",
    "stack",
    "to_module",
    "track",
    "transfer",
    "trim_padding",
    "unstack",
    "vmap",
    "with_totals",
    "wrap",
]
