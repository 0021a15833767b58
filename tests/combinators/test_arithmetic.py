"""Faults of other trainers, each with an answer known from arithmetic."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from stepfn import optim
from support import assert_same, dot, graphs_compiled, on, run, t, values, weight

pytestmark = on("eager", "blind", "recorded", seldom=["inductor"])

INF, NAN = float("inf"), float("nan")


def build(backend, optimizer=None, loss_fn=dot, donate=False, **options):
    step = sf.make_step(loss_fn, optimizer or optim.sgd(1.0), **options)
    return sf.compile(step, backend, donate=donate)


def scaled(backend, loss_scale, optimizer):
    grads = sf.precision(sf.grad(dot), "fp16", loss_scale)
    return sf.compile(sf.skip_nonfinite(sf.optimize(grads, optimizer)), backend)


def masked_mean(model, batch):
    x, mask = batch
    return sf.Loss.from_mean((model["w"] * x * mask).sum() / mask.sum(), mask.sum())


def test_unequal_microbatches_are_weighed(backend):
    step = build(backend)
    state, metrics = step(step.init(weight()), sf.Microbatches([t(4), t(0, 0, 0)]))
    assert state.params["w"] == -1
    assert metrics["weight"] == 4


def test_a_short_last_window_counts_in_full(backend):
    step = build(backend, optim.sgd(0.1))
    state, _ = run(step, step.init(weight()), [sf.Microbatches([t(1)] * n) for n in (4, 2)])
    assert state.params["w"].item() == pytest.approx(-0.2)


def test_a_fully_masked_microbatch_adds_nothing(backend):
    step = build(backend, loss_fn=masked_mean)
    masked, full = (t(5, 5), t(0, 0)), (t(2, 4), t(1, 1))
    for parts in ([masked, full], [full, masked]):
        state, metrics = step(step.init(weight()), sf.Microbatches(parts))
        assert state.params["w"] == -3
        assert metrics["applied"] and metrics["finite"] and not metrics["skipped"]


def test_an_all_masked_batch_is_a_skip(backend):
    step = build(backend, optim.adam(0.1), masked_mean)
    before, _ = run(step, step.init(weight()), [(t(2, 4), t(1, 1))] * 3)
    after, metrics = step(before, (t(2, 4), t(0, 0)))
    assert_same((after.params, after.opt_state), (before.params, before.opt_state))
    assert [n.item() for n in after.counters] == [4, 3, 1]
    assert (metrics["loss"], metrics["grad_norm"], metrics["skipped"]) == (0, 0, True)


def test_the_schedule_waits_on_a_skip(backend):
    step = build(backend, optim.sgd(lambda count: 0.1 * (count + 1)))
    state, history = run(step, step.init(weight()), [t(1), t(INF), t(1)])
    assert state.params["w"].item() == pytest.approx(-0.3)
    assert [m["lr"].item() for m in history] == pytest.approx([0.1, 0.2, 0.2])


def test_clipping_sees_unscaled_gradients(backend):
    step = scaled(backend, 1024, optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(1.0)))
    state, metrics = step(step.init({"w": t(0, 0)}), t(3, 4)[None])
    assert state.params["w"].tolist() == pytest.approx([-0.6, -0.8])
    assert (metrics["grad_norm"], metrics["loss_scale"]) == (5, 1024)


def test_the_scale_rests_on_its_floor(backend):
    step = scaled(backend, None, optim.sgd(1.0))
    state, _ = run(step, step.init(weight()), [t(NAN)] * 200)
    assert state.scaler.scale == state.scaler.rule.min_scale == 1
    assert state.params["w"] == 0
    assert step(state, t(2))[0].params["w"] == -2


def test_hysteresis(backend):
    step = scaled(backend, sf.DynamicScale(16, growth_interval=3, hysteresis=2), optim.sgd(1.0))
    state, scales = step.init(weight()), []
    for overflow in (1, 0, 1, 1, 0, 0, 0, 1, 1):
        state, _ = step(state, t(INF if overflow else 1))
        scales.append(state.scaler.scale.item())
    assert scales == [16, 16, 8, 4, 4, 4, 8, 8, 4]


def test_bf16_gradients_are_summed_in_fp32(backend):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    step = build(backend, loss_fn=lambda m, x: m(x).mean(), precision="bf16", microbatches=512)
    state, _ = step(step.init(model), torch.ones(512, 1))
    assert state.params["weight"] == -1


def test_an_unused_parameter_does_not_decay(backend):
    def loss_fn(model, x):
        return sf.Loss((model["w"] * x).sum(), len(x), metrics={"idle": model["idle"] * 2})

    step = build(backend, optim.adamw(0.1, weight_decay=0.1), loss_fn)
    state, history = run(step, step.init({**weight(), "idle": torch.tensor(1.0)}), [t(1)] * 3)
    assert state.params["idle"] == 1
    assert state.opt_state["step"] == {"w": 3, "idle": 0}
    assert history[-1]["idle"] == 2


def test_batch_norm_forgets_a_skipped_batch(backend):
    step = build(backend, loss_fn=lambda model, x: model(x).square().mean())
    state, metrics = step(step.init(nn.BatchNorm1d(1)), t(1, INF)[:, None])
    assert metrics["skipped"]
    assert state.buffers == {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}


class TwoLayers(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.first, self.second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.first.weight), nn.init.ones_(self.second.weight)
        if tied:
            self.second.weight = self.first.weight

    def forward(self, x):
        return checkpoint(lambda x: self.second(self.first(x)), x, use_reentrant=False)


@pytest.mark.parametrize(
    ("params", "loss", "gradients"),
    [({"first.weight": 2, "second.weight": 3}, 6, [3, 2]), ({"first.weight": 3}, 9, [6])],
    ids=["checkpointed", "tied"],
)
def test_the_states_weights_are_used_and_not_the_modules(backend, params, loss, gradients):
    step = build(backend, loss_fn=lambda model, x: model(x).mean())
    state = step.init(TwoLayers(tied=len(params) == 1))
    state = state.replace(params={name: t(value)[None] for name, value in params.items()})
    state, metrics = step(state, t(1)[None])
    assert metrics["loss"] == loss
    assert [value - state.params[name].item() for name, value in params.items()] == gradients


def test_a_schedule_causes_no_compilation(backend):
    rates = [0.01 * (n + 1) for n in range(21)]
    step = build(backend, optim.sgd(lambda count: rates[count]), donate=True)
    state, _ = step(step.init(weight()), t(1))
    graphs = graphs_compiled()
    state, _ = run(step, state, [t(1)] * 20)
    assert graphs_compiled() == graphs
    assert state.params["w"].item() == pytest.approx(-sum(rates))


def test_metrics_outlive_donated_steps(backend):
    def loss_fn(model, x):
        return sf.Loss((model["w"] * x).sum(), len(x), metrics={"w": model["w"]})

    step = build(backend, loss_fn=loss_fn, donate=True)
    _, history = run(step, step.init(weight()), [t(1), t(2), t(3), t(4)])
    assert [m["loss"].item() for m in history] == [0, -2, -9, -24]
    assert [m["grad_norm"].item() for m in history] == [1, 2, 3, 4]
    assert [m["w"].item() for m in history] == [0, -1, -3, -6]


def test_no_data_leaves_the_scaler_alone(backend):
    step = scaled(backend, sf.DynamicScale(16, growth_interval=2), optim.sgd(1.0))
    state, _ = step(step.init(weight()), t(1))
    before = values(state.scaler)
    state, history = run(step, state, [None, t()])
    assert_same(values(state.scaler), before)
    assert all(m["skipped"] and m["loss"] == 0 for m in history)
