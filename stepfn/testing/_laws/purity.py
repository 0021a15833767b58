"""The laws that compare a step with itself: pure, stable, resumable, and donation."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from stepfn.compat.devices import device_ops
from stepfn.core import Batch, Metrics, TrainState
from stepfn.errors import DonatedStateError
from stepfn.loop import load, save
from stepfn.tensors import prng, pytree
from stepfn.tensors.flat import unpack
from stepfn.testing._case import Case, attempt, own
from stepfn.testing._compare import Broken, Leaves, differ, leaves, outcome

_HIDDEN = (
    "Something outside the state changes from call to call, such as a counter in a closure or a "
    "generator object. Keep it in state.extras, and draw inside `with seeded(state, tag):`."
)


def pure(case: Case, batch: Batch) -> None:
    times = 4  # enough for a graph to be captured and replayed
    state = pure_call(case, case.start.clone(), batch, times)
    if attempt(lambda: case.step(state.clone(), own(batch))) is not None:
        pure_call(case, state, batch, times)


def pure_call(case: Case, state: TrainState, batch: Batch, times: int) -> TrainState:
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
        model = {
            **dict(model.named_parameters()),
            **dict(model.named_buffers()),
            **gradients,
            **modes,
        }
    return {**leaves("state", state), **leaves("batch", batch), **leaves("model", model)}


def generators(state: TrainState) -> Leaves:
    numpy: Any = np.random.get_state()
    found = {
        "torch's global generator": torch.get_rng_state(),
        "the global generator of `random`": hash(random.getstate()[1]),
        "NumPy's global generator": hash((numpy[1].tobytes(), numpy[2])),
    }
    if (device := state.device).type != "cpu":
        found[f"the generator of {device}"] = (
            device_ops(device).generators(device).get_rng_state(device)
        )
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
    spoilt = pytree.map_tensors(lambda x: x * torch.nan if x.is_floating_point() else x, batch)
    state = case.start.clone()
    for given in (batch, batch, None, spoilt, batch):
        if result := attempt(lambda state=state, given=given: case.step(state, own(given))):  # type: ignore[misc]
            check_form(case, state := result[0])


def check_form(case: Case, state: TrainState) -> None:
    if changed := differ(form(state), case.once("form", lambda: form(case.start))):
        raise Broken(
            f"after a step {changed}",
            "A wrap changes the state's form. Add slots in its `init`, and give each value "
            "the dtype and shape that it had: arithmetic with fp64 or a float may promote.",
        )


def form(state: TrainState) -> Leaves:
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
        loaded = load(folder, like=case.placed(case.init(case.model, seed=1)), alone=True)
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
