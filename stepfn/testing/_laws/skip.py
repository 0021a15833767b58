"""The law that a skip is total."""

from collections.abc import Iterator
from typing import Any

import torch

from stepfn.combinators.wrap import wrap
from stepfn.core import Batch, GradFn, Grads, Metrics, Step, TrainState, slots
from stepfn.core.layer import rebuilt
from stepfn.core.slots import moves_on_a_skip
from stepfn.tensors import ops, pytree
from stepfn.testing._case import LOSSES, Case, attempt, for_each_part
from stepfn.testing._compare import Broken, Leaves, differ, leaves, outcome

_BUILT_IN = (slots.EMA, slots.MASKS, slots.LR_SCALE, slots.PENDING, slots.SPIKES, slots.MASTER)
_SELECT = (
    "A wrap outside skip_nonfinite() acts on every step. Select with "
    "torch.where(metrics['applied'], new, old), since 0 * NaN is NaN; or move it inside."
)


def skip(case: Case, batch: Batch) -> None:
    """For each part alone, and then for a call in which all are skipped."""
    if case.parts:
        for_each_part(_skip)(case, batch)
    _skip(case, batch)


def _skip(case: Case, batch: Batch) -> None:
    state = case.warm(batch)
    for after, when in skips(case, state, batch):
        check_total(case, state, batch, after, when)


def skips(case: Case, state: TrainState, batch: Batch) -> Iterator[tuple[TrainState, str]]:
    """The state after each kind of skip that the step can be brought to, and words for it."""
    spoilt = pytree.map_tensors(lambda x: x * torch.nan if x.is_floating_point() else x, batch)
    spoiling = case.once("spoiling", lambda: case.compiled(rebuilt(case.plain, _spoiling)))
    ways: dict[str, tuple[Step, Batch]] = {
        "a gradient of NaN": (spoiling, batch),
        "a batch of NaN": (case.step, spoilt),
        "an empty batch": (case.step, None),
    }
    for cause, (step, bad) in ways.items():
        result = attempt(lambda step=step, bad=bad: case.update(step, state, bad))  # type: ignore[misc]
        if result is not None and _is_skip(case, state, *result):
            yield result[0], f"on a skip for {cause}"


def _is_skip(case: Case, before: TrainState, after: TrainState, metrics: Metrics) -> bool:
    if not case.parts:
        return bool(metrics.get("skipped", False))
    old, new = before._fetched().counters, after._fetched().counters
    return bool(new.skipped > old.skipped and new.updates == old.updates)


def _spoiling(layer: Any) -> Any:
    def spoil(inner: GradFn, state: TrainState, batch: Batch) -> Grads:
        grads = inner(state, batch)
        return grads._evolve(raw=ops.map(lambda raw: raw * torch.nan, grads._raw))

    return wrap(layer, spoil) if isinstance(layer, LOSSES) else layer


def check_total(case: Case, before: TrainState, batch: Batch, after: TrainState, when: str) -> None:
    if changed := differ(_fixed(after), _fixed(before)):
        raise Broken(f"{when}, {changed}", _SELECT)
    if changed := differ(_finite(after), _finite(before)):
        raise Broken(f"{when}, {changed.leaf} stops being finite", _SELECT)
    if case.parts:  # whose counters and schedules are their own
        return
    if (after.counters.steps, after.counters.skipped) != (
        before.counters.steps + case.calls,
        before.counters.skipped + 1,
    ):
        raise Broken(f"{when}, the counters do not count it", "A wrap hands back its old state.")

    def next_update(state: TrainState) -> Leaves:
        found = outcome(*case.update(case.step, state, batch))
        return {
            k: found[k]
            for k in sorted(found)
            if k == "metrics['lr']" or k.startswith("state.params")
        }

    as_before = after.replace(rng=before.rng, scaler=before.scaler, carry=before.carry)
    if changed := differ(next_update(as_before), next_update(before), case.exactness):
        raise Broken(
            f"in the update after a skip, {changed}",
            "A schedule moves on a skip. Let it follow counters.updates, not counters.steps or a "
            "count of its own.",
        )


def _fixed(state: TrainState) -> Leaves:
    """A user's own slot may count calls, but one that is shaped like parameters must stay."""
    shapes = {shape for shape in state._skeleton.layout.shapes if shape.numel() > 1}

    def stays(name: str, tree: Any) -> bool:
        if moves_on_a_skip(name) and name != slots.PENDING:
            return False
        if name.startswith(_BUILT_IN):
            return True
        if any(x.is_floating_point() and x.shape in shapes for x in pytree.tensors(tree)):
            return True
        alike = not pytree.mismatch("", tree, state.params, dtypes=False)
        return alike and pytree.children(tree) is not None

    extras = {name: tree for name, tree in state.extras.items() if stays(name, tree)}
    found = leaves("state", state.replace(extras=extras))
    moving = ("state.scaler", "state.rng", "state.carry", "state.counters['s")
    return {name: value for name, value in found.items() if not name.startswith(moving)}


def _finite(state: TrainState) -> Leaves:
    return {name: not x.isnan().any() for name, x in leaves("state.extras", state.extras).items()}
