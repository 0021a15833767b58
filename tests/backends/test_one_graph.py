"""Ordinary steps that are one graph on the CPU, each against plain PyTorch or arithmetic."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from python_values import UNTRACED, changing
from stepfn import optim
from stepfn_backends.inductor import Inductor, loops, program
from support import assert_holds, assert_near, assert_same, dot, mse, on, plain_loop, run, t, weight
from zoo import mlp, pairs

pytestmark = pytest.mark.new_dynamo
recorded = on("recorded")
SGD = optim.sgd(1.0)
PLAIN = sf.make_step(dot, SGD)


def assert_graphs(step, count=1):
    report = sf.compile_report(step)
    assert (report.graphs, report.staged, report.fallbacks) == (count, (), ())


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0].cos()


class Aliased(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.parts, self.bias.gain = [self.weight, 3.0], 2.0

    def forward(self, x):
        return x @ self.parts[0].T * self.parts[1] + self.bias * getattr(self.bias, "gain", 1.0)

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = Aliased.__new__(Aliased)
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        twin.bias.gain = 2.0
        return twin


def slope(model, batch):
    x = batch[0].clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()


def in_time(model, batch):
    return model(batch[0].view(3, 2, 4))[0].square().mean()


def entropy(model, batch):
    return torch.distributions.Categorical(logits=model(batch[0])).entropy().mean()


def recomputed(reentrant):
    return lambda m, b: checkpoint(m[1:], m[0](b[0]), use_reentrant=reentrant).square().mean()


LOSSES = {
    "checkpoint": (recomputed(False), mlp),
    "reentrant checkpoint": (recomputed(True), mlp),
    "function": (lambda m, b: (Reversal.apply(m(b[0])) * b[1]).mean(), mlp),
    "inner gradient": (slope, mlp),
    "distribution": (entropy, mlp),
    "gru": (in_time, lambda: nn.GRU(4, 2)),
    "rnn": (in_time, lambda: nn.RNN(4, 2, 2, batch_first=True, bidirectional=True)),
    "lstm": (in_time, lambda: nn.LSTM(4, 4, 2)),
    "aliased": (mse, Aliased),
}


def check_loss(name, **options):
    loss_fn, make = LOSSES[name]
    model, batches = make(), [pairs(6) for _ in range(3)]
    step = sf.compile(plain := sf.make_step(loss_fn, optim.sgd(0.1)), donate=True, **options)
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: torch.optim.SGD(p, 0.1))
    state, history = run(step, step.init(model), batches)
    assert_holds(state, expected)
    assert_near(history, run(plain, plain.init(model), batches)[1])
    assert_graphs(step)


@recorded
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_with_more_than_a_forward_pass(name, backend):
    check_loss(name)


@on("inductor")
def test_an_lstm_on_data_gets_its_gradient_from_the_kernels(backend):
    check_loss("lstm", verify=False)


@on("inductor")
def test_the_gradient_through_a_checkpoint_has_the_dropout_of_the_loss(backend):
    def loss_fn(w, x):
        return checkpoint(lambda w: F.dropout(w * x, 0.5).square(), w, use_reentrant=False).sum()

    step = sf.compile(sf.make_step(loss_fn, SGD), verify=False)
    first = step.init(torch.arange(1.0, 65.0))
    state, metrics = step(first, torch.ones(64))
    gradient = first.params - state.params
    kept = gradient != 0
    assert 8 < kept.sum() < 56 and torch.equal(gradient, 8 * first.params * kept)
    assert metrics["loss"] == (4 * first.params**2 * kept).sum()
    assert_graphs(step)


@recorded
@pytest.mark.parametrize(
    ("loss_fn", "model", "cause"),
    [
        (recomputed(False), mlp, "checkpoints save memory"),
        (in_time, lambda: nn.GRU(4, 2, 2, dropout=0.5), "without the dropout"),
        (in_time, lambda: nn.GRU(4, 2, 2, bidirectional=True), "all the steps of its RNN"),
    ],
)
def test_what_one_graph_would_do_worse_runs_in_stages(loss_fn, model, cause, backend, monkeypatch):
    monkeypatch.setattr(program, "LARGE_BYTES", 100)
    monkeypatch.setattr(program, "_MOST_CELLS", 11)
    plain, batch = sf.make_step(loss_fn, SGD), pairs(6)
    step, first = sf.compile(plain), plain.init(model())
    assert_near(step(first, batch), plain(first, batch))
    assert cause in sf.compile_report(step).staged[0]


def delayed():
    def part(name):
        return sf.make_step(lambda m, x: (m[name] * x).sum(), SGD, wrt=name)

    step = sf.sequence(a=sf.every(part("a"), 2), b=sf.every(part("b"), 3))
    return step, {"a": torch.zeros(()), "b": torch.zeros(())}


@recorded
def test_every_has_a_graph_for_each_phase(backend, tmp_path):
    plain, model = delayed()
    step, batches = sf.compile(plain, donate=True), [t(n) for n in range(1, 14)]
    state, history = run(step, step.init(model), batches[:7])
    assert [int(m["b/applied"]) for m in history] == [0, 0, 1, 0, 0, 1, 0]
    sf.save(state, tmp_path / "state")
    state, _ = run(step, sf.load(tmp_path / "state", step.init(model)), batches[7:])
    assert state.params == {"a": -(2 + 4 + 6 + 8 + 10 + 12), "b": -(3 + 6 + 9 + 12)}
    assert_graphs(step, 4)
    state, _ = run(plain, state, [t(100), t(1000)])
    assert state.params == {"a": -142, "b": -1030}


@recorded
def test_every_counts_each_call_of_a_repeat_and_of_a_scan(backend):
    step = sf.compile(sf.scan(sf.repeat(sf.every(PLAIN, 2), 3)), donate=True)
    state, _ = step(step.init(weight()), t(1, 10, 100)[:, None])
    assert state.params["w"] == -(1 + 2 * 10 + 100)
    assert_graphs(step, 2)


@recorded
def test_a_layer_may_set_the_count_of_every(backend):
    def hurry(inner, state, batch):
        state, metrics = inner(state, batch)
        return state.with_extra("every/calls", state.extras["every/calls"] + 1), metrics

    step = sf.compile(sf.wrap(sf.every(PLAIN, 3), hurry))
    assert run(step, step.init(weight()), [t(1), t(10), t(100)])[0].params["w"] == -10
    assert "changes the count" in sf.compile_report(step).staged[0]


@recorded
def test_a_skip_of_your_own(backend):
    def skip_jumps(inner, state, batch):
        limit = state.extras["limit"]
        state, metrics = sf.skip_if(inner, lambda m: m["grad_norm"] > limit)(state, batch)
        limit = torch.where(metrics["applied"], 2 * metrics["grad_norm"], limit)
        return state.with_extra("limit", limit), metrics

    plain = sf.wrap(PLAIN, skip_jumps, lambda state: state.with_extra("limit", t(9)[0]))
    step = sf.compile(plain, donate=True)
    state, _ = run(step, step.init(weight()), [t(1), t(3), t(2), t(3)])
    assert state.params["w"] == -6 and state.counters.skipped == 1
    assert_graphs(step)


@recorded
def test_the_first_lr_scale_compiles_nothing(backend):
    step = sf.compile(PLAIN)
    state, _ = run(step, step.init(weight()), [t(1)] * 2)
    scaled, history = run(step, state.with_lr_scale(0.25), [t(1)] * 2)
    state, _ = run(step, state, [t(1)] * 2)
    assert (state.params["w"], scaled.params["w"], history[-1]["lr"]) == (-4, -2.5, 0.25)
    assert (state.extras, scaled.extras) == ({}, {"lr_scale": 0.25})
    assert_graphs(step)


@recorded
def test_a_layer_of_your_own_sees_whether_there_is_an_lr_scale(backend):
    def halve(inner, state, batch):
        scale = state.extras["lr_scale"] / 2 if "lr_scale" in state.extras else t(8)[0]
        return inner(state.with_lr_scale(scale), batch)

    step = sf.compile(sf.wrap(PLAIN, halve), donate=True)
    state, _ = run(step, step.init(weight()), [t(1)] * 3)
    assert (state.params["w"], state.extras["lr_scale"]) == (-14, 2)
    assert_graphs(step, 2)


@recorded
def test_an_optimizer_without_a_rate_needs_no_lr_scale(backend):
    descend = SimpleNamespace(init=lambda _: (), update=lambda g, own, *_: ({"w": -g["w"]}, own))
    step = sf.compile(sf.make_step(dot, descend))
    state, _ = step(step.init(weight()), t(3))
    assert state.params["w"] == -3
    assert_graphs(step)
    with pytest.raises(sf.StateError, match="lacks a learning rate"):
        step(state.with_lr_scale(0.5), t(3))


@on("recorded", seldom=["inductor"])
def test_pruning(backend):
    plain = sf.make_step(lambda w, x: (w * x).sum(), SGD)
    step = sf.compile(sf.prune(plain, lambda n: n / 4, start=2, every=2), donate=True)
    state, weights = step.init(torch.tensor([[2.0, 8, 4, 6]])), []
    for _ in range(4):
        state, _ = step(state, -t(1))
        weights += state.params.tolist()
    assert weights == [[3, 9, 5, 7], [0, 10, 6, 8], [0, 11, 7, 9], [0, 12, 0, 0]]
    assert_graphs(step)


@recorded
def test_an_ensemble(backend):
    plain, models, batches = sf.make_step(mse, optim.sgd(0.1)), [mlp(), mlp()], [pairs()] * 3
    step = sf.compile(sf.vmap(plain), donate=True)
    states = sf.stack([plain.init(model, 7) for model in models]).with_lr_scale([1.0, 2.0])
    states, _ = run(step, states, batches)
    for state, model, lr in zip(sf.unstack(states), models, (0.1, 0.2), strict=True):
        assert_holds(state, plain_loop(model, mse, batches, lambda p: torch.optim.SGD(p, lr))[0])  # noqa: B023
    assert states.rng.tolist() == [[7, 3]] * 2
    assert_graphs(step)


@recorded
def test_per_example_clipping(backend):
    grads = sf.clip_per_example(sf.grad(lambda w, x: (w * x).mean()), 1.0)
    step = sf.compile(sf.optimize(grads, SGD))
    assert step(step.init(torch.zeros(())), t(0.5, 30))[0].params == -0.75
    assert_graphs(step)


def shuffled(inner, state, batch):
    with sf.seeded(state, "order"):
        order, noise = torch.randperm(len(batch[0])), torch.randn_like(batch[0])
    return inner(state, (batch[0][order] + noise, batch[1]))


def sampled(model, batch):
    return (torch.distributions.Normal(model(batch[0]), 1.0).rsample() - batch[1]).square().mean()


def noisy():
    grads = sf.add_noise(sf.accumulate(sf.grad(sampled), 2), 0.5)
    step = sf.wrap(sf.optimize(grads, optim.sgd(0.1)), shuffled)
    return step, step.init(mlp())


def noisy_ensemble():
    step = sf.make_step(mse, optim.sgd(0.1))
    return sf.vmap(step), sf.stack([step.init(mlp(nn.Dropout())) for _ in range(2)])


@on("recorded", seldom=["inductor"])
@pytest.mark.parametrize("make", [noisy, noisy_ensemble])
def test_samples_are_those_of_the_uncompiled_step(make, backend):
    (plain, first), batches = make(), [pairs()] * 3
    step, before = sf.compile(plain), torch.get_rng_state()
    assert_near(run(step, first, batches), run(plain, first, batches))
    assert torch.equal(torch.get_rng_state(), before)
    assert_graphs(step)


@on("recorded", "aot_eager")
@pytest.mark.parametrize("microbatches", [1, 2])
def test_names_that_the_loss_never_reads_compile_nothing(microbatches, backend):
    def batch(n):
        names = [f"{n}-{i}.png" for i in range(4)]
        numbers = {"epoch": n, "share": n / 9, "at": np.arange(4) + n} if Inductor.records else {}
        return {"files": names, "x": t(1, 1, 1, 1), "more": [{"id": x} for x in names], **numbers}

    plain = sf.make_step(lambda m, b: dot(m, b["x"]), SGD, microbatches=microbatches)
    step = sf.compile(plain)
    state, _ = step(step.init(weight()), batch(0))
    graphs = sf.compile_report(step).graphs
    assert run(step, state, map(batch, range(1, 4)))[0].params["w"] == -4
    assert_graphs(step, graphs)


@recorded
def test_a_name_that_the_loss_reads_is_followed(backend):
    plain = sf.make_step(lambda m, b: dot(m, b["x"] * len(b["files"][0]) * b["gain"]), SGD)
    step = sf.compile(plain)
    batches = [{"x": t(1), "files": [x], "gain": n} for x, n in [("a", 1), ("bb", 1), ("a", 10)]]
    assert run(step, step.init(weight()), batches * 2)[0].params["w"] == -26
    assert_graphs(step, 3)


@recorded
@pytest.mark.parametrize("name", changing())
def test_a_python_value_is_followed_and_compiles_only_when_it_changes(name, backend):
    factor, change = changing()[name]
    step = sf.compile(sf.make_step(lambda m, x: dot(m, x * factor()), SGD))
    state, total = step.init(weight()), 0.0
    for _ in range(2):
        state, _ = step(state, t(1))
        graphs = sf.compile_report(step).graphs
        state, _ = run(step, state, [t(1)] * 2)
        total += 3 * float(factor())
        assert state.params["w"].item() == pytest.approx(-total)
        assert sf.compile_report(step).graphs == graphs
        change()
    assert name in UNTRACED or not sf.compile_report(step).staged


@recorded
def test_an_equal_value_in_a_new_object_compiles_nothing(backend):
    box = SimpleNamespace()
    step = sf.compile(sf.make_step(lambda m, x: dot(m, box.own.gain(x) * box.own.sizes[0]), SGD))
    state = step.init(weight())
    for _ in range(3):
        box.own = SimpleNamespace(gain=lambda x: 2 * x, sizes=[float("1.5")])
        state, _ = step(state, t(1))
    assert state.params["w"] == -9
    assert_graphs(step)


@on("inductor")
def test_the_rewritten_tanh_and_small_product_are_exact_to_rounding(backend):
    def loss_fn(w, x):
        return sf.Loss(w.sum(), 1, metrics={"tanh": x.tanh(), "product": w @ w})

    sizes = torch.cat([torch.logspace(-30, 2, 2000), torch.linspace(0, 10, 2000), t(torch.inf)])
    x, w = torch.cat([sizes, -sizes]), torch.rand(16, 16)
    step = sf.compile(sf.make_step(loss_fn, SGD), verify=False)
    _, metrics = step(step.init(w), x)
    torch.testing.assert_close(metrics["tanh"], x.double().tanh().float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(metrics["product"], w @ w, rtol=1e-6, atol=0)
    assert_graphs(step)


@on("recorded", "inductor")
def test_a_long_scan_gives_the_bits_of_the_loop(backend, monkeypatch):
    def loss_fn(model, batch):
        return sf.Loss(sampled(model, batch), batch[1][0, 0].abs() - batch[2])

    calls, at_once = [], loops.Loop._at_once
    monkeypatch.setattr(loops.Loop, "_at_once", lambda *x: calls.append(1) or at_once(*x))
    plain = sf.make_step(loss_fn, optim.sgd(0.01, 0.9))
    rows = torch.randn(35, 6, 4), torch.randn(35, 6, 2), torch.zeros(35)
    step, first = sf.compile(sf.scan(plain)), plain.init(nn.Linear(4, 2))
    state, metrics = step(first, rows)
    expected, history = run(sf.compile(plain, donate=True), first.clone(), zip(*rows, strict=True))
    assert_same(state, expected)
    assert torch.equal(metrics["loss"], torch.stack([m["loss"] for m in history]))
    assert len(calls) == 1 + 35 // 4
    rows[2][5] = 100
    with pytest.raises(sf.LossError, match="must not be negative"):
        step(first, rows)


@recorded
def test_a_mode_acts_once(backend):
    class DoubleSines(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is torch.sin else result

    step = sf.compile(sf.make_step(lambda m, x: dot(m, torch.sin(x)), SGD), verify=False)
    state, _ = step(step.init(weight()), t(torch.pi / 2))
    with DoubleSines():
        state, _ = step(state, t(torch.pi / 2))
    assert state.params["w"] == -3


@recorded
def test_a_numpy_value_that_the_loss_reads_is_followed_from_row_to_row(backend):
    step = sf.compile(
        sf.scan(sf.make_step(lambda m, b: dot(m, b[0] * torch.from_numpy(b[1])), SGD))
    )
    rows = torch.ones(2, 1), np.array([[1], [10]], np.float32)
    assert step(step.init(weight()), rows)[0].params["w"] == -11
    step = sf.compile(step.inner.inner)
    assert run(step, step.init(weight()), zip(*rows, strict=True))[0].params["w"] == -11
    assert_graphs(step)


@recorded
def test_a_container_on_a_parameter_is_followed(backend):
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.zero_()
    model.weight.settings = settings = {"gain": 1.0}
    plain = sf.make_step(lambda m, x: m(x).sum() * m.weight.settings["gain"], SGD)
    step = sf.compile(plain)
    state, _ = run(step, step.init(model), [t(1)] * 2)
    settings["gain"] = 10.0
    assert step(state, t(1))[0].params["weight"] == -12
    assert_graphs(step, 2)


@on("recorded", "inductor")
def test_a_teacher_need_not_be_frozen(backend):
    def loss_fn(model, batch):
        with torch.no_grad():
            wanted = teacher(batch[0])
        return mse(model, (batch[0], wanted + teacher(batch[0]).detach()))

    teacher, model, batches = nn.Linear(4, 2), nn.Linear(4, 2), [pairs()] * 2
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), donate=True)
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(run(step, step.init(model), batches)[0], expected)
    assert_graphs(step)


@recorded
def test_a_loss_on_the_model_that_was_given_to_init_is_refused(backend):
    model = nn.Linear(4, 2)
    step = sf.compile(sf.make_step(lambda m, b: mse(m, b) + mse(model, b), SGD))
    with pytest.raises(sf.LossError, match="given to init"):
        step(step.init(model), pairs())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


@recorded
@pytest.mark.filterwarnings("ignore::stepfn.StepfnWarning")
def test_a_second_derivative_goes_through_a_custom_function(backend):
    def loss_fn(model, batch):
        return slope(lambda x: Cube.apply(model(x)), batch)

    model, batches = mlp(), [pairs()] * 3
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), verify=False)
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(run(step, step.init(model), batches)[0], expected)


@recorded
def test_tracing_grows_no_faster_than_the_parameters_of_one_module(backend, monkeypatch):
    def instructions(count):
        model = nn.ParameterList(torch.ones(2) for _ in range(count))
        step = sf.make_step(lambda model, x: torch.stack([*model]).sum() * x.mean(), SGD)
        step, before = sf.compile(step, backend), len(traced)
        step(step.init(model), torch.ones(3))
        assert_graphs(step)
        return len(traced) - before

    traced, trace_one = [], InstructionTranslatorBase.step
    monkeypatch.setattr(
        InstructionTranslatorBase, "step", lambda x: traced.append(0) or trace_one(x)
    )
    assert 0 < instructions(60) < 3 * instructions(20)
