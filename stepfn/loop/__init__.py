"""A thin loop around the step. `fit` joins these pieces, and each works alone in a `for` loop."""

from stepfn.checkpoint.export import export_weights
from stepfn.checkpoint.manager import Checkpoints
from stepfn.checkpoint.save_load import load, read_info, save
from stepfn.core.batch import to_device
from stepfn.loop._fit import fit
from stepfn.loop._history import History
from stepfn.loop._hooks import every
from stepfn.loop._logger import Logger
from stepfn.loop._ranks import check_replicas, join
from stepfn.loop._sampler import Sampler, windows
from stepfn.loop._signals import Interrupts
from stepfn.loop._sinks import JsonLines, Progress, TensorBoard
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
