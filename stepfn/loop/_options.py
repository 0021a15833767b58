"""What `fit` is asked for, once it is checked."""

from pathlib import Path
from typing import Any

import attrs

from stepfn.checkpoint.files import as_path
from stepfn.errors import check_count, check_flag, check_number
from stepfn.loop._hooks import Every, as_hooks
from stepfn.loop._logger import Sink, as_sinks
from stepfn.loop._validation import Validation


def _as_validation(given: Any) -> Validation | None:
    return given if given is None or isinstance(given, Validation) else Validation(given)


@attrs.define
class Options:
    max_updates: int | None
    max_epochs: int | None
    max_seconds: float | None
    window: int
    validation: Validation | None = attrs.field(converter=_as_validation)
    hooks: tuple[Every, ...] = attrs.field(converter=as_hooks)
    checkpoint_dir: Path | None
    checkpoint_every: int
    keep: int | None
    background: bool
    save_frozen: bool
    log: tuple[Sink, ...]
    log_every: int
    progress: bool
    timing: bool
    max_skips: int | None
    redraws: int
    save_first_skip: Path | None

    def __attrs_post_init__(self) -> None:
        self.log = as_sinks("log", self.log)
        for name in ("checkpoint_dir", "save_first_skip"):
            if getattr(self, name) is not None:
                setattr(self, name, as_path(name, getattr(self, name)))
        for name, least in (("max_updates", 0), ("max_epochs", 0), ("max_skips", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least=least)
        if self.max_seconds is not None:
            check_number("max_seconds", self.max_seconds)
        for name in ("checkpoint_every", "log_every"):
            check_count(name, getattr(self, name))
        for name in ("progress", "timing", "save_frozen"):
            check_flag(name, getattr(self, name))

    @property
    def only_evaluates(self) -> bool:
        return 0 in (self.max_updates, self.max_epochs)
