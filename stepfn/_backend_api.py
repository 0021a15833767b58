"""All that our own backends use of the core, beyond its public names.

It is private, since a public name is kept for ever. Plug-ins have the methods of `Backend`.
"""

from stepfn.compat import devices, torch_private
from stepfn.compat.devices import DeviceOps, register_device_ops
from stepfn.compat.torch_private import twin_of
from stepfn.compiler.backend import MOST_STAGES, Cache, CompileLog, log_of
from stepfn.core import Batch, Metrics, Step, TrainState, Traits, timing
from stepfn.core.batch import batch_tensors, map_batch
from stepfn.core.interrupts import allow_interrupt, hold_interrupts
from stepfn.core.layer import is_users, layers, rules_of, stack_traits, traits_of, user_code
from stepfn.core.loss_scale import Scaler
from stepfn.core.scope import Scope
from stepfn.core.slots import LR_SCALE
from stepfn.core.state import Counters, donated_tensors, own_copy, packed_state
from stepfn.errors import CannotCompile, users_line, warn
from stepfn.execution.checks import is_weight
from stepfn.execution.clocks import Clocks, counts_in, note_counts
from stepfn.execution.denominator import handing_on_denominators
from stepfn.execution.executor import Executor, Result
from stepfn.execution.inference import Forward, model_in
from stepfn.execution.passes import Model
from stepfn.execution.recording import BLOCK, PASS, Outline, Recording
from stepfn.execution.rehearsal import Rehearsal, rehearsal_for
from stepfn.execution.stage import Key, Stage, StageKind, kind_of
from stepfn.execution.staged import (
    LARGE_BYTES,
    LATER,
    Staged,
    against_uncompiled,
    mismatch,
    passes_trial,
    step_summary,
    tried_first,
    varied,
)
from stepfn.logits.head import heads_in, heads_traced_if
from stepfn.logits.traced import fuse_heads
from stepfn.metrics.rules import RESERVED_METRICS, MetricValue
from stepfn.model.module import Site
from stepfn.model.skeleton import Buffers, Skeleton
from stepfn.optim import sgd
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.flat import FlatTree, Layout, restock, storage
from stepfn.tensors.ops import graph_nodes
from stepfn.tensors.pytree import Tree
from stepfn.tensors.subclasses import is_subclass, plain_parts
from stepfn.trial.compare import Attempt, Schedule, Verdict, compare
from stepfn.trial.sandbox import CannotCompare, Sandbox
from stepfn.trial.summary import Summary

_REST = slice(Scope._fields.index("training"), None)  # all but the executor and the donation
_USUAL = Scope()[_REST]


def is_top_level(state: TrainState) -> bool:
    """Whether the call is a plain one, with no layer around it and no need for Python in it."""
    scope = state._scope
    return (scope is TrainState._scope or scope[_REST] == _USUAL) and not timing.timed()


def reads_any_slot(step: Step) -> bool:
    """Whether `lr_scale` may be more to it than a factor: to a user's layer or optimizer."""
    own = [code for layer in layers(step) for code in user_code(layer)]
    return any(map(is_users, layers(step))) or any(hasattr(code, "update") for code in own)


def why_in_stages(step: Step) -> str | None:
    """A reason not to trace the step as a whole, that shows in its layers."""
    if stack_traits(step).ranks() is not None:
        return "it reduces over several ranks"
    deciding = [rules_of(layer).name for layer in layers(step) if traits_of(layer).decides]
    return f"its {deciding[0]}() needs Python in each call" if deciding else None
