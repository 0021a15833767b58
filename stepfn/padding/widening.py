"""Giving a microbatch some of its padding back, if the model fails on so few positions."""

import torch

from stepfn.core import GradFn, Grads, TrainState
from stepfn.errors import BatchError, StepfnError
from stepfn.padding.masks import Trimmed
from stepfn.trial.compare import is_running


class Widening:
    """The width doubles until it will do, so that it depends on no earlier batch."""

    def __init__(self) -> None:
        self._too_short: set[tuple[int, ...]] = set()

    def run(self, grads: GradFn, state: TrainState, part: Trimmed) -> Grads:
        failed: list[tuple[int, ...]] = []
        cause = ""
        while not part.is_whole():
            if part.widths not in self._too_short:
                try:
                    result = grads(state, part.batch())
                    break
                except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                    if isinstance(error, StepfnError | torch.OutOfMemoryError):
                        raise
                    cause = str(error)
                    failed.append(part.widths)
            part = part.wider()
        else:
            result = grads(state, part.batch())  # If this fails too, the width was not at fault.
            if failed and is_running() and (unlisted := part.padded.unlisted()):
                raise BatchError(
                    f"The loss fails on trimmed examples ({cause}). {unlisted} are shaped like a "
                    "mask but are not trimmed with it. List them for trim_padding() too."
                )
        self._too_short.update(failed)
        return result
