"""What a run keeps: its checkpoints, and its best state."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from stepfn.checkpoint import json_codec
from stepfn.checkpoint.files import explained
from stepfn.checkpoint.manager import Checkpoints
from stepfn.comm.group import RankGroup
from stepfn.compat import devices
from stepfn.core import TrainState
from stepfn.errors import CheckpointError, warn
from stepfn.loop._options import Options
from stepfn.tensors import ops
from stepfn.tensors.flat import storage
from stepfn.tensors.sharding import local_tensor

Position = dict[str, Any]


class Checkpointer:
    """Without checkpoints, the best state is kept in memory."""

    def __init__(self, options: Options, group: RankGroup, first: TrainState) -> None:
        self._group, self._checkpoints = group, None
        if options.checkpoint_dir is not None:
            self._checkpoints = Checkpoints(
                options.checkpoint_dir,
                keep=options.keep,
                background=options.background,
                frozen=options.save_frozen,
            )
            self._checkpoints.group, self._checkpoints.base = group, first
            self._nonfinite = _count_nonfinite(first)  # such as the -inf of a learned mask
        self._only_reads = 0 in (options.max_updates, options.max_epochs)
        self._wants_best = bool(options.validation and options.validation.restore_best)
        self._best: TrainState | None = None
        self._has_warned = False
        self.saved: object = None

    @contextmanager
    def open(self) -> Iterator[None]:
        """Lock the directory, from the resume until the last save is committed."""
        checkpoints = None if self._only_reads else self._checkpoints
        with checkpoints.locked() if checkpoints else nullcontext():
            try:
                yield
            finally:
                with suppress(Exception):  # which must not hide the error that ends the run
                    self.wait()

    def resume(self, like: TrainState) -> tuple[TrainState, list[Position]] | None:
        """The state, and the position of each rank that saved it."""
        found = self._checkpoints and self._checkpoints.newest_with_manifest(like)
        if not found:
            return None
        infos = json_codec.decode(found[1]["info"])
        fitted = all(isinstance(info, dict) and "fit" in info for info in infos)
        return found[0], [info["fit"] for info in infos] if fitted else []

    def prepare(self) -> None:
        """Find out before training that nothing can be saved."""
        if self._checkpoints is not None:
            with explained("write", directory := self._checkpoints.directory):
                directory.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=directory).close()

    def save(
        self, state: TrainState, position: Callable[[], Position], moment: object, best: bool
    ) -> None:
        """`position()` is called only if needed. A `moment` is saved once."""
        if self._checkpoints is None:
            self._best = own_copy(state) if best and self._wants_best else self._best
        elif (moment != self.saved or best) and not self._has_diverged(state):
            self._checkpoints.save(state, info={"fit": position()}, best=best)
            self.saved = moment

    def _has_diverged(self, state: TrainState) -> bool:
        """A stack of states is worth saving as long as one member is finite."""
        own = (_count_nonfinite(state) > self._nonfinite).tolist()
        diverged = all(map(any, zip(*self._group.gather(own), strict=True)))
        if diverged and not self._has_warned:
            self._has_warned = True
            warn(
                f"After update {int(state.counters.updates.max())}, parameters are NaN or "
                "infinite. Such states are not saved, so the last finite checkpoint is kept. Lower "
                "the learning rate, or clip the gradient."
            )
        return diverged

    def best(self, like: TrainState, updates: int) -> TrainState:
        """The state that was kept as the best, after this count of updates."""
        if self._checkpoints is None:
            return self._best or like
        best = self._checkpoints.best(like)
        if best is not None and devices.fetch(best.counters.updates).max() == updates:
            return best
        raise CheckpointError(f"Its checkpoint is no longer in {self._checkpoints.directory}.")

    def wait(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.wait()


def _count_nonfinite(state: TrainState) -> Tensor:
    """Among this rank's trained values, for each member of a stack."""
    members = state.rng.shape[:-1].numel()
    counts = torch.zeros(members, dtype=torch.int64, device="cpu")
    for tensor in map(local_tensor, storage(state.flat_params)):
        rows = devices.fetch(tensor).detach().reshape(members, tensor.numel() // members)
        if not rows.sum().isfinite():  # which takes no memory
            counts += (~rows.isfinite()).sum(1).cpu()
    return counts


def own_copy(state: TrainState) -> TrainState:
    """A state that no donation of the other can touch. Frozen parameters stay shared."""
    return state.evolve(
        params=ops.clone(state.flat_params), opt_state=ops.clone(state.flat_opt_state)
    )
