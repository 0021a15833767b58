"""Stages, the parts of a step that a backend may compile, and what runs them."""

import enum
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from stepfn.tensors import prng
from stepfn.trial.shortcut import Shortcut

T = TypeVar("T")
Stage = Callable[..., Any]
Key = tuple[Hashable, ...]


class StageKind(enum.Enum):
    """What a stage computes. The value is how `compile_report` refers to it."""

    LOSS = "The loss"
    BLOCK = "A block"
    MAPPED = "The mapped function"
    UPDATE = "The update"

    def __call__(self, stage: T) -> T:
        """Declare a function to be a stage of this kind."""
        vars(stage)["kind"] = self
        return stage


def kind_of(stage: Stage) -> StageKind:
    kind: StageKind = vars(stage)["kind"]
    return kind


class StageRunner:
    """Runs stages as they are written. A backend's runner puts compiled ones in their place."""

    compiles = False  # whether `run` may use a stage that is one node to autograd
    records_kernels = False  # whether this call is captured or a rehearsal, and must read no value
    # What has been found of its graphs, unless they are not to be tried.
    shortcuts: dict[Hashable, Shortcut] | None = None

    @property
    def replays(self) -> bool:
        """Whether later calls may run this one's kernels again, and none of its Python."""
        return False

    def replay(self, state: Any, batch: Any, donate: bool) -> Any:
        """The step's result, if a recording is ready that fits. It is asked before all else."""
        return None

    def loop(
        self, step: Any, state: Any, first: Any, batches: Any, otherwise: Callable[[], T]
    ) -> T:
        """Run the step on each row of `batches`, and stack the metrics, as `otherwise()` does.

        `first` is the first row.
        """
        return otherwise()

    def run(self, stage: Stage, key: Key, work: Callable[[Stage], T], shapes: object = ()) -> T:
        """Return `work(stage)`, with a faster function in place of `stage` if there is one.

        `key` tells apart uses that should not share compiled code, and `shapes` are those of the
        inputs that may vary. `work` may be run again if the faster function fails.
        """
        return work(stage)

    def run_in_buckets(
        self, stage: Stage, key: Key, work: Callable[[Stage], T], shapes: object, least_bytes: int
    ) -> T:
        """Like `run`, for a loss whose gradients are wanted as early as can be, in such buckets."""
        return self.run(stage, key, work, shapes)

    def fuse(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object,
        otherwise: Callable[[], T],
    ) -> T:
        """Like `run`, for a stage that calls autograd and is valid only as one whole graph.

        Where it cannot be that, `otherwise()` gives the same result in another way.
        """
        return otherwise()

    def seed_device(
        self, device: torch.device, seed: int, stream: prng.Stream
    ) -> AbstractContextManager[None]:
        """Seed the device's generator for a block, and put it back afterwards."""
        return prng.device_generator(device, seed)

    def report(self, fallback: str) -> None:
        """Hear that a layer has taken a slower way. `compile` puts its log's method here."""

    def on_mismatch(self, problem: str) -> None:
        """Hear that a graph is left out as wrong. `compile` puts its log's method here."""

    def on_changing_shapes(self, reason: str) -> None:
        """Hear that a batch's values decide the shapes inside the step, as the user has asked."""

    def on_host_work(self, reason: str) -> None:
        """Hear that the step has done something which a replay of its kernels would leave out."""
