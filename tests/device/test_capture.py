"""When a step is captured and when it is not, and that neither changes a result."""

import random
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf
import support
from python_values import UNTRACED, changing
from simulated import DEVICE, LEDGER, to_device, to_host
from simulated_graphs import REPLAYS, Recorder
from stepfn import optim
from stepfn_backends.cuda_graphs import captures
from support import assert_near, assert_same, dot, mse, plain_loop, run, values
from towers import contrast, couples, embed, towers
from zoo import Net, mlp, pairs


def t(*numbers):
    return support.t(*numbers).to(DEVICE)


def weight(value=0.0):
    return to_device(support.weight(value))


def captured(step, donate=True):
    return sf.compile(step, "cuda_graphs", donate=donate)


def lenient(step, donate=True):
    return sf.compile(step, donate=donate)


@pytest.mark.parametrize("donate", [False, True])
def test_replays_give_the_eager_numbers(donate):
    model = mlp(nn.BatchNorm1d(5), nn.Linear(5, 300), nn.Linear(300, 300), nn.Linear(300, 5))
    model[0].requires_grad_(False)
    plain = sf.make_step(mse, optim.sgd(optim.cosine(0.1, 9), 0.9), microbatches=2, clip=1.0)
    step, batches = captured(plain, donate), [pairs() for _ in range(7)]
    expected = run(plain, plain.init(model, seed=0), batches)
    result = run(step, step.init(model.to(DEVICE), seed=0), to_device(batches))
    assert REPLAYS == [5]
    assert_near(to_host(result), expected)


@pytest.mark.parametrize("donate", [False, True])
def test_a_graph_that_replays_wrongly_is_left_out(donate, monkeypatch):
    def record(self, work, usual=Recorder.record):
        return lambda: None, usual(self, work)[1]

    monkeypatch.setattr(Recorder, "record", record)
    step = lenient(sf.make_step(dot, optim.sgd(1.0)), donate)
    with pytest.warns(sf.StepfnWarning, match="CUDA graph gives different results"):
        state, _ = run(step, step.init(weight()), [t(1)] * 6)
    assert state.params["w"] == -6


def test_a_wrapped_step_is_written_back_to_the_donated_state():
    def remember(inner, state, batch):
        new, metrics = inner(state, batch)
        return new.with_extra("before", state.params), {**metrics, "w": state.params["w"]}

    step = sf.make_step(dot, optim.sgd(1.0))
    step = sf.wrap(step, remember, lambda state: state.with_extra("before", state.params))
    step = captured(step)
    state, history = run(step, step.init(weight()), [t(1)] * 6)
    assert REPLAYS == [4]
    assert (state.params["w"], state.extras["before"]["w"]) == (-6, -5)
    assert [m["w"].item() for m in history] == [0, -1, -2, -3, -4, -5]


def test_two_runs_through_one_donating_step_stay_apart():
    step = captured(sf.make_step(dot, optim.sgd(1.0)))
    a, b = step.init(weight(0.0)), step.init(weight(100.0))
    for _ in range(5):
        (a, _), (b, _) = step(a, t(1)), step(b, t(2))
    assert (a.params["w"], b.params["w"]) == (-5, 90)
    assert REPLAYS == [3, 3]


def test_evaluation_follows_a_state_that_is_trained_in_place():
    step = sf.make_step(lambda w, x: (w * x).sum(), optim.sgd(1.0))
    evaluation = captured(sf.eval_step(step.grads), donate=False)
    step = captured(step)
    state, losses = step.init(torch.zeros(100_000, device=DEVICE)), []
    for _ in range(5):
        state, _ = step(state, t(1))
        losses.append(sf.evaluate(evaluation, state, [t(1), t(3)])["loss"])
    assert losses == [-200_000 * n for n in range(1, 6)]
    assert sorted(REPLAYS) == [3, 8]


def test_an_idle_graph_makes_room_only_for_shapes_that_keep_coming(monkeypatch):
    for name, value in {"_MOST_GRAPHS": 2, "_IDLE": 9, "_MISSES": 4}.items():
        monkeypatch.setattr(captures, name, value)
    step = captured(sf.make_step(dot, optim.sgd(1.0)))
    state, _ = run(step, step.init(weight()), [t(*[1] * n) for n in (2, 3, 4)] * 4)
    assert REPLAYS == [2, 2]
    state, _ = run(step, state, [t(*[1] * n) for n in range(5, 10)] * 3)
    assert REPLAYS == [2, 2] and "2 graphs for other shapes" in sf.compile_report(step).staged[-1]
    state, _ = run(step, state, [t(1, 1, 1, 1)] * 5)
    assert len(REPLAYS) == 3 and len(step.chosen[DEVICE].backend._captures._graphs()) == 2
    assert state.params["w"] == -32


def test_a_trace_that_makes_room_lets_go_of_its_graphs(monkeypatch):
    monkeypatch.setattr("stepfn_backends.recording.cache._MOST_TRACES", 1)
    monkeypatch.setattr(captures.Captures, "may_replace", lambda *_: True)
    step = captured(uncapturable())
    state, _ = run(step, step.init(weight()), [t(1)] * 3)
    (first,) = step.chosen[DEVICE].backend._captures
    assert len(first.programs) == 1
    assert run(step, state, [t(1, 1)] * 3)[0].params["w"] == -6 and not first.programs


def test_lengths_share_a_trace_unless_python_tells_them_apart():
    config = SimpleNamespace(gain=2)
    step = captured(uncapturable(lambda m, x: dot(m, x * config.gain if len(x) > 6 else x)))
    batches = [t(*[1] * n) for n in range(2, 10)] * 5
    state, _ = run(step, step.init(weight()), batches)
    assert len(REPLAYS) == 8 and len([*step.chosen[DEVICE].backend._captures]) == 3
    config.gain = 10
    assert run(step, state, batches)[0].params["w"] == -5 * (5 + 3 * 2) - 5 * (5 + 3 * 10)


def test_a_weight_and_a_metric_on_the_host_are_captured():
    def loss_fn(model, x):
        count = torch.tensor(len(x))
        return sf.Loss((model["w"] * x).sum(), count, {"rows": sf.Sum(count)})

    step = captured(uncapturable(loss_fn))
    state, history = run(step, step.init(weight()), [t(1, 3), t(1, 2, 6)] * 4)
    assert state.params["w"] == -4 * (2 + 3) and REPLAYS == [2, 2]
    assert [metrics["rows"].item() for metrics in history] == [2, 3] * 4


def test_a_teacher_is_followed_into_evaluation_and_to_another_dropout():
    teacher = nn.Dropout(1.0)
    step = captured(uncapturable(lambda m, x: dot(m, teacher(x))))
    state, expected = step.init(weight()), 0
    changes = [teacher.train, teacher.eval, teacher.train, lambda: setattr(teacher, "p", 0.0)]
    for change, slope in zip(changes, [0, 1, 0, 1], strict=True):
        change()
        state, _ = run(step, state, [t(1)] * 4)
        assert state.params["w"] == (expected := expected - 4 * slope)
    assert len(REPLAYS) == 3


def test_a_python_value_that_changes_between_calls_is_not_baked_in():
    config = SimpleNamespace(gains={"loss": 1})
    step = sf.make_step(lambda m, x: (m["w"] * x).mean() * config.gains["loss"], optim.sgd(1.0))
    step = captured(step)
    state, _ = run(step, step.init(weight()), [t(1)] * 4)
    config.gains["loss"] = 10
    state, _ = run(step, state, [t(1)] * 4)
    assert state.params["w"] == -44
    assert REPLAYS == [2, 2]


def test_python_values_in_the_batch_are_not_baked_in():
    step = sf.make_step(lambda m, b: (m["w"] * b[0]).mean() * b[1], optim.sgd(1.0))
    step = captured(step)
    state, _ = run(step, step.init(weight()), [(t(1), 1)] * 4 + [(t(1), 10)] * 4)
    assert state.params["w"] == -44


LOG = []
total = None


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


def synchronizes(inner, state, batch):
    torch.sim.synchronize()
    return inner(state, batch)


def draws_unseeded(inner, state, batch):
    return inner(state, batch + 0 * torch.rand_like(batch))


def draws_seeded(inner, state, batch):
    with sf.seeded(state, "noise"):
        return inner(state, batch)


def uncapturable(loss_fn=dot, fn=None, lr=1.0):
    step = sf.make_step(loss_fn, optim.sgd(lr))
    return sf.wrap(step, fn) if fn else step


REFUSED = [
    (uncapturable(appends), "changes.*LOG"),
    (uncapturable(reads), r"graph break.*test_capture.py:\d+"),
    (uncapturable(lambda m, x: dot(m, x + 0 * random.random())), "random numbers on the host"),
    (uncapturable(fn=logs), "changes test_capture.LOG"),
    (uncapturable(fn=reads_in_wrap), r"branching at .*test_capture.py:\d+"),
    (uncapturable(fn=synchronizes), "cannot be traced"),
    (uncapturable(fn=draws_unseeded), "outside the loss"),
    (uncapturable(fn=times), r"cannot be traced.*test_capture.py:\d+"),
    (uncapturable(fn=draws_seeded), r"seeded.*test_capture.py:\d+"),
    (
        uncapturable(lr=lambda count: 1.0 if count < 99 else 0.0),
        r"branching at .*test_capture.py:\d+",
    ),
]


@pytest.mark.parametrize(("plain", "cause"), REFUSED)
def test_auto_does_not_capture_what_is_more_than_kernels(plain, cause):
    LOG.clear()
    step = lenient(plain)
    with pytest.warns(sf.StepfnWarning, match=cause) as caught:
        state, _ = run(step, step.init(weight()), [t(1)] * 6)
    assert sum(w.category is sf.StepfnWarning for w in caught) == 1
    assert state.params["w"] == -6 and REPLAYS == []
    assert len(LOG) == (6 if "LOG" in cause else 0)


def test_the_named_backend_raises_and_keeps_the_state():
    step = captured(uncapturable(reads))
    state, _ = step(step.init(weight()), t(1))
    with pytest.raises(sf.BackendError, match=r"cannot be captured.*backend='auto'"):
        step(state, t(1))
    assert state.params["w"] == -1


def test_a_failed_capture_loses_nothing(monkeypatch):
    def fail(self, work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Recorder, "record", fail)
    step = lenient(uncapturable())
    with pytest.warns(sf.StepfnWarning, match="not permitted"):
        state, _ = run(step, step.init(weight()), [t(1)] * 5)
    assert state.params["w"] == -5


def test_a_step_that_is_not_donated_leaves_earlier_results_alone():
    model = Net(lambda s, x: s.body(x), body=mlp(nn.BatchNorm1d(5), nn.Dropout(0.5)))
    step = captured(sf.make_step(mse, optim.adam(0.1)), donate=False)
    kept = run(step, step.init(model.to(DEVICE)), to_device([pairs()]) * 4)
    before = values(kept)
    run(step, kept[0], to_device([pairs()]) * 3)
    assert_same(to_host(values(kept)), to_host(before))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (sf.make_step(mse, optim.from_torch(torch.optim.NAdam)), r"\(NAdam\) runs in Python"),
        (sf.make_step(mse, optim.lbfgs(max_iter=2)), r"lbfgs\(\) searches in Python"),
    ],
)
def test_an_optimizer_that_runs_in_python_is_not_captured(step, cause):
    step = captured(step)
    with pytest.raises(sf.BackendError, match=cause):
        run(step, step.init(mlp().to(DEVICE)), to_device([pairs()]) * 3)


def test_cached_grad_is_not_captured():
    step = captured(sf.optimize(sf.cached_grad(embed, contrast, 1), optim.sgd(0.1)))
    with pytest.raises(sf.BackendError, match="second pass"):
        run(step, step.init(towers().to(DEVICE)), to_device([couples()]) * 3)


def test_an_attribute_may_be_named_like_a_global_that_changes(monkeypatch):
    step = captured(sf.make_step(lambda m, x: dot(m, x).total, optim.sgd(1.0)))
    state = step.init(weight())
    for _ in range(5):
        state, metrics = step(state, t(1))
        monkeypatch.setitem(globals(), "total", metrics["loss"])
    assert REPLAYS == [3]


def test_a_value_that_changes_in_every_call_is_named():
    gain = [0.0]
    step = sf.wrap(uncapturable(), lambda inner, state, x: inner(state, x * gain[0]))
    step, state = lenient(step), step.init(weight())
    with pytest.warns(sf.StepfnWarning, match=r"gain\[0\].*test_capture.py:\d+"):
        for gain[0] in range(1, 31):
            state, _ = step(state, t(1))
    assert state.params["w"] == -465


@pytest.mark.new_dynamo
def test_names_that_the_loss_never_reads_do_not_stop_a_replay():
    step = captured(uncapturable(lambda m, batch: dot(m, batch["x"])))
    batches = [{"x": t(1), "path": [f"{n}.png"], "number": n} for n in range(8)]
    assert run(step, step.init(weight()), batches)[0].params["w"] == -8 and REPLAYS == [6]


def test_one_batch_on_the_host_does_not_end_capture():
    step = captured(sf.make_step(mse, optim.sgd(0.1)))
    state = step.init(mlp().to(DEVICE))
    with pytest.raises(sf.BatchError, match=r"batch\[0\] is on cpu"):
        step(state, pairs())
    run(step, state, to_device([pairs()]) * 4)
    assert REPLAYS == [2]


def test_other_strides_get_a_graph_of_their_own():
    step, x = captured(uncapturable()), t(1, 2, 3, 4)
    state, _ = run(step, step.init(weight()), [x[:2]] * 2 + [x[::2]] * 3)
    assert REPLAYS == [1] and state.params["w"] == -9


def noisy(lr):
    return sf.make_step(mse, optim.sgd(lr), microbatches=2)


@pytest.mark.filterwarnings("ignore:The step cannot be captured")
def test_dropout_is_the_same_captured_or_refused():
    model, batch = mlp(nn.Dropout(0.5)).to(DEVICE), to_device(pairs())
    losses = []
    for step in (captured(noisy(0.1), False), lenient(noisy(lambda n: 0.1 if n < 9 else 0), False)):
        state = step.init(model, seed=0)
        losses += [step(state, batch)[1]["loss"].item() for _ in range(4)]
    assert REPLAYS == [2] and len(set(losses)) == 1


@pytest.mark.filterwarnings("ignore:The step cannot be captured")
def test_two_passes_over_one_batch_have_the_same_dropout():
    def twice(inner, state, batch):
        first, second = inner(state, batch), inner(state, batch)
        return first.replace(metrics={"gap": (first.total - second.total).abs()})

    step = lenient(sf.optimize(sf.wrap(sf.grad(mse), twice), optim.sgd(0.1)))
    _, history = run(step, step.init(mlp(nn.Dropout(0.5)).to(DEVICE)), to_device([pairs()]) * 4)
    assert [metrics["gap"].item() for metrics in history] == [0] * 4


@pytest.mark.filterwarnings("ignore:The step cannot be captured")
@pytest.mark.parametrize("name", changing())
def test_a_python_value_is_followed(name):
    factor, change = changing(DEVICE)[name]
    step = lenient(uncapturable(lambda m, x: dot(m, x * factor())))
    state, total = step.init(weight()), 0.0
    for _ in range(2):
        state, _ = run(step, state, [t(1)] * 4)
        total += 4 * float(factor())
        assert state.params["w"].item() == pytest.approx(-total)
        change()
    assert name in UNTRACED or sum(REPLAYS) >= 4


def test_every_has_a_graph_for_each_phase():
    step = captured(sf.every(uncapturable(), 3))
    batches = [t(n) for n in range(1, 13)]
    state, _ = run(step, step.init(weight()), batches[:9])
    with LEDGER.no_waits():
        state, _ = run(step, state, batches[9:])
    assert state.params["w"] == -(3 + 6 + 9 + 12) and REPLAYS == [6, 2]


def test_a_first_lr_scale_is_followed():
    step = captured(uncapturable())
    state, _ = run(step, step.init(weight()), [t(1)] * 4)
    for scale in (0.5, 0.25):
        state, _ = run(step, state.with_lr_scale(scale), [t(1)] * 4)
    assert state.params["w"] == -7 and REPLAYS == [2, 6]


def test_a_rate_on_the_host_is_followed():
    rate = torch.tensor(1.0)
    step = captured(uncapturable(lr=rate))
    state, _ = run(step, step.init(weight()), [t(1)] * 4)
    rate.numpy()[...] = 10
    assert run(step, state, [t(1)] * 4)[0].params["w"] == -44


def slope(model, batch):
    x = batch[0].clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()


def recomputed(model, batch):
    return checkpoint(model, batch[0], use_reentrant=False).square().mean()


@pytest.mark.new_dynamo
@pytest.mark.parametrize(
    ("loss_fn", "make"),
    [
        (slope, mlp),
        (recomputed, mlp),
        (lambda m, b: m(b[0])[0].square().mean(), lambda: nn.RNN(4, 2)),
    ],
)
def test_a_loss_with_more_than_a_forward_pass_is_captured(loss_fn, make):
    model, batches = make(), [pairs() for _ in range(5)]
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: torch.optim.SGD(p, 0.1))
    step = captured(sf.make_step(loss_fn, optim.sgd(0.1)))
    state, _ = run(step, step.init(model.to(DEVICE)), to_device(batches))
    assert_near(to_host(state.params), dict(expected.named_parameters()))
    assert REPLAYS == [3]


def test_a_step_is_captured_under_a_default_device():
    step = captured(uncapturable(lambda m, x: dot(m, x * torch.ones(1))))
    state = step.init(weight())
    with torch.device(DEVICE):
        state, _ = run(step, state, [t(1)] * 5)
    assert state.params["w"] == -5 and REPLAYS == [3]


def test_a_value_that_only_a_second_pass_reads_is_followed():
    class Config:
        def __init__(self):
            self.second, self.gain = False, 1

    def twice(inner, state, batch):
        state, _ = inner(state, batch)
        config.second = True
        result = inner(state, batch)
        config.second = False
        return result

    config = Config()
    step = captured(
        uncapturable(lambda m, x: dot(m, x * config.gain if config.second else x), twice)
    )
    state, _ = run(step, step.init(weight()), [t(1)] * 4)
    config.gain = 9
    assert run(step, state, [t(1)] * 4)[0].params["w"] == -48 and REPLAYS == [2, 2]


def test_a_hook_on_a_parameter_is_captured_and_followed():
    model, gain = nn.Linear(1, 1, bias=False).to(DEVICE), [2]
    model.weight.register_hook(lambda gradient: gradient * gain[0])
    step = captured(uncapturable(lambda m, x: m(x).sum()))
    first = step.init(model)
    state, _ = run(step, first.clone(), [t(1)] * 4)
    gain[0] = 10
    state, _ = run(step, state, [t(1)] * 4)
    assert (first.params["weight"] - state.params["weight"]).item() == pytest.approx(48)
    assert REPLAYS == [2, 2]
