"""Bad microbatches, spikes, and running out of memory."""

import math
import statistics
import weakref

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_near, dot, mse, on, plain_loop, run, t, weight
from zoo import mlp, pairs

NAN, INF = torch.nan, torch.inf
EVERYWHERE = on("eager", "blind", "aot_eager", "recorded")


def dropping(loss_fn, policy="fp32", loss_scale=None):
    grads = sf.drop_nonfinite(sf.precision(sf.grad(loss_fn), policy, loss_scale))
    return sf.skip_nonfinite(sf.optimize(sf.accumulate(grads), optim.sgd(1.0)))


@EVERYWHERE
def test_only_the_bad_microbatch_is_dropped(backend):
    def loss_fn(model, x):
        steep = (model["w"] * 0 + x.abs().min()).sqrt() * 0  # a finite loss; at 0, a NaN gradient
        return sf.Loss(dot(model, x).total + steep, len(x), {"x": x.mean(), "n": sf.Sum(len(x))})

    step = sf.compile(dropping(loss_fn), backend, donate=True)
    batch = sf.Microbatches([t(NAN, 1), t(2, 4), t(0, 9), t(6)])
    state, history = run(step, step.init(weight()), [batch] * 4)
    assert state.params["w"] == -16
    assert [history[-1][key] for key in ("dropped", "weight", "x", "n")] == [2, 3, 4, 3]


def test_a_step_whose_microbatches_are_all_dropped_is_a_skip():
    step = dropping(dot)
    state, metrics = step(step.init(weight()), t(INF))
    assert (state.params["w"], metrics["dropped"], metrics["skipped"]) == (0, 1, True)


@on("eager", "blind")
def test_a_dropped_microbatch_moves_no_buffer_and_uses_no_parameter(backend):
    def loss_fn(model, x):
        return model[0](x[:, None]).square().mean() + (model[1].weight.sum() if len(x) > 2 else 0)

    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 1))
    grads = sf.accumulate(sf.drop_nonfinite(sf.grad(loss_fn)))
    result = grads(grads.init(model), sf.Microbatches([t(1, 3), t(1, INF, 1)]))
    assert (result.buffers["0.running_mean"], result.buffers["0.num_batches_tracked"]) == (2, 1)
    assert result.used["0.weight"] and not result.used["1.weight"]


@on("eager", "blind")
def test_an_overflow_lowers_the_scale_and_a_bad_loss_does_not(backend):
    def loss_fn(model, x):
        return model(x[:, None]).mean()

    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    step = dropping(loss_fn, "fp16", sf.DynamicScale(1024))
    batches = [sf.Microbatches([t(1), t(bad)]) for bad in (100, NAN)]
    state, history = run(step, step.init(model), batches)
    assert [(m["dropped"], m["overflows"], m["applied"]) for m in history] == [(1, 1, 1), (1, 0, 1)]
    assert (state.scaler.scale, state.params["weight"]) == (512, -2)


@EVERYWHERE
@pytest.mark.parametrize("metric", ["loss", "grad_norm"])
@pytest.mark.in_turn(2)
def test_a_spike_above_a_limit_is_skipped(backend, metric):
    step = sf.skip_spikes(sf.make_step(dot, optim.sgd(0.5), clip=1), metric, limit=50)
    step = sf.compile(step, backend, donate=True)
    state, history = run(step, step.init(weight(10.0)), [t(1), t(1), t(1), t(99), t(NAN), t(1)])
    assert state.params["w"].item() == pytest.approx(8)
    assert [int(m["spike"]) for m in history] == [0, 0, 0, 1, 0, 0]
    assert state.counters.skipped == 2


def test_a_spike_against_running_statistics():
    usual = [1.0, 3.0, 20.0, 2.0]  # The window is not full yet, so 20 passes.
    edge = statistics.mean(usual) + 2 * statistics.pstdev(usual)
    step = sf.skip_spikes(sf.make_step(dot, optim.sgd(0.0)), sigmas=2, window=4)
    state, history = run(step, step.init(weight(1.0)), [*map(t, usual), t(edge + 0.01), None])
    assert [int(m["applied"]) for m in history] == [1, 1, 1, 1, 0, 0]
    state, metrics = step(state, t(edge - 0.01))
    mean = 0.75 * statistics.mean(usual) + 0.25 * (edge - 0.01)
    assert metrics["applied"] and state.extras["spikes/loss"]["mean"].item() == pytest.approx(mean)


def test_a_spike_is_no_overflow_and_undoes_a_wrap():
    def shift(inner, state, batch):
        state, metrics = inner(state, batch)
        return state.replace(params={"w": state.params["w"] + 100}), metrics

    step = sf.wrap(sf.make_step(dot, optim.sgd(1.0), precision="fp16"), shift)
    step = sf.skip_spikes(step, "grad_norm", limit=5)
    state, _ = step(step.init(weight()), t(9))
    assert (state.params["w"], state.scaler.scale) == (0, 2**16)


def capped(most, sizes, fail=torch.OutOfMemoryError):
    def loss_fn(model, batch):
        sizes.append(len(batch[0]))
        loss = mse(model, batch)
        if len(batch[0]) > most or batch[0].max() > 50:
            raise fail()
        return sf.Loss.from_mean(loss, len(batch[0]))  # A bare one would be tried too.

    return loss_fn


def recovering(loss_fn, **options):
    return sf.optimize(sf.accumulate(sf.split_on_oom(sf.grad(loss_fn), **options)), optim.sgd(0.1))


def seven():
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(7, x.shape[1], generator=generator) for x in pairs())


@on("eager", "blind")
@pytest.mark.parametrize("fail", [torch.OutOfMemoryError, lambda: torch.empty(2**60)])
def test_a_microbatch_is_halved_until_it_fits_and_the_size_is_remembered(backend, fail):
    model, sizes = mlp(), []
    step = sf.compile(recovering(capped(2, sizes, fail)), backend, donate=True)
    state, history = run(step, step.init(model), [seven()] * 2)
    expected, _ = plain_loop(model, mse, [seven()] * 2, lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(state, expected)
    assert sizes == [7, 4, 2, 2, 3, 2, 1, 2, 2, 2, 1]  # The second call has the last four.
    assert [(m["oom_retries"], m["weight"]) for m in history] == [(3, 7), (0, 7)]


@on("eager", "aot_eager")
def test_running_out_in_the_backward_pass(backend):
    class Hungry(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            if len(grad) > 4:
                raise torch.OutOfMemoryError
            return grad

    model = mlp()
    step = recovering(lambda m, b: mse(lambda x: Hungry.apply(m(x)), b))
    state, _ = sf.compile(step, backend)(step.init(model), seven())
    assert_holds(state, plain_loop(model, mse, [seven()], lambda p: torch.optim.SGD(p, 0.1))[0])


def test_the_failed_pass_is_freed_before_the_next():
    held = []

    def loss_fn(model, batch):
        assert not any(reference() is not None for reference in held)
        hidden = model(batch[0])
        if len(hidden) > 2:
            held.append(weakref.ref(hidden))
            raise torch.OutOfMemoryError
        return hidden.mean()

    step = recovering(loss_fn)
    assert step(step.init(mlp()), seven())[1]["applied"] and len(held) == 3


def test_an_example_that_does_not_fit_alone():
    model, (x, y), sizes = mlp(), seven(), []
    x[0] = 99
    step = sf.compile(recovering(capped(9, [])), "eager", donate=True)
    state = step.init(model)
    with pytest.raises(torch.OutOfMemoryError):
        step(state, (x, y))

    step = recovering(capped(9, sizes), drop=True)
    new, metrics = step(state, (x, y))
    assert (metrics["oom_dropped"], metrics["weight"]) == (1, 6)
    assert_near(new.params, step(state, (x[1:], y[1:]))[0].params)
    assert sizes[-1] == 6  # It has not made later batches small.


def test_other_errors_are_not_retried():
    sizes = []
    step = recovering(capped(2, sizes, RuntimeError), drop=True)
    with pytest.raises(RuntimeError):
        step(step.init(mlp()), seven())
    assert sizes == [7]


GRADS = sf.grad(dot)
STEP = sf.optimize(GRADS, optim.sgd(1.0))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sf.drop_nonfinite(sf.accumulate(GRADS)), r"accumulate\(drop_nonfinite\(grads"),
        (lambda: sf.drop_nonfinite(STEP), "use skip_nonfinite"),
        (lambda: sf.split_on_oom(sf.all_reduce(GRADS)), r"all_reduce\(split_on_oom\(grads"),
        (lambda: sf.split_on_oom(GRADS).init(weight(), carry=t(0)), "carry"),
        (lambda: sf.skip_spikes(GRADS, limit=1), "wraps a step"),
        (lambda: sf.skip_spikes(STEP), "limit=..., sigmas"),
        (lambda: sf.skip_spikes(STEP, "lr", limit=1), "'loss' or 'grad_norm'"),
        (lambda: sf.skip_spikes(sf.skip_spikes(STEP, limit=1), sigmas=1), "is used twice"),
        (lambda: sf.skip_spikes(STEP, sigmas=1)(STEP.init(weight()), t(1)), "from another step"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(sf.StepfnError, match=message):
        build()


@on("eager", "blind")
def test_training_goes_on_after_a_rise_that_lasts(backend):
    step = sf.skip_spikes(sf.make_step(dot, optim.sgd(0.0)), sigmas=6, window=4, patience=3)
    levels = [1.0] * 4 + [9.0] * 2 + [1.0] + [2.0] * 6 + [9.0]
    _, history = run(sf.compile(step, backend), step.init(weight(1.0)), map(t, levels))
    assert [int(m["spike"]) for m in history] == [0] * 4 + [1, 1, 0] + [1, 1, 1, 0, 0, 0] + [1]


def test_evaluation_drops_no_example():
    def loss_fn(model, x):
        if x.max() > 5:
            raise torch.OutOfMemoryError
        return dot(model, x)

    grads = sf.accumulate(sf.split_on_oom(sf.drop_nonfinite(sf.grad(loss_fn)), drop=True), 2)
    step, state = sf.eval_step(grads), grads.init(weight(1.0))
    assert grads(state, t(1, 9)).weight == grads(state, t(1, torch.nan)).weight == 1
    with pytest.raises(torch.OutOfMemoryError):
        sf.evaluate(step, state, [t(1, 9)])
    result = sf.evaluate(step, state, [t(1, torch.nan)])
    assert result["weight"] == 2 and math.isnan(result["loss"])
