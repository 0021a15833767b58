"""`fit`, and the checks of the step that it is given."""

from collections.abc import Iterable
from typing import Any

import attrs

from stepfn.checkpoint.files import PathLike
from stepfn.combinators.grads.accumulate import Accumulate
from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.combinators.grads.drop_nonfinite import DropNonfinite
from stepfn.combinators.grads.trim_padding import TrimPadding
from stepfn.combinators.grads.with_totals import WithTotals
from stepfn.combinators.steps.optimize import Optimize
from stepfn.combinators.steps.vmap import Vmap
from stepfn.compiler.compile import with_barrier
from stepfn.core import Step, TrainState
from stepfn.core.batch import check_batches
from stepfn.core.layer import find, is_users, layers, rules_of, sketch, stack_traits
from stepfn.core.state import check_state
from stepfn.errors import CompositionError, check_count
from stepfn.loop._history import History
from stepfn.loop._hooks import Every, Hook
from stepfn.loop._logger import Sink
from stepfn.loop._options import Options
from stepfn.loop._trainer import Trainer
from stepfn.loop._validation import Validation


def fit(
    step: Step,
    state: TrainState,
    data: Iterable[Any],
    *,
    max_updates: int | None = None,
    max_epochs: int | None = None,
    max_seconds: float | None = None,
    window: int = 1,
    validation: Validation | Iterable[Any] | None = None,
    hooks: Hook | Every | Iterable[Hook | Every] = (),
    checkpoint_dir: PathLike | None = None,
    checkpoint_every: int = 1000,
    keep: int | None = 3,
    background: bool = False,
    save_frozen: bool = True,
    log: Sink | Iterable[Sink] = (),
    log_every: int = 50,
    progress: bool = True,
    timing: bool = False,
    max_skips: int | None = 100,
    redraws: int = 0,
    save_first_skip: PathLike | None = None,
) -> tuple[TrainState, History]:
    """Train until the first limit is reached, with logging, validation and checkpoints.

    At its core is `for batch in data: state, metrics = step(state, batch)`, once for each epoch. It
    returns the last state and a `History`.

    Args:
        step: A training step.
        state: The first state. It is not consumed, even if the step donates.
        data: Any iterable of batches, which are moved to the state's device.
        max_updates: Stop when `counters.updates` reaches this.
        max_epochs: Stop after this many passes, those before a resume included.
        max_seconds: Stop when this call has run this long.
        window: Give the step this many batches at a time, as `Microbatches`.
        validation: A `loop.Validation`, or batches to evaluate after each epoch.
        hooks: Functions `fn(state, metrics)` that run after each update, or as `loop.every` says.
        checkpoint_dir: Save there, and resume from there if it has a checkpoint.
        checkpoint_every: The updates between two checkpoints.
        keep: How many checkpoints to keep, beside the best. `None` keeps all.
        background: Write checkpoints in a thread.
        save_frozen: If false, frozen parameters are saved only as checksums, and a resume takes
            them from `state`.
        log: Sinks, which are functions of a record, such as `loop.JsonLines(path)`.
        log_every: The steps in one record.
        progress: Print the step and an outline of the model, and then a progress bar.
        timing: Time the parts of each step, for `history.timings`. That slows it down.
        max_skips: Give up after this many skipped steps in a row.
        redraws: In each step and rank, how many microbatches that `drop_nonfinite` drops are
            replaced by the next batches.
        save_first_skip: A directory for the state and the batch of the first step that is skipped,
            other than for an overflow or an empty batch.

    Raises:
        SkipError: After `max_skips`, with the causes. Any exception during training has the
            attributes `state` and `history`.
        CheckpointError: If the directory is in use or holds another run, or if its checkpoint
            cannot be resumed with this state and this data.
        RankError: If the ranks differ in their settings, or have not divided the data.

    Examples:
        >>> step = sf.make_step(lambda w, x: (w * x).mean(), optim.sgd(1.0))
        >>> state = step.init(torch.zeros(()))
        >>> state, history = sf.fit(step, state, [torch.ones(2)], max_updates=3, progress=False)
        >>> state.params, history.stopped
        (tensor(-3.), 'max_updates')
    """
    arguments = locals()
    options = Options(**{name: arguments[name] for name in attrs.fields_dict(Options)})
    _check_step(step, window, redraws)
    check_state(state)
    check_batches("data", data)
    return Trainer(with_barrier(step, state), state, options).run(state, data)


def _check_step(step: object, window: int, redraws: int) -> None:
    if find(step, Optimize) is None:
        raise CompositionError(
            f"fit() takes a training step, but got {sketch(step)}.\n"
            "Make one with make_step(loss_fn, optimizer), or optimize(grads, optimizer)."
        )
    check_count("window", window)
    check_count("redraws", redraws, least=0)
    traits = stack_traits(step)
    if window > 1 and traits.loops:
        raise CompositionError("scan() takes tensors, and no Microbatches.\nSet window=1.")
    if redraws and traits.composite:
        raise CompositionError(
            "A replacement would reach only one of this step's updates.\nSet redraws=0."
        )
    splits = [layer.microbatches for layer in layers(step) if isinstance(layer, Accumulate)]
    takes_parts = splits or any(is_users(x) or isinstance(x, CachedGrad) for x in layers(step))
    if window > 1 and not takes_parts:
        raise CompositionError(
            f"window={window} hands the step Microbatches, but it has no accumulate().\nAdd one."
        )
    if not redraws:
        return
    if not (splits and find(step, DropNonfinite) is not None) or (window == 1 and max(splits) > 1):
        raise CompositionError(
            "redraws replaces a dropped microbatch by the next batch of the data.\nUse "
            "accumulate(drop_nonfinite(grads)), with window=k for k microbatches."
        )
    if layer := find(step, WithTotals) or find(step, Vmap) or find(step, TrimPadding):
        raise CompositionError(
            f"{rules_of(layer).name}() cannot take a replacement in mid-step.\nSet redraws=0."
        )
