"""A thin loop around the step. `fit` joins these pieces, and each works alone in a `for` loop."""

from stepfn.checkpoint.manager import Checkpoints, load, read_info, save
from stepfn.checkpoint.writer import export_weights
from stepfn.core.batch import to_device
from stepfn.loop._fit import fit
from stepfn.loop._history import History
from stepfn.loop._logger import JsonLines, Logger, Progress, TensorBoard
from stepfn.loop._options import every
from stepfn.loop._ranks import check_replicas, join
from stepfn.loop._sampler import Sampler, windows
from stepfn.loop._signals import Interrupts
from stepfn.loop._timer import Timer, section
from stepfn.loop._validation import Validation

__all__ = [
    "Checkpoints",
    "History",
    "Interrupts",
    "JsonLines",
    "Logger",
    "Progress",
    "Sampler",
    "TensorBoard",
    "Timer",
    "Validation",
    "check_replicas",
    "every",
    "export_weights",
    "fit",
    "join",
    "load",
    "read_info",
    "save",
    "section",
    "to_device",
    "windows",
]
