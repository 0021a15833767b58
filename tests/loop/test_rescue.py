"""Nothing is lost on the way out of `fit`."""

import errno
import os
import pickle
import signal
import time
from multiprocessing import active_children, connection
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import stepfn as sf
from stepfn import loop, optim
from stepfn.checkpoint import writer
from support import dot, t, weight

STEP = sf.compile(sf.make_step(dot, optim.sgd(1.0)), "eager", donate=True)


def train(directory, data=None, **options):
    data = data or [t(x) for x in range(1, 6)]
    options = {"max_epochs": 1, "checkpoint_dir": directory, "progress": False, **options}
    return sf.fit(STEP, STEP.init(weight()), data, **options)[0].params["w"]


def raising(error):
    def hook(*_):
        raise error

    return hook


@pytest.fixture
def handle(request):
    def set_handler(number, handler):
        before = signal.signal(number, handler)
        request.addfinalizer(lambda: signal.signal(number, before))

    return set_handler


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_that_would_end_the_process_saves(number, handle, tmp_path):
    def send(*_):
        assert callable(signal.getsignal(number))  # or the tests would end here
        signal.raise_signal(number)

    handle(number, signal.SIG_DFL)
    with pytest.raises(SystemExit) as caught:
        train(tmp_path, hooks=loop.every(2, send))
    assert (caught.value.code, os.listdir(tmp_path)) == (128 + number, ["step-00000002"])
    assert signal.getsignal(number) == signal.SIG_DFL

    handle(number, mine := mock.Mock())
    assert train(tmp_path, hooks=send) == -15 and mine.call_count == 3


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["hook", "loader"])
def test_an_exit_saves(error, place, tmp_path):
    def data(act=lambda: None):
        yield from [t(1), t(2)]
        act()
        yield t(4)

    options = {"hooks": loop.every(2, raising(error))} if place == "hook" else {}
    with pytest.raises(error):
        train(tmp_path, data(raising(error)), **options)
    assert os.listdir(tmp_path) == ["step-00000002"] and train(tmp_path, data()) == -7


def test_a_second_ctrl_c_does_not_wait_for_a_save(handle, tmp_path):
    handle(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, hooks=lambda *_: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("moment", ["a hook", "a save"])
def test_a_workers_death_is_raised_between_steps(moment, tmp_path):
    def collate(rows):
        (tmp_path / "worker").write_text(str(os.getpid())) if rows == [0] else None
        assert get_worker_info() is not None
        return t(1)

    def kill(*_):
        if not finished:
            pid = int((tmp_path / "worker").read_text())
            [worker] = [child for child in active_children() if child.pid == pid]
            worker.kill()
            connection.wait([worker.sentinel])  # `join` would hide the death from torch.
            time.sleep(0.5)
            finished.append(True)

    def write(*arguments, real=writer.write):
        kill() if moment == "a save" else None
        real(*arguments)

    finished, data = [], DataLoader(range(99), collate_fn=collate, num_workers=1)
    options = {"hooks": loop.every(2, kill)} if moment == "a hook" else {"checkpoint_every": 2}
    with pytest.raises(RuntimeError, match="worker"), mock.patch.object(writer, "write", write):
        train(tmp_path / "run", data, **options)
    assert finished and os.listdir(tmp_path / "run") == ["step-00000002"]


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_rescue_is_told(background, tmp_path):
    with mock.patch.object(writer, "save_file", side_effect=OSError(errno.ENOSPC, "No space")):
        told = pytest.warns(sf.StepfnWarning, match="could not save.*No space")
        with pytest.raises(ZeroDivisionError), told:
            train(tmp_path, hooks=raising(ZeroDivisionError), background=background)
        with pytest.raises(sf.CheckpointError, match="No space"):
            train(tmp_path, hooks=raising(SystemExit(0)), background=background)


@pytest.mark.parametrize("kind", [sf.SkipError, ZeroDivisionError])
def test_an_error_travels_without_its_state(kind):
    model = torch.nn.Linear(1, 1)
    model.act = lambda x: x  # which cannot be pickled
    step = sf.make_step(lambda model, x: model(x).sum(), optim.sgd())
    with pytest.raises(kind) as caught:
        sf.fit(step, step.init(model), [t(1)], hooks=raising(kind("why")), progress=False)
    sent = pickle.loads(pickle.dumps(caught.value))
    assert (type(sent), sent.args, sent.history.updates) == (kind, ("why",), 1)
    assert caught.value.state.counters.updates == 1 and not hasattr(sent, "state")
