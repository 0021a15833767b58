"""Running a stack forward only."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import attrs

from stepfn.combinators.steps.repeat import each_step
from stepfn.combinators.steps.sequence import Sequence, sequence
from stepfn.combinators.steps.vmap import Vmap, vmap
from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose
from stepfn.compiler.compile import with_barrier
from stepfn.core import Batch, GradFn, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.batch import batch_tensors, check_batches, for_step
from stepfn.core.layer import chain, sketch, stack_traits
from stepfn.core.slots import INITIAL_CARRY
from stepfn.core.state import check_state
from stepfn.distributed.division import check_division
from stepfn.errors import BatchError, CompositionError
from stepfn.execution.rehearsal import rehearsal_for
from stepfn.metrics.merge import MetricAggregator, loss_metrics, with_rules
from stepfn.tensors import ops, prng, pytree


def eval_step(grads: GradFn) -> Step:
    """A step that runs only the forward pass, as under `model.eval()` and `torch.no_grad()`.

    Its metrics are `loss`, `weight` and the loss's own. In the state only `carry` and `rng` change.

    Args:
        grads: A gradient function, such as a training step's `step.grads`.

    Examples:
        >>> step = sf.eval_step(sf.grad(lambda w, x: (w * x).mean()))
        >>> step(step.init(torch.ones(())), torch.tensor([1.0, 3.0]))[1]
        {'loss': tensor(2.), 'weight': tensor(2)}
    """
    return EvalStep(grads)


@attrs.frozen
class EvalStep(Step):
    inner: GradFn

    _rules = Rules(
        "eval_step",
        Level.EVALUATION,
        refusal="eval_step() makes no update for {outer}().\nLeave {outer}() out.",
        instead="Give it the step's gradient function: step.grads.",
    )
    _traits = Traits(evaluates=True)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        grads = self.inner(state._within(training=False), batch)
        loss = ops.divide(grads.total, grads.weight)
        new, own = state._evolve(carry=grads.carry, rng=prng.advance(state.rng)), grads._metrics
        return new._report({"loss": loss, "weight": grads.weight, **loss_metrics(loss, own)})


def evaluate(eval_step: Step, state: TrainState, batches: Iterable[Batch]) -> dict[str, Any]:
    """The metrics of a whole pass over some batches, as Python numbers.

    Each metric is merged by its rule, so the loss is that of all the data as one batch. The pass
    starts from the initial carry. Under `all_reduce`, every rank gets the result of all.

    A batch is not moved if some of its tensors are on the device already.

    Args:
        eval_step: The result of `eval_step`, which may be compiled or have `derive` around it.
        state: The state, which is not changed.
        batches: Any iterable. Batches on the host are moved to the state's device. Ranks may have
            different numbers of them.

    Raises:
        BatchError: If there are no batches.
        LossError: If the loss is a scalar that cannot be merged exactly over the batches.
        RankError: If several ranks have the same batches, which would count more than once.

    Examples:
        >>> step = sf.eval_step(sf.grad(lambda w, x: (w * x).mean()))
        >>> sf.evaluate(step, step.init(torch.ones(())), [torch.tensor([4.0]), torch.zeros(3)])
        {'loss': 1.0, 'weight': 4}
    """
    if not (traits := stack_traits(eval_step)).evaluates:
        raise CompositionError(
            f"evaluate() takes an evaluation step, but got {sketch(eval_step)}.\n"
            "Make one with eval_step(grads) or eval_step(step.grads)."
        )
    check_batches("batches", batches)
    check_state(state)
    if ranks := traits.ranks():
        with ranks.reporting_failure():
            first = list(itertools.islice(rest := iter(batches), 1))
        check_division(ranks, batches, first, "batches to evaluate")
        batches = itertools.chain(first, rest)
    return merged_over(eval_step, state, batches)


def merged_over(eval_step: Step, state: TrainState, batches: Iterable[Batch]) -> dict[str, Any]:
    state = with_initial_carry(state)
    state = state._sharing(opt_state=None)  # or a CUDA graph would copy it
    eval_step, aggregator = with_barrier(eval_step, state), MetricAggregator()
    rehearsal, first = rehearsal_for(eval_step, state, merged=True), []
    for batch in _in_step(iter(batches), stack_traits(eval_step).ranks()):
        # In a batch that the caller has moved, what is still on the host is meant to be.
        is_moved = any(tensor.device == state.device for tensor in batch_tensors(batch))
        batch = batch if is_moved else for_step(batch, state.device)
        first.append((state, batch))
        while aggregator and first:  # One batch alone is not merged.
            rehearsal.run_if_due(eval_step, *first.pop(0))
        state, metrics = eval_step(state, batch)
        for own in each_step(eval_step, state, metrics):
            aggregator.add(with_rules(own))
    if not aggregator:
        raise BatchError("evaluate() got no batches. A generator is used up after one pass.")
    return {name: value.tolist() for name, value in aggregator.result().items()}


def eval_step_for(step: Step) -> Step:
    """The step that evaluates a training step's loss, or that of each of its parts."""
    *outer, last = itertools.takewhile(lambda layer: isinstance(layer, Step), chain(step))
    if isinstance(last, Sequence):
        evaluation = sequence(**{name: eval_step_for(part) for name, part in last.parts.items()})
    else:
        evaluation = eval_step(step.grads)
    return vmap(evaluation) if any(isinstance(layer, Vmap) for layer in outer) else evaluation


def with_initial_carry(state: TrainState) -> TrainState:
    """Training keeps a carry's shapes, so one of other shapes is the caller's, and stays."""
    initial = state._extras.get(INITIAL_CARRY)
    if initial is None or pytree.mismatch("carry", state.carry, initial, dtypes=False):
        return state
    return state._evolve(carry=ops.clone(initial))


def _in_step(batches: Iterator[Batch], ranks: RankGroup | None) -> Iterator[Batch]:
    """This rank's batches, and then empty ones for as long as another rank has any."""
    done = object()
    while True:
        with ranks.reporting_failure() if ranks else nullcontext():
            batch = next(batches, done)
        if not (ranks.add(Purpose.EVALUATE, batch is not done)[0] if ranks else batch is not done):
            return
        yield None if batch is done else batch
