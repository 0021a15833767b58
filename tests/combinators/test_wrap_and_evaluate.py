"""`wrap`, `seeded`, metrics, the context, carries, the scaler and evaluation."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_same, dot, mse, run, t, values, weight
from zoo import mlp, pairs

NAN = float("nan")


def test_a_wrap_can_look_at_other_parameters(backend):
    def look_ahead(inner, state, batch):
        return inner(state.replace(params={"w": state.params["w"] + 1}), batch)

    grads = sf.wrap(sf.grad(lambda m, x: (m["w"] * x).square().mean()), look_ahead)
    step = sf.compile(sf.optimize(grads, optim.sgd(0.25)), backend, donate=True)
    state, _ = run(step, step.init(weight(3.0)), [t(1), t(1)])
    assert state.params["w"] == 0  # 3 - 8 / 4, then 1 - 4 / 4


def test_a_wrap_can_change_the_gradients(backend):
    def halve(inner, state, batch):
        grads = inner(state, batch)
        return grads.replace(sums={k: g / 2 for k, g in grads.sums.items()}, metrics={"ok": True})

    step = sf.compile(sf.optimize(sf.wrap(sf.grad(dot), halve), optim.sgd(1.0)), backend)
    state, metrics = step(step.init(weight()), t(2, 6))
    assert (state.params["w"], metrics["ok"]) == (-2, 1)
    assert sf.evaluate(sf.eval_step(step.grads), state, [t(1)]) == {
        "loss": -2,
        "ok": 1,
        "weight": 1,
    }


def test_the_incoming_state_outlives_the_inner_step_under_donation(backend):
    def only_downhill(inner, state, batch):
        new, metrics = inner(state, batch)
        return (new if new.params["w"] < state.params["w"] else state), metrics

    step = sf.wrap(sf.make_step(dot, optim.sgd(1.0)), only_downhill)
    step = sf.compile(step, backend, donate=True)
    assert run(step, step.init(weight()), [t(1), t(-5), t(2)])[0].params["w"] == -3


def test_a_skip_takes_back_what_a_wrap_inside_it_did(backend):
    def shrink(inner, state, batch):
        state, metrics = inner(state, batch)
        state = state.with_extra("n", state.extras["n"] + 1)
        return state.replace(params={"w": state.params["w"] / 2}), metrics

    step = sf.optimize(sf.grad(dot), optim.sgd(1.0))
    step = sf.wrap(step, shrink, lambda state: state.with_extra("n", torch.tensor(0)))
    step = sf.compile(sf.skip_nonfinite(step), backend, donate=True)
    state, _ = run(step, step.init(weight(9.0)), [t(1), t(NAN), None, t(2)])
    assert (state.params["w"], state.extras["n"]) == (1, 2)


def test_without_skip_nonfinite_a_nan_is_applied_and_reported():
    step = sf.optimize(sf.grad(dot), optim.sgd(1.0))
    state, metrics = step(step.init(weight()), t(NAN))
    assert state.params["w"].isnan() and metrics["applied"] and not metrics["finite"]


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, x: m["w"].sum() + torch.inf,
        lambda m, x: m["w"].sqrt().sum(),
        lambda m, x: m["w"].sum() * 1e30,
    ],
    ids=["loss", "gradient", "norm"],
)
def test_each_thing_that_is_not_finite_is_a_skip(loss_fn, backend):
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0)), backend)
    state, metrics = step(step.init({"w": t(0, 0)}), t(1))
    assert metrics["skipped"] and state.params["w"].tolist() == [0, 0]


def test_seeded_draws_depend_on_the_state_and_the_tag_alone():
    def draw(state, tag):
        with sf.seeded(state, tag):
            return torch.rand(()).item(), random.random(), np.random.rand()

    step = sf.make_step(dot, optim.sgd(1.0))
    state, before = step.init(weight()), torch.get_rng_state()
    others = [(state, "b"), (step(state, None)[0], "a"), (step.init(weight(), seed=1), "a")]
    assert draw(state, "a") == draw(state, "a")
    assert len({x for args in [(state, "a"), *others] for x in draw(*args)}) == 12
    assert torch.equal(torch.get_rng_state(), before)


def test_threads_can_share_a_state():
    step, batch = sf.make_step(mse, optim.sgd(0.1), microbatches=3), pairs()
    state = step.init(mlp(nn.Dropout(0.5)))
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: step(state, batch), range(24)):
            assert_same(result, step(state, batch))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_modes_change_nothing(mode):
    step, batch, model = sf.make_step(mse, optim.adam(0.1)), pairs(), mlp(nn.BatchNorm1d(5))
    with mode():
        inside, _ = step(step.init(model, seed=0), (batch[0].clone(), batch[1]))
        inside = inside.clone()
    assert_same(step(inside, batch)[0], run(step, step.init(model, seed=0), [batch] * 2)[0])


def test_a_metric_is_a_mean_over_the_parts_that_report_it(backend):
    def loss_fn(model, x):
        metrics = {"all": x.mean(), "pair": x.mean() * t(1, 2)}
        return sf.Loss(dot(model, x).total, len(x), metrics | ({"long": 7} if len(x) > 1 else {}))

    grads = sf.accumulate(sf.accumulate(sf.grad(loss_fn)))
    step = sf.compile(sf.optimize(grads, optim.sgd(1.0)), backend)
    batch = sf.Microbatches([t(4), sf.Microbatches([t(0, 0), t(8)])])
    _, metrics = step(step.init(weight()), batch)
    assert (metrics["all"], metrics["pair"].tolist(), metrics["long"]) == (3, [3, 6], 7)


def test_integer_weights_are_summed_exactly():
    grads = sf.accumulate(sf.grad(lambda m, n: sf.Loss(m["w"] * 1, n[0])), 3)
    assert grads(grads.init(weight()), torch.tensor([2**24, 1, 2**40])).weight == 2**40 + 2**24 + 1


def test_the_context(backend):
    def loss_fn(model, x, context):
        metrics = {"updates": context.updates, "training": context.training}
        return sf.Loss(dot(model, x).total, len(x), metrics)

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0)), backend)
    state, history = run(step, step.init(weight()), [t(1), t(NAN), t(1), t(1)])
    assert [(m["updates"], m["training"]) for m in history] == [(0, 1), (1, 1), (1, 1), (2, 1)]
    assert sf.evaluate(sf.eval_step(step.grads), state, [t(1)])["training"] == 0
    assert state.training


def test_a_third_parameter_with_a_default_is_the_users():
    grads = sf.grad(lambda model, x, gain=3: model["w"] * gain)
    assert grads(grads.init(weight()), t(1)).mean() == {"w": 3}


def test_a_carry_runs_through_microbatches_and_resets_after_a_bad_loss(backend):
    def loss_fn(model, x, context):
        return sf.Loss(dot(model, x).total, len(x), carry=context.carry * 10 + x.nan_to_num().sum())

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0), microbatches=2), backend, donate=True)
    state, _ = run(step, step.init(weight(), carry=torch.tensor(9.0)), [t(1, 2), t(3)])
    assert state.carry == 9123
    assert step(state, t(NAN, 5))[0].carry == 95


def test_the_default_scale_is_grad_scalers():
    overflows = torch.rand(200) < 0.15
    grads = sf.precision(sf.grad(dot), "fp16", sf.DynamicScale(2**20, growth_interval=4))
    step = sf.skip_nonfinite(sf.optimize(grads, optim.sgd(1.0)))
    state, w = step.init(weight()), torch.zeros((), requires_grad=True)
    scaler, optimizer = (
        torch.amp.GradScaler("cpu", 2**20, growth_interval=4),
        torch.optim.SGD([w], 1),
    )
    for overflow in overflows:
        x = t(torch.inf if overflow else 1)
        state, _ = step(state, x)
        optimizer.zero_grad(), scaler.scale((w * x).sum()).backward()
        scaler.step(optimizer), scaler.update()
        assert (state.scaler.scale, state.params["w"]) == (scaler.get_scale(), w)


def test_evaluate_merges_a_pass_in_eval_mode(backend):
    model, (x, y) = mlp(nn.BatchNorm1d(5), nn.Dropout(0.5)), pairs()
    step = sf.make_step(mse, optim.sgd(0.1), microbatches=2)
    state, _ = step(step.init(model), (x, y))
    before = values(state)
    evaluation = sf.compile(sf.eval_step(step.grads), backend, donate=True)
    result = sf.evaluate(evaluation, state, iter([(x[:1], y[:1]), None, (x[1:], y[1:])]))
    expected = mse(sf.to_module(state).eval(), (x, y)).item()
    assert result == {"loss": pytest.approx(expected), "weight": 6}
    assert [type(value) for value in result.values()] == [float, int]
    assert_same(values(state), before)


def test_evaluate_weighs_a_metric_by_the_parts_that_report_it():
    def loss_fn(model, x):
        return sf.Loss(dot(model, x).total, len(x), {"rare": x[0]} if x[0] else {})

    grads = sf.accumulate(sf.grad(loss_fn), 3)
    result = sf.evaluate(sf.eval_step(grads), grads.init(weight()), [t(6, 0, 0), t(2), t(0)])
    assert result["rare"] == 4


@pytest.mark.parametrize(("batches", "message"), [([], "no batches"), (t(1), r"\[batch\]")])
def test_evaluate_needs_batches(batches, message):
    grads = sf.grad(dot)
    with pytest.raises(sf.BatchError, match=message):
        sf.evaluate(sf.eval_step(grads), grads.init(weight()), batches)
