"""All that our own backends use of the core, beyond its public names.

It is private, since a public name is kept for ever. Plug-ins have the methods of `Backend`.
"""

from stepfn.autodiff.backward import graph_nodes
from stepfn.autodiff.denominator import handing_on_denominators
from stepfn.autodiff.read_only import is_weight
from stepfn.autodiff.rehearsal import Rehearsal, rehearsal_for
from stepfn.compat import devices, torch_private
from stepfn.compat.devices import DeviceOps, register_device_ops
from stepfn.compiler.backend import StageCache, log_of, twin_of
from stepfn.compiler.log import CompileLog
from stepfn.core import Batch, Metrics, Step, TrainState, timing
from stepfn.core.batch import check_devices, map_batch
from stepfn.core.handover import hold_interrupts
from stepfn.core.layer import children, layers, rules_of, stack_traits, traits_of, user_code
from stepfn.core.loss_scale import Scaler
from stepfn.core.scope import Scope, VmapFrame
from stepfn.core.stage_runner import Key, Stage, StageKind, StageRunner, kind_of
from stepfn.core.state import Counters, packed_state
from stepfn.core.verified import (
    LARGE_BYTES,
    LATER,
    against_uncompiled,
    mismatch,
    passes_trial,
    step_summary,
    tried_first,
    varied,
)
from stepfn.errors import users_line, warn
from stepfn.logits.head import fuse_heads
from stepfn.metrics.rules import RESERVED_METRICS, MetricValue
from stepfn.model.module import ModuleSkeleton, Site
from stepfn.model.skeleton import Skeleton
from stepfn.optim import sgd
from stepfn.tensors import ops, prng, pytree, trace
from stepfn.tensors.flat import FlatTree, Layout, restock, storage
from stepfn.tensors.pytree import Tree
from stepfn.tensors.trace import Unrecordable
from stepfn.trial.compare import Attempt, Verdict, compare
from stepfn.trial.sandbox import CannotCompare, Sandbox
from stepfn.trial.shortcut import Schedule
from stepfn.trial.summary import Summary

_REST = slice(Scope._fields.index("training"), None)  # all but the runner and the donation
_USUAL = Scope()[_REST]


def is_top_level(state: TrainState) -> bool:
    """Whether the call is a plain one, with no layer around it and no need for Python in it."""
    return state._scope[_REST] == _USUAL and not timing.timed()


def why_in_stages(step: Step) -> str | None:
    """A reason not to trace the step as a whole, that shows in its layers."""
    if stack_traits(step).ranks() is not None:
        return "it reduces over several ranks"
    deciding = [rules_of(layer).name for layer in layers(step) if traits_of(layer).decides]
    return f"its {deciding[0]}() needs Python in each call" if deciding else None
