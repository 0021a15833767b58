"""`skip_if`: leave out an update on a condition of the user's own."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from stepfn.combinators.steps.guarded import Guarded
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState
from stepfn.core.guard import Guard
from stepfn.errors import CompositionError, check_function
from stepfn.printing import name_of
from stepfn.tensors import pytree

Predicate = Callable[[Metrics], Tensor]


def skip_if(step: Step, predicate: Predicate) -> Step:
    """Skip an update on a condition of your own, as `if not bad: optimizer.step()` would.

    A skip changes no weight, moment, buffer or schedule.

    Args:
        step: A training step.
        predicate: `predicate(metrics)` sees `loss`, `weight`, `grad_norm`, `finite` and the loss's
            own metrics, and gives a bool tensor. It is compiled with the update, so it must not
            branch on their values.

    Examples:
        >>> step = sf.optimize(sf.grad(lambda w, x: (w * x).mean()), optim.sgd(1.0))
        >>> step = sf.skip_if(step, lambda metrics: metrics["grad_norm"] > 10)
        >>> state, metrics = step(step.init(torch.zeros(())), torch.tensor([50.0]))
        >>> state.params, metrics["skipped"]
        (tensor(0.), tensor(True))
    """
    check_function("skip_if", "predicate", predicate)
    return SkipIf(step, predicate)


class Unless(Guard):
    reads_own_metrics = True

    def __init__(self, predicate: Predicate) -> None:
        self.predicate = predicate

    def rejects(self, metrics: Metrics, has_run: bool) -> Tensor:
        try:
            verdict = self.predicate({name: value.clone() for name, value in metrics.items()})
        except KeyError as error:
            if not has_run:
                return super().rejects(metrics, has_run)
            fix = "If some steps lack it, use metrics.get()."
            raise self._fault(f"reads {error}, but its metrics are {list(metrics)}", fix) from error
        if not (
            isinstance(verdict, Tensor) and verdict.dtype == torch.bool and verdict.numel() == 1
        ):
            fix = "Return one bool as a tensor, and join conditions with & and |."
            raise self._fault(f"returned {pytree.summary(verdict)}", fix)
        return verdict.reshape(())

    def _fault(self, what: str, fix: str) -> CompositionError:
        return CompositionError(f"{name_of(self.predicate)}(), given to skip_if(), {what}.\n{fix}")


@attrs.frozen
class SkipIf(Guarded):
    predicate: Predicate

    _rules = Rules("skip_if", Level.UPDATE)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        return self.under(Unless(self.predicate), state, batch)
