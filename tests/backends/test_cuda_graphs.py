"""When a step is captured and when it is not, on the stand-in for CUDA."""

import random
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import stepfn as sf
from emulation import Recorder
from stepfn import optim
from stepfn.compiler.compile import Chosen
from stepfn_backends.cuda_graphs import backend as cuda_graphs
from support import assert_near, assert_same, dot, mse, on, run, t, values, weight
from zoo import Net, mlp, pairs

pytestmark = on("replayed")


def replays():
    return [tape.replays for tape in Recorder.tapes]


def lenient(step, donate=True):
    """The step as `backend="auto"` runs it on a GPU."""
    step = sf.compile(step, donate=donate)
    backend = cuda_graphs.CudaGraphs(torch.device("cpu"), strict=False)
    step.chosen[torch.device("cpu")] = Chosen(backend, backend)
    return step


@pytest.mark.parametrize("donate", [False, True])
def test_replays_give_the_eager_numbers(backend, donate):
    model = mlp(nn.BatchNorm1d(5), nn.Linear(5, 300), nn.Linear(300, 300), nn.Linear(300, 5))
    model[0].requires_grad_(False)
    plain = sf.make_step(mse, optim.sgd(optim.cosine(0.1, 9), 0.9), microbatches=2, clip=1.0)
    step, batches = sf.compile(plain, backend, donate=donate), [pairs() for _ in range(7)]
    result = run(step, step.init(model), batches)
    assert replays() == [5]
    assert_near(result, run(plain, plain.init(model), batches))


def test_a_wrapped_step_is_written_back_to_the_donated_state(backend):
    def remember(inner, state, batch):
        new, metrics = inner(state, batch)
        return new.with_extra("before", state.params), {**metrics, "w": state.params["w"]}

    step = sf.make_step(dot, optim.sgd(1.0))
    step = sf.wrap(step, remember, lambda state: state.with_extra("before", state.params))
    step = sf.compile(step, backend, donate=True)
    state, history = run(step, step.init(weight()), [t(1)] * 6)
    assert replays() == [4]
    assert (state.params["w"], state.extras["before"]["w"]) == (-6, -5)
    assert [m["w"].item() for m in history] == [0, -1, -2, -3, -4, -5]


def test_two_runs_through_one_donating_step_stay_apart(backend):
    step = sf.compile(sf.make_step(dot, optim.sgd(1.0)), backend, donate=True)
    a, b = step.init(weight(0.0)), step.init(weight(100.0))
    for _ in range(5):
        (a, _), (b, _) = step(a, t(1)), step(b, t(2))
    assert (a.params["w"], b.params["w"]) == (-5, 90)
    assert replays() == [3, 3]


def test_evaluation_follows_a_state_that_is_trained_in_place(backend):
    step = sf.make_step(lambda w, x: (w * x).sum(), optim.sgd(1.0))
    evaluation = sf.compile(sf.eval_step(step.grads), backend)
    step = sf.compile(step, backend, donate=True)
    state, losses = step.init(torch.zeros(100_000)), []
    for _ in range(5):
        state, _ = step(state, t(1))
        losses.append(sf.evaluate(evaluation, state, [t(1), t(3)])["loss"])
    assert losses == [-200_000 * n for n in range(1, 6)]
    assert sorted(replays()) == [3, 8]


def test_the_cache_of_graphs_is_bounded(backend, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MOST_GRAPHS", 2)
    monkeypatch.setattr(cuda_graphs, "_IDLE_CALLS", 6)
    step = sf.compile(sf.make_step(dot, optim.sgd(1.0)), backend, donate=True)
    state, _ = run(step, step.init(weight()), [torch.ones(n) for n in (2, 3, 4)] * 4)
    assert replays() == [2, 2]
    state, _ = run(step, state, [torch.ones(4)] * 6)  # until an idle graph makes room
    assert len(replays()) == 3 and len(step.chosen[torch.device("cpu")].backend._replays) == 2
    assert state.params["w"] == -18


def test_a_python_value_that_changes_between_calls_is_not_baked_in(backend):
    config = SimpleNamespace(gains={"loss": 1})
    step = sf.make_step(lambda m, x: (m["w"] * x).mean() * config.gains["loss"], optim.sgd(1.0))
    step = sf.compile(step, backend, donate=True)
    state, _ = run(step, step.init(weight()), [t(1)] * 4)
    config.gains["loss"] = 10
    state, _ = run(step, state, [t(1)] * 4)
    assert state.params["w"] == -44
    assert replays() == [2, 2]


def test_python_values_in_the_batch_are_not_baked_in(backend):
    step = sf.make_step(lambda m, b: (m["w"] * b[0]).mean() * b[1], optim.sgd(1.0))
    step = sf.compile(step, backend, donate=True)
    state, _ = run(step, step.init(weight()), [(t(1), 1)] * 4 + [(t(1), 10)] * 4)
    assert state.params["w"] == -44


LOG = []


def appends(model, x):
    LOG.append(1)
    return dot(model, x)


def reads(model, x):
    return dot(model, x if x.sum() > 0 else -x)


def logs(inner, state, batch):
    LOG.append(1)
    return inner(state, batch)


def reads_in_wrap(inner, state, batch):
    state, metrics = inner(state, batch)
    assert metrics["applied"]
    return state, metrics


def times(inner, state, batch):
    time.perf_counter()
    return inner(state, batch)


def draws_seeded(inner, state, batch):
    with sf.seeded(state, "noise"):
        return inner(state, batch)


def uncapturable(loss_fn=dot, fn=None, lr=1.0):
    step = sf.make_step(loss_fn, optim.sgd(lr))
    return sf.wrap(step, fn) if fn else step


REFUSED = [
    (uncapturable(appends), "changes.*LOG"),
    (uncapturable(reads), "graph break"),
    (uncapturable(lambda m, x: dot(m, x + 0 * random.random())), "random numbers on the host"),
    (uncapturable(fn=logs), "side effect.*LOG"),
    (uncapturable(fn=reads_in_wrap), "value on the host"),
    (uncapturable(fn=times), "uses time"),
    (uncapturable(fn=draws_seeded), "seeded"),
    (uncapturable(lr=lambda count: 1.0 if count < 99 else 0.0), "value on the host"),
]


@pytest.mark.parametrize(("plain", "cause"), REFUSED)
def test_auto_does_not_capture_what_is_more_than_kernels(backend, plain, cause):
    LOG.clear()
    step = lenient(plain)
    with pytest.warns(sf.StepfnWarning, match=cause) as caught:
        state, _ = run(step, step.init(weight()), [t(1)] * 6)
    assert sum(w.category is sf.StepfnWarning for w in caught) == 1
    assert state.params["w"] == -6 and replays() == []
    assert len(LOG) == (6 if "LOG" in cause else 0)


def test_the_named_backend_raises_and_keeps_the_state(backend):
    step = sf.compile(uncapturable(reads), backend, donate=True)
    state, _ = step(step.init(weight()), t(1))
    with pytest.raises(sf.BackendError, match=r"cannot be captured.*backend='auto'"):
        step(state, t(1))
    assert state.params["w"] == -1


def test_a_failed_capture_loses_nothing(backend, monkeypatch):
    def fail(self, work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Recorder, "record", fail)
    step = lenient(uncapturable())
    with pytest.warns(sf.StepfnWarning, match="not permitted"):
        state, _ = run(step, step.init(weight()), [t(1)] * 5)
    assert state.params["w"] == -5


def test_a_step_that_is_not_donated_leaves_earlier_results_alone(backend):
    model = Net(lambda s, x: s.body(x), body=mlp(nn.BatchNorm1d(5), nn.Dropout(0.5)))
    step = sf.compile(sf.make_step(mse, optim.adam(0.1)), backend)
    kept = run(step, step.init(model), [pairs()] * 4)
    before = values(kept)
    run(step, kept[0], [pairs()] * 3)
    assert_same(values(kept), before)
