"""What a run keeps: its checkpoints, and its best state."""

import tempfile
from typing import Any

from .. import _tree
from .._errors import CheckpointError, warn
from .._state import TrainState
from . import _codec
from ._checkpoints import Checkpoints
from ._files import explained

Position = dict[str, Any]


class Keeper:
    """Without checkpoints, the best state is kept in memory."""

    def __init__(self, checkpoints: Checkpoints | None, wants_best: bool) -> None:
        self._checkpoints, self._wants_best = checkpoints, wants_best
        self._best: TrainState | None = None
        self.saved: object = None

    def resume(self, like: TrainState) -> tuple[TrainState, list[Position]] | None:
        """The state, and the position of each rank that saved it."""
        found = self._checkpoints and self._checkpoints._resume(like)
        if not found:
            return None
        infos = _codec.decode(found[1]["info"])
        fitted = all(isinstance(info, dict) and "fit" in info for info in infos)
        return found[0], [info["fit"] for info in infos] if fitted else []

    def prepare(self) -> None:
        """Find out before training that nothing can be saved."""
        if self._checkpoints is not None:
            with explained("write", directory := self._checkpoints.directory):
                directory.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=directory).close()

    def save(self, state: TrainState, position: Any, moment: object, best: bool = False) -> None:
        """`position()` is called only if needed. A `moment` is saved once."""
        if self._checkpoints is None:
            self._best = own_copy(state) if best and self._wants_best else self._best
        elif moment != self.saved or best:
            self._checkpoints.save(state, info={"fit": position()}, best=best)
            self.saved = moment

    def best(self, last: TrainState, updates: int) -> TrainState:
        """The state after so many updates, which was saved as the best."""
        if self._checkpoints is None:
            return self._best or last
        try:
            if (best := self._checkpoints.best(last)) and best.counters.updates.max() == updates:
                return best
            fault = f"Its checkpoint is no longer in {self._checkpoints.directory}."
        except CheckpointError as error:
            fault = str(error)
        warn(f"fit() returns the last state, and not the best, from update {updates}. {fault}")
        return last

    def wait(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.wait()


def own_copy(state: TrainState) -> TrainState:
    """A state that no donation of the other can touch. Frozen parameters stay shared."""
    return state._with(params=_tree.clone(state._params), opt_state=_tree.clone(state._opt_state))
