"""A thin loop around the step. `fit` joins these pieces, and each works alone in a `for` loop."""

from ._checkpoint import load, read_info, save
from ._checkpoints import Checkpoints
from ._data import to_device, windows
from ._export import export_weights
from ._fit import fit
from ._history import History
from ._hooks import every
from ._join import join
from ._logger import Logger
from ._progress import Progress
from ._replicas import check_replicas
from ._sampler import Sampler
from ._signals import Interrupts
from ._sinks import JsonLines, TensorBoard
from ._timer import Timer, section
from ._validation import Validation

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
