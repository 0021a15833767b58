"""What `fit` is asked for, once it is checked."""

from pathlib import Path
from typing import NamedTuple

from stepfn.checkpoint.files import PathLike
from stepfn.loop._hooks import Every
from stepfn.loop._logger import Sink
from stepfn.loop._validation import Validation


class Options(NamedTuple):
    max_updates: int | None
    max_epochs: int | None
    max_seconds: float | None
    window: int
    validation: Validation | None
    hooks: tuple[Every, ...]
    checkpoint_dir: PathLike | None
    checkpoint_every: int
    keep: int | None
    background: bool
    save_frozen: bool
    sinks: tuple[Sink, ...]
    log_every: int
    progress: bool
    timing: bool
    max_skips: int | None
    redraws: int
    save_first_skip: Path | None
