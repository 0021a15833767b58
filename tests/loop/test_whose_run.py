"""`fit` resumes its own run, and neither returns another's nor throws a state away."""

import types
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import stepfn as sf
from stepfn import loop, optim
from support import assert_same, dot, t, weight

STEP = sf.make_step(dot, optim.sgd(1.0))


@pytest.fixture
def fit(tmp_path):
    return partial(sf.fit, checkpoint_dir=tmp_path, progress=False)


class Own(Dataset):
    def __init__(self, values):
        self.values, self.graph = values, torch.eye(2).to_sparse()

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


def script(lr=1.0, scale=1.0, power=1, rate=0.0, data=None, backend="eager", square=False):
    """What a new process would build: other objects, and other first weights."""
    settings = types.SimpleNamespace(power=power, unread=torch.rand(()).item())

    def helper(x):
        return x**settings.power

    def linear(model, x):
        return scale * helper(model(x[:, None])).mean()

    def squared(model, x):
        return scale * helper(model(x[:, None])).square().mean()

    squared.__name__ = "linear"
    step = sf.make_step(squared if square else linear, optim.sgd(lr))
    step = sf.compile(step, backend) if backend else step
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout(rate))
    return step, step.init(model), data or DataLoader(Own(t(1, 2, 3, 4)), 2)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.1}, r"the step, which was .*sgd\(1.0\)"),
        ({"scale": 2.0}, "a number that it reads"),
        ({"power": 3}, "a number that it reads"),
        ({"square": True}, "code"),
        ({"rate": 0.5}, "the model's layers"),
        ({"data": DataLoader(Own(t(5, 6, 7, 8)), 2)}, "the examples"),
        ({"data": DataLoader(Own(t(1, 2, 3, 4)), 4)}, "batch size, from 2 to 4"),
    ],
)
@pytest.mark.parametrize("limit", [{"max_updates": 3}, {"max_epochs": 1}])
def test_a_finished_run_is_returned_only_to_its_own_script(change, named, limit, fit):
    state, _ = fit(*script(), **limit)
    with pytest.raises(sf.CheckpointError, match=f"finished run.*{named}.*another checkpoint_dir"):
        fit(*script(**change), **limit)
    assert_same(fit(*script(backend=None), **limit)[0].params, state.params)
    assert_same(fit(*script(**change), max_updates=0)[0].params, state.params)


class Experiment:
    def __init__(self, criterion=None, scale=1.0):
        self.criterion, self.started = criterion or nn.HuberLoss(), torch.rand(()).item()
        self.args = types.SimpleNamespace(loss={"scale": scale})

    def __call__(self, model, x):
        return self.args.loss["scale"] * self.criterion(model["w"] * x, x)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"criterion": nn.L1Loss()}),
        ({}, {"criterion": nn.HuberLoss(delta=5)}),
        ({"criterion": nn.functional.mse_loss}, {"criterion": nn.functional.l1_loss}),
        ({}, {"scale": 2.0}),
    ],
)
@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.__call__, partial])
def test_what_a_loss_reads_tells_runs_apart_and_nothing_else_does(first, second, form, fit):
    def train(settings):
        step = sf.make_step(form(Experiment(**settings)), optim.sgd(0.1))
        return fit(step, step.init(weight()), [t(1)], max_updates=2)[0]

    assert_same(train(first), train(first))
    with pytest.raises(sf.CheckpointError, match="finished run"):
        train(second)


def test_another_window_or_a_lower_limit_is_another_run(fit):
    fit(STEP, STEP.init(weight()), [t(1)] * 2, max_epochs=3)
    for named, options in {
        "window": {"max_epochs": 3, "window": 2},
        "limit": {"max_epochs": 1},
    }.items():
        with pytest.raises(sf.CheckpointError, match=f"changed: the {named}"):
            fit(STEP, STEP.init(weight()), [t(1)] * 2, **options)
    assert fit(STEP, STEP.init(weight()), [t(1)] * 2, max_updates=6)[0].params["w"] == -6


def test_a_hugging_face_dataset_is_told_by_its_rows_and_not_by_its_augmentation(fit):
    from datasets import Dataset

    def train(*values):
        rows = Dataset.from_dict({"x": list(values)})
        rows.set_transform(lambda x: {"x": t(*x["x"]), "noise": torch.rand(len(x["x"]))})
        data = DataLoader(rows, collate_fn=lambda batch: batch[0]["x"][None])
        return fit(STEP, STEP.init(weight()), data, max_epochs=1)[0].params["w"]

    assert train(1, 2) == train(1, 2) == -3
    with pytest.raises(sf.CheckpointError, match=r"finished run.*the examples"):
        train(1, 5)


def test_a_cache_is_no_other_data(fit):
    class Cached(Own):
        def __getitem__(self, index):
            self.values[index] = t(1)
            return self.values[index]

    data = DataLoader(Cached([None] * 2))
    for _ in range(2):
        assert fit(STEP, STEP.init(weight()), data, max_epochs=1)[0].params["w"] == -2


def stages(folder, shared, stop_at=None):
    """Three calls, in one directory or in one each. The last shuffles by the global generator."""

    def stop(state, metrics):
        if state.counters.updates == stop_at:
            raise SystemExit

    torch.manual_seed(0)
    x, state = torch.arange(6.0), None
    loaders = [sampled(x, 2)] * 2 + [DataLoader(x, 2, True)]
    for stage, data in enumerate(loaders, start=1):
        step = sf.make_step(lambda m, x: (m["w"] - x).square().mean(), optim.sgd(0.2 / stage))
        state, _ = sf.fit(
            step,
            state or step.init(weight(), seed=0),
            data,
            max_updates=6 * stage,
            validation=[t(1)],
            hooks=stop,
            checkpoint_dir=folder / ("all" if shared else str(stage)),
            progress=False,
        )
    return state


@pytest.mark.parametrize("shared", [False, True])
def test_a_script_in_stages_restarts_and_ends_as_if_unbroken(shared, tmp_path):
    for stop_at in (6, 8, 12):
        with pytest.raises(SystemExit):
            stages(tmp_path / "broken", shared, stop_at)
    expected = stages(tmp_path / "whole", shared)
    for _ in range(2):
        assert_same(stages(tmp_path / "broken", shared), expected)


def test_a_finished_call_that_saves_its_best_keeps_the_place_in_the_data(fit):
    def train(**options):
        return visits(fit, sampled(X), validation=[X], **options)

    with pytest.raises(ZeroDivisionError):
        train(max_updates=2, hooks=loop.every("before_validation", lambda *_: 1 / 0))
    train(max_updates=2)
    assert train(max_epochs=1) == [1] * 12 + [0] * 4


def test_the_best_state_that_fit_returned_may_be_passed_again(fit):
    state, validation = STEP.init(weight()), loop.Validation([t(-1)], patience=2)
    for _ in range(2):
        state, history = fit(STEP, state, [t(1)], validation=validation)
        assert (state.params["w"], history.updates) == (-1, 3)


def test_a_later_limit_goes_on_with_another_rate(fit):
    fit(STEP, STEP.init(weight()), [t(1)], max_updates=2)
    slower = sf.make_step(dot, optim.sgd(0.25))
    for _ in range(2):
        assert fit(slower, slower.init(weight(9.0)), [t(1)], max_updates=6)[0].params["w"] == -3


EDITS = {
    "a rate": lambda state: state.with_lr_scale(0.1),
    "a weight": lambda state: state.replace(params=weight(7.0)),
    "a step": lambda state: STEP(state, t(1))[0],
    "an earlier state": lambda state: STEP(STEP.init(weight()), t(1))[0],
    "a first rate": lambda state: STEP.init(weight()).with_lr_scale(0.1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_state_that_was_worked_on_is_not_thrown_away(edit, fit):
    state, _ = fit(STEP, STEP.init(weight()), [t(1)], max_updates=2)
    with pytest.raises(sf.CheckpointError, match="throw away"):
        fit(STEP, EDITS[edit](state), [t(1)], max_updates=9)
    assert fit(STEP, state, [t(1)], max_updates=4)[0].params["w"] == -4
    # The same call again, as after an interrupt in a notebook.
    assert fit(STEP, state, [t(1)], max_updates=6)[0].params["w"] == -6
    with pytest.raises(sf.CheckpointError, match="throw away"):
        fit(STEP, EDITS[edit](state), [t(1)], max_updates=9)


def test_a_run_that_began_with_a_trained_state_restarts_whatever_its_weights(fit):
    for first, updates, expected in [(0.0, 3, -2), (50.0, 5, -3), (70.0, 5, -3)]:
        state = STEP(STEP.init(weight(first)), t(1))[0].with_lr_scale(0.5)
        assert fit(STEP, state, [t(1)], max_updates=updates)[0].params["w"] == expected


def test_an_error_before_the_first_step_leaves_no_first_weights_behind(fit):
    with pytest.raises(sf.BatchError):
        fit(STEP, STEP.init(weight(5.0)), [], max_updates=1)
    assert fit(STEP, STEP.init(weight()), [t(1)], max_updates=1)[0].params["w"] == -1


# The gradient counts the visits to each example.
VISITS = sf.make_step(lambda w, i: sf.Loss(-w[i.long()].sum() * len(i), len(i)), optim.sgd(1.0))


def visits(fit, data, **limit):
    return fit(VISITS, VISITS.init(torch.zeros(16)), data, **limit)[0].params.round().tolist()


def sampled(x, size=4, loader=DataLoader, **options):
    return loader(x, batch_sampler=loop.Sampler(x, size, **options))


def stateful(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


X = torch.arange(12)
CHANGES = {
    "length, from 12 to 8": lambda: (sampled(X), sampled(X[:8])),
    "seed, from 0 to 4": lambda: (sampled(X), sampled(X, seed=4)),
    "shuffle": lambda: (sampled(X), sampled(X, shuffle=False)),
    "the examples": lambda: (sampled(X), sampled(X.flip(0))),
    "length, from 12 to 16": lambda: (DataLoader(range(12), 4), DataLoader(range(16), 4)),
    "batch size, from 4 to 2": lambda: (DataLoader(X, 4, True), DataLoader(X, 2, True)),
    "batch size, from 4 to 3": lambda: (stateful(X, 4, True), stateful(X, 3, True)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_data_is_refused_in_mid_epoch(change, fit):
    first, second = CHANGES[change]()
    visits(fit, first, max_updates=1)
    with pytest.raises(sf.CheckpointError, match=f"{change}.*lost or repeated"):
        visits(fit, second, max_epochs=1)
    assert visits(fit, CHANGES[change]()[0], max_epochs=1) == [1] * 12 + [0] * 4


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_updates": 3}])
def test_changed_data_serves_from_the_next_epoch_on(change, limit, fit):
    first, second = CHANGES[change]()
    visits(fit, first, **limit)
    expected = [(i < 12) + (i < len(second.dataset)) for i in range(16)]
    assert visits(fit, second, max_epochs=2) == expected


@pytest.mark.parametrize("loader", [DataLoader, stateful])
def test_a_sampler_goes_on_with_another_batch_size(loader, fit):
    visits(fit, sampled(X, 4, loader), max_updates=1)
    visits(fit, sampled(X, 3, loader), max_updates=2)
    assert visits(fit, sampled(X, 2, loader), max_epochs=1) == [1] * 12 + [0] * 4


class Shuffled(IterableDataset):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.random.permutation(12))


class Jittered(Own):
    def __init__(self, seed):
        self.values, self.random = X, np.random.default_rng(seed)

    def __getitem__(self, index):
        return self.values[index] + self.random.uniform(0, 0.5)


@pytest.mark.parametrize(
    "make", [lambda n: DataLoader(Shuffled(n), 4), lambda n: DataLoader(Own(X.roll(n)), 4, True)]
)
def test_another_order_is_refused(make, fit):
    visits(fit, make(0), max_updates=2)
    with pytest.raises(sf.CheckpointError, match="a different batch"):
        visits(fit, make(1), max_epochs=1)


def test_other_augmentations_are_no_other_order(fit):
    visits(fit, DataLoader(Jittered(0), 4, True), max_updates=2)
    with pytest.warns(sf.StepfnWarning, match="different augmentations"):
        assert visits(fit, DataLoader(Jittered(1), 4, True), max_epochs=1) == [1] * 12 + [0] * 4


def test_batches_out_of_order_cannot_be_saved(fit):
    data = DataLoader(X, 4, num_workers=2, in_order=False)
    with pytest.raises(sf.ArgumentError, match="in_order=True"):
        visits(fit, data, max_epochs=1)
    assert visits(fit, data, max_epochs=1, checkpoint_dir=None) == [1] * 12 + [0] * 4
