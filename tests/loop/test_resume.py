"""A run that is stopped, signalled or killed ends as an unbroken one does, bit for bit."""

import gc
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import stepfn as sf
from stepfn import loop, optim
from stepfn.checkpoint import reader
from stepfn.loop import _sampler
from stepfn.loop._feed import Feed
from support import assert_near, assert_same, dot, mse, running_on, t, weight
from zoo import mlp, pairs


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(()) + random.random() + np.random.rand(), y


class Filtered(DataLoader):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 0, None, 2)


class Rewinding:
    def __init__(self, data):
        self.batches, self.done = list(zip(*[x.split(2) for x in data.tensors], strict=True)), 0

    def set_epoch(self, epoch):
        self.done = 0

    def __iter__(self):
        for batch in self.batches[self.done :]:
            self.done += 1
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, saved):
        self.done = saved["done"]


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, **options)


LOADERS = {
    "list": lambda data: list(DataLoader(data, 2)),
    "shuffled": lambda data: DataLoader(data, 2, shuffle=True),
    "own_generator": lambda data: DataLoader(
        data, 2, True, generator=torch.Generator().manual_seed(1)
    ),
    "workers": lambda data: DataLoader(data, 2, shuffle=True, num_workers=1),
    "sampler": lambda data: DataLoader(data, batch_sampler=loop.Sampler(data, 2)),
    "sampler_workers": lambda data: DataLoader(
        data, batch_sampler=loop.Sampler(data, 2), num_workers=2
    ),
    "sampler_persistent": lambda data: DataLoader(
        data, batch_sampler=loop.Sampler(data, 2), num_workers=1, persistent_workers=True
    ),
    "stateful_workers": lambda data: stateful(
        data, batch_sampler=loop.Sampler(data, 2), num_workers=1
    ),
    "stateful": lambda data: stateful(data, batch_size=2, shuffle=True),
    "stateful_sampler": lambda data: stateful(data, batch_sampler=loop.Sampler(data, 2)),
    "persistent": lambda data: DataLoader(
        TensorDataset(*data.tensors), 2, True, num_workers=1, persistent_workers=True
    ),
    "filtered": lambda data: Filtered(data, batch_sampler=loop.Sampler(data, 1)),
    "rewinding": Rewinding,
    "wrapped": lambda data: tqdm(
        DataLoader(data, batch_sampler=loop.Sampler(data, 2)), disable=True
    ),
    "endless": lambda data: (pairs() for _ in iter(int, 1)),
}


def train(loader="shuffled", backend="eager", seed=0, model=nn.Dropout, **options):
    """An epoch has four batches. A resumed process has other generators than the first."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    step = sf.ema(sf.make_step(mse, optim.adam(optim.cosine(0.1, 20))), 0.9)
    step = sf.compile(step, backend, donate=True)
    state, data = step.init(mlp(model())), LOADERS[loader](Augmented(*pairs(7)))
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    return sf.fit(step, state, data, progress=False, **options)[0]


IN_PROCESS = [name for name in LOADERS if not name.endswith(("workers", "persistent"))]


@pytest.mark.parametrize(
    ("loader", "window"), [*itertools.product(LOADERS, [1]), *itertools.product(IN_PROCESS, [3])]
)
@pytest.mark.slow
def test_a_run_in_parts(loader, window, tmp_path):
    options = {"loader": loader, "window": window, "validation": loop.Validation([pairs()], 5)}
    for seed, updates in enumerate([3, 4, 4, 5, 8, 11]):
        state = train(seed=seed, max_updates=updates, checkpoint_dir=tmp_path, **options)
    assert_same(state, train(max_updates=11, **options))


@pytest.mark.parametrize("loader", [name for name in IN_PROCESS if name != "endless"])
def test_a_run_in_whole_epochs(loader, tmp_path):
    for seed, epochs in enumerate([1, 1, 3]):
        state = train(loader, seed=seed, max_epochs=epochs, checkpoint_dir=tmp_path)
    assert_same(state, train(loader, max_epochs=3))


@pytest.mark.parametrize("loader", [*IN_PROCESS, "sampler_workers", "stateful_workers"])
@pytest.mark.slow
def test_errors_in_the_step_leave_no_trace(loader, tmp_path):
    class Failing(nn.Dropout):
        def forward(self, x):
            if next(countdown) == 0:
                raise torch.OutOfMemoryError
            return super().forward(x)

    for seed, steps in enumerate([2, 1, 0, 3, 2, 1]):
        countdown = itertools.count(-steps)
        with pytest.raises(torch.OutOfMemoryError):
            options = {"checkpoint_dir": tmp_path, "checkpoint_every": 5}
            train(loader, seed=seed, model=Failing, max_updates=11, **options)
    resumed = train(loader, seed=9, max_updates=11, checkpoint_dir=tmp_path)
    assert_same(resumed, train(loader, max_updates=11))


def test_persistent_workers_that_augment_are_noticed(tmp_path, monkeypatch):
    loader = partial(DataLoader, batch_size=2, num_workers=1, persistent_workers=True)
    monkeypatch.setitem(LOADERS, "augmenting", loader)
    train("augmenting", max_epochs=1, checkpoint_dir=tmp_path)
    with pytest.warns(sf.StepfnWarning, match="workers use random numbers"):
        train("augmenting", max_epochs=2, checkpoint_dir=tmp_path)


def test_the_workers_of_a_stateful_loader_resume_equal_or_are_noticed(tmp_path, monkeypatch):
    loader = partial(stateful, batch_size=2, num_workers=1)
    monkeypatch.setitem(LOADERS, "augmenting", loader)
    monkeypatch.setitem(LOADERS, "plain", lambda data: loader(TensorDataset(*data.tensors)))
    for name in ("augmenting", "plain"):
        train(name, max_updates=2, checkpoint_dir=tmp_path / name)
    with pytest.warns(sf.StepfnWarning, match="workers use random numbers"):
        train("augmenting", max_updates=3, checkpoint_dir=tmp_path / "augmenting")
    resumed = train("plain", max_updates=3, checkpoint_dir=tmp_path / "plain")
    assert_same(resumed, train("plain", max_updates=3))


@pytest.mark.parametrize("function", [False, True])
def test_an_old_best_is_measured_on_new_validation_data(function, tmp_path):
    def fit(updates, x):
        data = (lambda state: {"loss": state.params["w"] * x}) if function else [t(x)]
        options = {"validation": loop.Validation(data, 1, patience=2), "checkpoint_dir": tmp_path}
        return sf.fit(
            step, step.init(weight()), [t(1)], max_updates=updates, progress=False, **options
        )

    step = sf.make_step(dot, optim.sgd(1.0))
    fit(3, 100)
    with pytest.warns(sf.StepfnWarning, match="loss of -300, and now has -3"):
        state, history = fit(8, 1)
    assert (state.params["w"], history.best["loss"], history.stopped) == (-8, -8, "max_updates")


@pytest.mark.parametrize("then", ["goes on", "ends", "raises"])
@pytest.mark.parametrize("at", [1, 5], ids=["while resuming", "while training"])
def test_a_signal_that_reaches_the_data(at, then, tmp_path):
    def data(at=None):
        for x in range(8):
            if x == at:
                signal.raise_signal(signal.SIGTERM)
                if then == "ends":
                    return
                assert then != "raises"
            yield t(x)

    step = sf.make_step(dot, optim.sgd(1.0))
    fit = partial(sf.fit, step, step.init(weight()), checkpoint_dir=tmp_path, progress=False)
    fit(data(), max_updates=3)
    with pytest.raises(SystemExit) as caught:
        fit(data(at), max_epochs=1)
    assert (caught.value.code, caught.value.history.stopped) == (143, "signal")
    assert fit(data(), max_epochs=1)[0].params["w"] == -sum(range(8))


def test_a_signal_while_the_checkpoint_loads(tmp_path):
    def read(*arguments, real=reader.read):
        signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    train(max_updates=2, checkpoint_dir=tmp_path)
    with pytest.raises(SystemExit) as caught, mock.patch.object(reader, "read", read):
        train(max_updates=5, checkpoint_dir=tmp_path)
    assert (caught.value.history.stopped, caught.value.history.updates) == ("signal", 2)


def test_a_released_position_keeps_its_order_in_a_large_sampler(tmp_path, monkeypatch):
    def released(self, real=Feed.position):
        return {k: x for k, x in real(self).items() if k not in ("identity", "always_randperm")}

    expected = train("sampler", max_updates=7)
    with mock.patch.object(Feed, "position", released):
        train("sampler", max_updates=2, checkpoint_dir=tmp_path)
    monkeypatch.setattr(_sampler, "_MOST_STORED", 1)
    train("sampler", max_updates=3, checkpoint_dir=tmp_path)
    assert_same(train("sampler", max_updates=7, checkpoint_dir=tmp_path), expected)


def test_a_sampler_resumes_without_loading_the_past(tmp_path):
    loaded, step = [], sf.make_step(dot, optim.sgd(1.0))
    for limit in ({"max_updates": 2}, {"max_epochs": 1}):
        sampler = loop.Sampler(16, 4)
        data = DataLoader(
            range(16), batch_sampler=sampler, collate_fn=lambda x: loaded.extend(x) or t(*x)
        )
        sf.fit(step, step.init(weight()), data, checkpoint_dir=tmp_path, progress=False, **limit)
    assert sorted(loaded) == list(range(16))


@pytest.mark.compile
def test_it_goes_on_with_another_backend(tmp_path):
    train(model=nn.Tanh, max_updates=3, checkpoint_dir=tmp_path)
    with running_on("aot_eager") as backend:
        state = train(backend=backend, model=nn.Tanh, max_updates=6, checkpoint_dir=tmp_path)
    assert_near(state, train(model=nn.Tanh, max_updates=6))


def test_other_data_is_noticed(tmp_path):
    step, options = (
        sf.make_step(dot, optim.sgd(1.0)),
        {"checkpoint_dir": tmp_path, "progress": False},
    )
    sf.fit(step, step.init(weight()), [t(1)] * 9, max_updates=5, **options)
    with pytest.raises(sf.CheckpointError, match="the data has only 3"):
        sf.fit(step, step.init(weight()), iter([t(1)] * 3), max_updates=9, **options)
    before = (tmp_path / "step-00000005" / "manifest.json").read_bytes()
    sf.fit(step, step.init(weight()), [], max_updates=0, validation=[t(1)], **options)
    assert (tmp_path / "step-00000005" / "manifest.json").read_bytes() == before
    with pytest.raises(sf.CheckpointError, match="the last one is a different batch"):
        sf.fit(step, step.init(weight()), iter([t(1, 1)] * 9), max_updates=9, **options)
    with pytest.raises(sf.CheckpointError, match="is one checkpoint"):
        loop.Checkpoints(tmp_path / "step-00000005")


def test_the_callers_sampler_stays_whole_and_nothing_lingers(tmp_path):
    step, data = (
        sf.make_step(dot, optim.sgd(1.0)),
        DataLoader(range(8), batch_sampler=loop.Sampler(8, 2)),
    )
    options = {
        "checkpoint_dir": tmp_path,
        "progress": False,
        "validation": loop.Validation(data, 1),
    }
    gc.disable()
    try:
        for updates in (2, 3, 4, 4, 6):
            state, history = sf.fit(step, step.init(weight()), data, max_updates=updates, **options)
            assert history.validations[-1]["weight"] == 8
        references = [
            weakref.ref(state),
            weakref.ref(sf.load(tmp_path / "step-00000006", state)._params),
        ]
        del state
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert sorted(torch.cat(list(data)).tolist()) == list(range(8))


@pytest.mark.parametrize("place", ["data", "loss", "validation", "signalled validation"])
def test_an_error_saves_and_the_run_goes_on_as_if_unbroken(place, tmp_path):
    def attempt(failing, **options):
        def at(name, value, bad):
            if failing.endswith(name) and bad:
                failing.startswith("signalled") and signal.raise_signal(signal.SIGTERM)
                raise ZeroDivisionError
            return value

        step = sf.make_step(lambda m, x: at("loss", dot(m, x), x == 4), optim.sgd(1.0))
        data = (at("data", t(x), x == 4) for x in range(1, 9))
        scores = loop.Validation(
            lambda s: at("validation", {"loss": 1}, s.counters.updates == 4), 2, lr_patience=1
        )
        options.update(max_epochs=1, validation=scores, progress=False)
        return sf.fit(step, step.init(weight(), seed=0), data, **options)[0]

    with pytest.raises(SystemExit if " " in place else ZeroDivisionError):
        attempt(place, checkpoint_dir=tmp_path)
    assert (tmp_path / f"step-0000000{3 + ('validation' in place)}").exists()
    assert_same(attempt("nowhere", checkpoint_dir=tmp_path), attempt("nowhere"))


def test_a_process_that_a_hook_starts_can_be_terminated():
    def hook(state, metrics):
        forking = multiprocessing.get_context("fork")
        runs = forking.Event()
        (child := forking.Process(target=lambda: (runs.set(), time.sleep(60)))).start()
        runs.wait(60), child.terminate(), child.join()
        assert child.exitcode == -signal.SIGTERM

    assert train(max_updates=1, hooks=hook).counters.updates == 1


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_in_mid_step_finishes_it_and_saves(number, error, tmp_path, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    class Signalling(nn.Dropout):
        def forward(self, x):
            if calls.append(1) or len(calls) == 3:
                signal.raise_signal(number)
            return super().forward(x)

    calls, before = [], signal.getsignal(number)
    with pytest.raises(error) as caught:
        train(model=Signalling, max_updates=7, checkpoint_dir=tmp_path, background=True)
    assert caught.value.history.stopped == "signal" and signal.getsignal(number) == before
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000003"]
    assert_same(train(max_updates=7, checkpoint_dir=tmp_path), train(max_updates=7))


def test_a_signal_that_also_ends_the_loaders_workers(tmp_path):
    def signal_all(state, metrics):
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        signal.raise_signal(signal.SIGTERM)
        for worker in set(children) - earlier:
            os.kill(int(worker), signal.SIGKILL)
        time.sleep(0.2)

    if not Path(f"/proc/self/task/{os.getpid()}/children").exists():
        pytest.skip("needs Linux's list of child processes")
    earlier = set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())
    with pytest.raises(SystemExit):
        train("workers", max_updates=7, checkpoint_dir=tmp_path, hooks=loop.every(2, signal_all))
    state = train("workers", max_updates=7, checkpoint_dir=tmp_path)
    assert_same(state, train("workers", max_updates=7))


def kill_and_resume(folder, kills):
    """Runs in a process of its own, which forks for each attempt so as to import torch once."""
    torch.set_num_threads(1)
    expected, chance = train(max_updates=30), random.Random(0)
    report = {"kills": 0, "in_a_save": 0, "runs": 0}
    while report["kills"] < kills or not report["in_a_save"]:
        directory = Path(folder, str(report["runs"]))
        options = {"checkpoint_dir": directory, "checkpoint_every": 1, "keep": 2, "max_updates": 30}
        options.update(background=report["runs"] % 2 == 1, validation=loop.Validation([pairs()]))
        for _ in range(10):
            if (child := os.fork()) == 0:
                train(**options), os._exit(0)
            time.sleep(chance.uniform(0.02, 0.15))
            os.kill(child, signal.SIGKILL)
            status = os.waitpid(child, 0)[1]
            assert status in (0, signal.SIGKILL)
            report["kills"] += status == signal.SIGKILL
            report["in_a_save"] += any(directory.rglob("*.partial"))
        assert_same(train(**options), expected)
        report["runs"] += 1
    print(json.dumps(report))


@pytest.mark.slow
def test_sigkill_at_50_random_moments(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", __file__, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0 and "Error" not in result.stderr, result.stderr
    report = json.loads(result.stdout)
    assert report["kills"] >= 50 and report["in_a_save"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_is_flat_over_20_000_steps(tmp_path):
    gc.freeze()  # or the list of what earlier tests have left would itself take megabytes

    def measure(state, metrics):
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        sizes.append((pages * os.sysconf("SC_PAGE_SIZE"), len(gc.get_objects())))

    sizes, step = [], sf.optimize(sf.grad(dot), optim.sgd(1.0))
    options = {"checkpoint_dir": tmp_path, "hooks": loop.every(5000, measure), "log_every": 500}
    step = sf.compile(step, "eager", donate=True)
    state, _ = sf.fit(step, step.init(weight()), [t(1)] * 99, max_updates=20_000, **options)
    assert state.params["w"] == -20_000
    assert sizes[-1][0] - sizes[0][0] < 2**21 and sizes[-1][1] - sizes[0][1] < 500


if __name__ == "__main__":
    kill_and_resume(sys.argv[1], kills=50)
