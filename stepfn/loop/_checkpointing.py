"""The checkpoints of one call of `fit`: whose they are, and which states are worth one."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from stepfn.checkpoint import json_codec
from stepfn.checkpoint.files import Damaged, explained
from stepfn.checkpoint.manager import Checkpoints
from stepfn.comm.group import RankGroup
from stepfn.compat import devices
from stepfn.core import Step, TrainState
from stepfn.core.slots import LR_SCALE
from stepfn.errors import CheckpointError, warn
from stepfn.loop._feed import Position
from stepfn.loop._identity import crc, identify_state, identify_step
from stepfn.loop._options import Options
from stepfn.tensors.flat import storage
from stepfn.tensors.sharding import local_tensor


class RunCheckpoints(Checkpoints):
    def __init__(self, options: Options, group: RankGroup, step: Step, given: TrainState) -> None:
        assert options.checkpoint_dir is not None
        super().__init__(
            options.checkpoint_dir,
            keep=options.keep,
            background=options.background,
            frozen=options.save_frozen,
        )
        self.group, self.positions = group, list[Position]()  # one for each rank that saved
        self._nonfinite = _count_nonfinite(given)  # such as the -inf of a learned mask
        self._has_warned, self._limits = False, (options.max_updates, options.max_epochs)
        scale = given._extras[LR_SCALE].tolist() if LR_SCALE in given._extras else None
        self._run: dict[str, Any] = {
            "step": {**identify_step(step, given), "the window": options.window},
            "limits": self._limits,
            "first": [int(given.counters.steps.max()), scale],
        }

    def resumed(self, given: TrainState) -> TrainState | None:
        """The newest state, unless it would take the place of one that the user has worked on."""
        if (found := self.newest_with_manifest(given)) is None:
            return None
        state, infos = found[0], json_codec.decode(found[1]["info"])
        if all(isinstance(info, dict) and "fit" in info for info in infos):
            self.positions = [info["fit"] for info in infos]
        saved, mark = self._saved(), self._run["first"]
        # Until runs recorded their first state, its count of steps was the shift of the data.
        began = self.positions[0]["data"]["shift"] if self.positions else 0
        self._run["first"] = saved.get("first", [began, mark[1]])
        if mark in ([0, None], self._run["first"]):
            return state
        self._run["given"] = identify_state(given, self.group)
        if self._run["given"] in (saved.get("given"), identify_state(state, self.group)):
            return state
        with suppress(Damaged):  # An earlier call may have returned the best.
            best = self.best(given)
            if best is not None and identify_state(best, self.group) == self._run["given"]:
                return state
        raise CheckpointError(
            f"fit() would resume from step {int(state.counters.steps.max())} in {self.directory}, "
            f"and throw away the trained or edited state that you passed, from step {mark[0]}. To "
            "go on from your state, give another checkpoint_dir. To resume, pass step.init(model)."
        )

    def note_call(self, data: object) -> None:
        """A script may train in stages, and come to each of them again when it is restarted."""
        self._call = crc([self._run["step"], data, self._limits])
        earlier = [call for call in self._saved().get("calls", []) if call != self._call]
        self._run["calls"] = [*earlier, self._call]

    def check_finished(self, changes: list[str]) -> bool:
        """For a call with nothing to train. Whether it is the last one that the run has had."""
        saved, own, (position, *_) = self._saved(), self._run["step"], self.positions
        if self._call in saved.get("calls", ()):
            return bool(self._call == saved["calls"][-1])
        if self.group.rank and len(self.positions) != self.group.size:  # A loss may read its rank.
            return True
        for name, old in saved.get("step", {}).items():
            if own.get(name, old) != old:
                changes += [f"the step, which was {old}" if name == "step" else name]
        counts = position["updates"], position["data"]["epoch"]
        limits = zip(self._limits, counts, saved.get("limits", self._limits), strict=True)
        if any(limit not in (None, old) and limit < count for limit, count, old in limits):
            changes += [f"the limit, which its {counts[0]} updates are past"]
        if changes:
            raise CheckpointError(
                f"{self.directory} holds a finished run, which fit() would return with no training."
                f" But since then this has changed: {'; '.join(dict.fromkeys(changes))}. For a new "
                "run, give another checkpoint_dir or delete this one. To train the old one further,"
                " raise the limit. To load or validate it, pass max_updates=0."
            )
        return True

    def _saved(self) -> dict[str, Any]:
        rank = self.group.rank if len(self.positions) == self.group.size else 0
        return dict(self.positions[rank].get("run", {})) if self.positions else {}

    def prepare(self) -> None:
        """Find out before training that nothing can be saved."""
        with explained("write", self.directory):
            tempfile.TemporaryFile(dir=self.directory).close()

    def keep(self, state: TrainState, position: Callable[[], Position], best: bool) -> None:
        """Save the state unless it has diverged. A stack has not, while one member is finite."""
        own = (_count_nonfinite(state) > self._nonfinite).tolist()
        if not all(map(any, zip(*self.group.gather(own), strict=True))):
            self.save(state, info={"fit": {**position(), "run": self._run}}, best=best)
        elif not self._has_warned:
            self._has_warned = True
            warn(
                f"After update {int(state.counters.updates.max())}, parameters are NaN or "
                "infinite. Such states are not saved, so the last finite checkpoint is kept. Lower "
                "the learning rate, or clip the gradient."
            )


def _count_nonfinite(state: TrainState) -> Tensor:
    """Among this rank's trained values, for each member of a stack."""
    members = state.rng.shape[:-1].numel()
    counts = torch.zeros(members, dtype=torch.int64, device="cpu")
    for tensor in map(local_tensor, storage(state._params)):
        rows = devices.fetch(tensor).detach().reshape(members, tensor.numel() // members)
        if not rows.sum().isfinite():  # which takes no memory
            counts += (~rows.isfinite()).sum(1).cpu()
    return counts
