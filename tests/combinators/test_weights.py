"""What happens to the weights after an update: pruning, projection and averaging."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune
from torch.optim import swa_utils

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_near, assert_same, dot, mse, on, run, t, weight
from zoo import mlp, pairs

EVERYWHERE = on("eager", "blind", "aot_eager", "recorded")
STEP = sf.make_step(dot, optim.sgd(1.0))


@EVERYWHERE
@pytest.mark.parametrize("scope", ["tensor", "global"])
def test_pruning_matches_torch(backend, scope):
    model, batches = mlp(nn.Tanh()), [pairs() for _ in range(5)]
    step = sf.prune(sf.make_step(mse, optim.sgd(0.1)), 0.4, scope=scope, start=2, every=99)
    step = sf.compile(step, backend, donate=True)
    state, _ = run(step, step.init(model), batches)

    layers, optimizer = [model[0], model[-1]], torch.optim.SGD(model.parameters(), 0.1)
    for done, batch in enumerate(batches, 1):
        optimizer.zero_grad(), mse(model, batch).backward(), optimizer.step()
        for group in [] if done != 2 else [layers] if scope == "global" else zip(layers):
            named = [(layer, "weight") for layer in group]
            torch_prune.global_unstructured(named, torch_prune.L1Unstructured, amount=0.4)
    assert_same(state.extras["masks"]["0.weight"], model[0].weight_mask.bool())
    for layer in layers:
        torch_prune.remove(layer, "weight")
    assert_holds(state, model)


@pytest.mark.parametrize(("cumulative", "expected"), [(True, [0, 2, 3]), (False, [9, 0, 3])])
def test_a_pruned_weight_returns_only_if_masks_are_not_cumulative(cumulative, expected):
    step = sf.prune(STEP, 1 / 3, params="w", cumulative=cumulative)
    state, _ = run(step, step.init({"w": t(1, 2, 3)}), [t(0, 0, 0)[None], t(-9, 0, 0)[None]])
    assert state.params["w"].tolist() == expected


def test_a_skip_prunes_nothing_and_sparsity_follows_its_schedule():
    step = sf.prune(STEP, optim.linear(0.25, 0.75, 2), params="*")
    state, zeros = step.init({"w": t(4, 3, 2, 1)}), []
    for batch in (t(torch.nan), t(0), None, t(0), t(0), t(0)):
        state, _ = step(state, batch)
        zeros.append(int((state.params["w"] == 0).sum()))
    assert zeros == [0, 1, 1, 2, 3, 3]


@EVERYWHERE
def test_a_projection_follows_each_applied_update(backend):
    step = sf.project(STEP, lambda params: {"w": params["w"].clamp_(-3, 3)})
    step = sf.compile(step, backend, donate=True)
    state, seen = step.init(weight(9.0)), []
    for x in (torch.nan, 1, 2, 5, -1):
        state, _ = step(state, t(x))
        seen.append(state.params["w"].item())
    assert seen == [9, 3, 1, -3, -2]


@on("eager", "blind", "aot_eager", "recorded", seldom=["inductor"])
def test_the_average_matches_torch_and_is_evaluated_and_exported(backend):
    model, batches = mlp(nn.Tanh()), [pairs() for _ in range(5)]
    plain = sf.ema(sf.make_step(mse, optim.sgd(0.1)), 0.8)
    step = sf.compile(plain, backend, donate=True)
    bad = batches[0][0] / 0, batches[0][1]
    state, _ = run(step, step.init(model), [*batches[:4], bad, batches[4]])

    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    average.update_parameters(model)
    for batch in batches:
        optimizer.zero_grad(), mse(model, batch).backward(), optimizer.step()
        average.update_parameters(model)
    assert_near(state.extras["ema"], dict(average.module.named_parameters()))
    assert_near(sf.to_module(sf.averaged(state)).state_dict(), average.module.state_dict())
    loss = sf.evaluate(sf.eval_step(step.grads), sf.averaged(state), batches[:1])["loss"]
    assert loss == pytest.approx(mse(average, batches[0]).item())
    assert_holds(state, model)


def test_an_averaged_state_is_pruned_and_outlives_a_donation():
    step = sf.ema(sf.prune(sf.make_step(dot, optim.adam()), 0.5, params="w"), 0.9)
    step = sf.compile(step, "eager", donate=True)
    state, _ = step(step.init({"w": t(1, 2)}), t(0))
    average = sf.averaged(state)
    step(state, t(1))
    assert sf.to_module(average)["w"].tolist() == [0, 2]


def test_a_projections_draws_are_the_states():
    step = sf.project(STEP, lambda params: {"w": torch.rand(())})
    first = step(step.init(weight(), seed=0), t(1))[0]
    torch.rand(1)
    assert_same(step(step.init(weight(), seed=0), t(1))[0], first)


@pytest.mark.filterwarnings("ignore:Some trained parameters are")
def test_the_average_of_half_precision_weights_is_wide():
    step = sf.ema(STEP, 0.999)
    state, _ = step(step.init({"w": torch.ones((), dtype=torch.bfloat16)}), t(-1))
    assert state.extras["ema"]["w"].item() == pytest.approx(1.001)
    assert sf.averaged(state).params["w"].dtype == torch.bfloat16


def test_slots_survive_a_round_trip_through_plain_trees():
    step = sf.accumulate_calls(sf.ema(sf.prune(sf.make_step(mse, optim.sgd(0.1)), 0.5), 0.5), 2)
    batches = [pairs() for _ in range(3)]
    state, _ = run(step, step.init(mlp()), batches)
    plain = copy.deepcopy(state).replace(extras=state.extras)
    assert_same(run(step, plain, batches), run(step, state, batches))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sf.prune(STEP, 1.5), "sparsity must be"),
        (lambda: sf.prune(STEP, 0.5, scope="layer"), "'tensor' or 'global'"),
        (lambda: sf.prune(STEP, 0.5, params="v*").init(weight()), r"'v\*' matches no"),
        (lambda: sf.prune(STEP, 0.5).init(weight()), "Name those to prune"),
        (lambda: sf.ema(STEP, 1), "decay must be"),
        (lambda: (s := sf.ema(STEP, lambda n: 2))(s.init(weight()), t(1)), "decay"),
        (lambda: sf.ema(sf.eval_step(STEP.grads), 0.9), "makes no update"),
        (lambda: sf.ema(sf.compile(STEP), 0.9), r"compile\(ema\(step\)\)"),
        (lambda: sf.averaged(STEP.init(weight())), r"extras\['ema'\] is missing"),
        (lambda: sf.project(STEP, lambda p: {})(STEP.init(weight()), t(1)), r"\['w'\] is missing"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(sf.StepfnError, match=message):
        build()


def test_a_decay_schedule_may_reach_one():
    step = sf.ema(sf.make_step(dot, optim.sgd(1.0)), optim.linear(0.5, 1.0, updates=2))
    state, _ = run(step, step.init(weight()), [t(1)] * 4)
    assert (state.params["w"], state.extras["ema"]["w"]) == (-4, 0.75 * -0.5 + 0.25 * -2)


def with_statistics():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return model


@on("eager", "blind", "aot_eager", "recorded")
def test_ema_averages_buffers_as_torch_does(backend):
    model, batches = with_statistics(), torch.randn(4, 2, 5, 3)
    step = sf.ema(sf.make_step(mse, optim.sgd(0.1)), 0.75, "slow", buffers=True)
    step, state = sf.compile(step, backend), step.init(model)
    expected = {name: x.clone() for name, x in model.state_dict().items() if name != "mask"}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        state, _ = step(state, batch)
        state, _ = step(state, batch * torch.nan)  # which is skipped
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        for name, x in expected.items():
            new = model.state_dict()[name]
            x.copy_(0.75 * x + 0.25 * new if x.is_floating_point() else new)
    found = sf.to_module(sf.averaged(state, "slow")).state_dict()
    torch.testing.assert_close(dict(found), {**expected, "mask": model.mask})


def test_a_new_average_of_buffers_starts_from_those_of_the_old_state():
    step = sf.make_step(mse, optim.sgd(0.1))
    state, _ = step(step.init(model := with_statistics()), torch.randn(2, 5, 3))
    new = sf.transfer(state, like=sf.ema(step, 0.5, buffers=True).init(model))
    torch.testing.assert_close(sf.averaged(new).buffers, state.buffers)
