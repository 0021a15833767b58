"""All that our own backends use of the core, beyond its public names.

It is private, since a public name is kept for ever. Plug-ins have the methods of `Backend`.
"""

from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.compat.devices import DeviceOps, register_device_ops
from stepfn.compiler.backend import StageCache, log_of, twin_of
from stepfn.compiler.log import CompileLog
from stepfn.core import Batch, Metrics, TrainState, timing
from stepfn.core.batch import check_devices, map_batch
from stepfn.core.layer import children, layers, user_code
from stepfn.core.loss_scale import Scaler
from stepfn.core.stage_runner import Key, Stage, StageKind, StageRunner, kind_of
from stepfn.core.weight_guess import note_graph
from stepfn.errors import warn
from stepfn.metrics.aggregate import recall
from stepfn.model.module import ModuleSkeleton, Site
from stepfn.model.skeleton import Skeleton
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.flat import FlatTree, Layout, restock, storage
from stepfn.tensors.pytree import Tree

__all__ = [
    "Batch",
    "CompileLog",
    "DeviceOps",
    "FlatTree",
    "Key",
    "Layout",
    "Metrics",
    "ModuleSkeleton",
    "Scaler",
    "Site",
    "Skeleton",
    "Stage",
    "StageCache",
    "StageKind",
    "StageRunner",
    "Tree",
    "check_devices",
    "children",
    "devices",
    "donated_buffers",
    "kind_of",
    "layers",
    "log_of",
    "map_batch",
    "needs_python",
    "note_graph",
    "ops",
    "prng",
    "pytree",
    "recall",
    "register_device_ops",
    "restock",
    "storage",
    "torch_private",
    "twin_of",
    "user_code",
    "warn",
]  # fmt: skip


def donated_buffers(state: TrainState) -> list[Tensor]:
    """The flat buffers that this call may write over. Users see only views of them."""
    trees = pytree.leaves((state.flat_params, state.flat_opt_state)) if state.scope.donate else []
    return [buffer for tree in trees if isinstance(tree, FlatTree) for buffer in tree.buffers]


def needs_python(state: TrainState) -> bool:
    """Whether the caller needs Python in the middle of this call: to time it, or for data."""
    return timing.timed() or state.scope.position.redraw is not None
