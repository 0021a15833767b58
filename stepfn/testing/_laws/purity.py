"""The laws that compare a step with itself: pure, stable, resumable, donation, and a total skip."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from stepfn.combinators.wrap import wrap
from stepfn.compat.devices import device_ops
from stepfn.core import Batch, GradFn, Grads, Metrics, Step, TrainState, slots
from stepfn.core.layer import rebuilt
from stepfn.core.slots import moves_on_a_skip
from stepfn.errors import DonatedStateError
from stepfn.loop import load, save
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.flat import unpack
from stepfn.testing._case import LOSSES, Case, attempt, for_each_part, own
from stepfn.testing._compare import Broken, Leaves, differ, leaves, outcome

_HIDDEN = (
    "Something outside the state changes from call to call, such as a counter in a closure or a "
    "generator object. Keep it in state.extras, and draw inside `with seeded(state, tag):`."
)


def pure(case: Case, batch: Batch) -> None:
    times = 4  # enough for a graph to be captured and replayed
    state = _pure_call(case, case.start.clone(), batch, times)
    if attempt(case.step, state.clone(), own(batch)) is not None:
        _pure_call(case, state, batch, times)


def pure_update(case: Case, state: TrainState, batch: Batch) -> TrainState | None:
    new = _pure_call(case, state, batch, times=2)
    return None if differ(_signature(new), _signature(state)) else new  # which `stable` tells


def _pure_call(case: Case, state: TrainState, batch: Batch, times: int) -> TrainState:
    """The next state, if so many calls change nothing and come out the same."""
    new, metrics = _harmless_call(case, state, batch, seed=1)
    first = outcome(new, metrics)
    for seed in range(2, times + 1):
        again = outcome(*_harmless_call(case, state, batch, seed))
        if changed := differ(again, first, case.exactness):
            raise Broken(f"with the same inputs again, {changed}", _HIDDEN)
    return new


def _harmless_call(
    case: Case, state: TrainState, batch: Batch, seed: int
) -> tuple[TrainState, Metrics]:
    given = own(batch)
    before = _surroundings(case, state, given)
    with prng.host_generators(seed), settings_kept():
        positions, settings = generators(state), _settings()
        result = case.step(state, given)
        if changed := differ(generators(state), positions):
            raise Broken(
                f"the step drew random numbers from {changed.leaf}",
                "A wrap or a schedule draws random numbers. Randomness is state: draw inside "
                "`with seeded(state, tag):`.",
            )
        if changed := differ(_settings(), settings):
            raise Broken(f"after the step {changed}", "Put the setting back, or use `with`.")
    if changed := differ(_surroundings(case, state, given), before):
        raise Broken(
            f"the step wrote to its input: {changed}",
            "A wrap or an optimizer works in place. Make a new tensor: x = x * 2, not x *= 2.",
        )
    return result


def _surroundings(case: Case, state: TrainState, batch: Batch) -> Leaves:
    model = case.model
    if isinstance(model, nn.Module):
        gradients = {f"{name}.grad": param.grad for name, param in model.named_parameters()}
        modes = {f"{name}.training": module.training for name, module in model.named_modules()}
        model = dict(model.named_parameters()) | dict(model.named_buffers()) | gradients | modes
    return {**leaves("state", state), **leaves("batch", batch), **leaves("model", model)}


def generators(state: TrainState) -> Leaves:
    numpy: Any = np.random.get_state()
    found = {
        "torch's global generator": torch.get_rng_state(),
        "the global generator of `random`": hash(random.getstate()[1]),
        "NumPy's global generator": hash((numpy[1].tobytes(), numpy[2])),
    }
    if (device := state.device).type != "cpu":
        module = device_ops(device).generators(device)
        found[f"the generator of {device}"] = module.get_rng_state(device)
    return found


_SETTINGS: dict[str, tuple[Any, Any]] = {
    "torch.is_grad_enabled()": (torch.is_grad_enabled, torch.set_grad_enabled),
    "torch.get_default_dtype()": (torch.get_default_dtype, torch.set_default_dtype),
    "torch.is_anomaly_enabled()": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "torch.get_num_threads()": (torch.get_num_threads, torch.set_num_threads),
    "torch.are_deterministic_algorithms_enabled()": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
    ),
}


def _settings() -> Leaves:
    return {name: get() for name, (get, _) in _SETTINGS.items()}


@contextmanager
def settings_kept() -> Iterator[None]:
    settings = _settings()
    try:
        yield
    finally:
        for name, (get, put) in _SETTINGS.items():
            if get() != settings[name]:
                put(settings[name])


def stable(case: Case, batch: Batch) -> None:
    state = case.start.clone()
    for given in (batch, batch, None, _spoilt(batch), batch):
        if result := attempt(case.step, state, own(given)):
            _check_signature(case, state := result[0])


def stable_update(case: Case, state: TrainState, batch: Batch) -> TrainState:
    _check_signature(case, new := case.step(state, own(batch))[0])
    return new


def _check_signature(case: Case, state: TrainState) -> None:
    if changed := differ(_signature(state), case.once("signature", lambda: _signature(case.start))):
        raise Broken(
            f"after a step {changed}",
            "A wrap changes the state's structure. Add slots in its `init`, and give each value "
            "the dtype and shape that it had: arithmetic with fp64 or a float may promote.",
        )


def _signature(state: TrainState) -> Leaves:
    return {
        pytree.describe(f"state.{path[0]}", path[1:]): (
            f"{pytree.summary(leaf)} on {leaf.device}" + " that requires grad" * leaf.requires_grad
        )
        for path, leaf in pytree.walk(unpack(state._trees()))
        if isinstance(leaf, torch.Tensor)
    }


def resumable(case: Case, batch: Batch) -> None:
    check_resumes(case, case.step(case.warm(batch), own(batch))[0], batch, updates=1)


def check_resumes(case: Case, state: TrainState, batch: Batch, updates: int) -> None:
    def carried_on(state: TrainState) -> Leaves:
        for _ in range(updates):
            state, metrics = case.update(case.step, state, batch)
        return outcome(state, metrics)

    with tempfile.TemporaryDirectory() as folder:
        save(state, folder, alone=True)
        unbroken = carried_on(state)
        loaded = load(folder, like=case.step.placed(case.init(case.model, seed=1)), alone=True)
    if changed := differ(carried_on(loaded), unbroken, case.exactness):
        raise Broken(f"after save and load, {changed}", _HIDDEN)


def donation(case: Case, batch: Batch) -> None:
    donating = case.once("donating", lambda: case.compiled(case.plain, donate=True))
    parent = case.warm(batch)
    state, _ = case.step(parent, own(batch))
    sharing, copied = state.replace(rng=state.rng), state.clone()
    before = leaves("another state", parent) | leaves("its clone", copied)
    expected = outcome(*case.step(copied, own(batch)))

    new, metrics = donating(state, own(batch))
    found = outcome(new, metrics)
    if changed := differ(_sturdy(found), _sturdy(expected), case.tolerance(), scale=1e-3):
        raise Broken(f"with donate=True, {changed}", "A tensor is read after it was written over.")
    for _ in range(3):
        new, _ = donating(new, own(batch))
    kept = before | {name: value for name, value in found.items() if name.startswith("metrics")}
    now = leaves("another state", parent) | leaves("its clone", copied) | leaves("metrics", metrics)
    if changed := differ(now, kept):
        raise Broken(
            f"after later donated steps, {changed}",
            "It is a view of the parameters or the optimizer's state. Keep a clone().",
        )
    for consumed in (state, sharing):
        try:
            case.step(consumed, own(batch))
        except DonatedStateError:
            continue
        raise Broken("a donated state can be used again", "The backend has not consumed it.")


def _sturdy(found: Leaves) -> Leaves:
    """Without the masks of `prune`, which rounding may flip."""
    return {name: value for name, value in found.items() if "['masks']" not in name}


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
    for after, when in _skips(case, state, batch):
        _check_total(case, state, batch, after, when)


def skipped_update(case: Case, state: TrainState, batch: Batch) -> TrainState | None:
    """Check one kind of skip from this state, and then make the update."""
    if (skipped := next(_skips(case, state, batch), None)) is None:
        return None
    _check_total(case, state, batch, *skipped)
    return case.update(case.step, state, batch)[0]


def _skips(case: Case, state: TrainState, batch: Batch) -> Iterator[tuple[TrainState, str]]:
    """The state after each kind of skip that the step can be brought to, and words for it."""
    spoiling = case.once("spoiling", lambda: case.compiled(rebuilt(case.plain, _spoiling)))
    ways: dict[str, tuple[Step, Batch]] = {
        "a gradient of NaN": (spoiling, batch),
        "a batch of NaN": (case.step, _spoilt(batch)),
        "an empty batch": (case.step, None),
    }
    for cause, (step, bad) in ways.items():
        result = attempt(case.update, step, state, bad)
        if result is not None and _is_skip(case, state, *result):
            yield result[0], f"on a skip for {cause}"


def _is_skip(case: Case, before: TrainState, after: TrainState, metrics: Metrics) -> bool:
    if not case.parts:
        return bool(metrics.get("skipped", False))
    old, new = before._fetched().counters, after._fetched().counters
    return bool(new.skipped > old.skipped and new.updates == old.updates)


def _spoilt(batch: Batch) -> Batch:
    return pytree.map_tensors(lambda x: x * torch.nan if x.is_floating_point() else x, batch)


def _spoiling(layer: Any) -> Any:
    def spoil(inner: GradFn, state: TrainState, batch: Batch) -> Grads:
        grads = inner(state, batch)
        return grads._evolve(raw=ops.map(lambda raw: raw * torch.nan, grads._raw))

    return wrap(layer, spoil) if isinstance(layer, LOSSES) else layer


def _check_total(
    case: Case, before: TrainState, batch: Batch, after: TrainState, when: str
) -> None:
    if changed := differ(_fixed(after), _fixed(before)):
        raise Broken(f"{when}, {changed}", _SELECT)
    if changed := differ(_finite(after), _finite(before)):
        raise Broken(f"{when}, {changed.leaf} stops being finite", _SELECT)
    if case.parts:  # whose counters and schedules are their own
        return
    old, new = before.counters, after.counters
    if new.steps != old.steps + case.calls or new.skipped != old.skipped + 1:
        raise Broken(f"{when}, the counters do not count it", "A wrap returns its old state.")

    def next_update(state: TrainState) -> Leaves:
        found = outcome(*case.update(case.step, state, batch))
        names = [k for k in sorted(found) if k == "metrics['lr']" or k.startswith("state.params")]
        return {name: found[name] for name in names}

    as_before = after.replace(rng=before.rng, scaler=before.scaler, carry=before.carry)
    if changed := differ(next_update(as_before), next_update(before), case.exactness):
        raise Broken(
            f"in the update after a skip, {changed}",
            "A schedule advances on a skip. Let it follow counters.updates, not counters.steps or "
            "a count of its own.",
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
