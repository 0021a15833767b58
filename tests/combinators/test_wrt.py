"""`wrt`, against a plain loop whose other parameters are frozen."""

import copy

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_near, assert_same, mse, on, plain_loop, run, t, values
from zoo import Net, mlp, pairs


def frozen_but(model, *prefixes):
    model = copy.deepcopy(model)
    for name, param in model.named_parameters():
        param.requires_grad_(name.startswith(prefixes))
    return model


@pytest.mark.parametrize("wrt", [("0.",), ("0.weight", "1.bias", "3.")])
@pytest.mark.parametrize("donate", [False, True])
@on("eager", "blind", "aot_eager", "recorded")
@pytest.mark.in_turn(3)
def test_only_these_are_trained_and_clipped(wrt, donate, backend):
    model, batches = mlp(nn.BatchNorm1d(5)), [pairs() for _ in range(5)]
    step = sf.make_step(mse, optim.adamw(0.01, eps=1e-3), clip=0.1, wrt=[f"{x}*" for x in wrt])
    state, _ = run(sf.compile(step, backend, donate), first := step.init(model), batches)
    expected, _ = plain_loop(
        frozen_but(model, *wrt),
        mse,
        batches,
        lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3),
        clip=0.1,
    )
    assert_holds(state, expected)
    assert list(state.params) == [name for name, _ in model.named_parameters()]
    assert list(state.opt_state[1]["exp_avg"]) == [n for n in state.params if n.startswith(wrt)]
    if not donate:
        assert_holds(first, model)


def test_the_others_cost_no_gradient():
    seen = {}

    def loss_fn(model, batch):
        seen.update({name: p.requires_grad for name, p in model.named_parameters()})
        return mse(model, batch)

    grads, model, batch = sf.accumulate(sf.grad(loss_fn, "2.*"), 2), mlp(), pairs()
    found = grads(grads.init(model), batch)
    assert seen == {"0.weight": False, "2.weight": True, "2.bias": True}
    mse(model, batch).backward()
    assert_near(found.mean(), {"2.weight": model[2].weight.grad, "2.bias": model[2].bias.grad})
    assert found.buffers == {} and list(grads(grads.init(model), None).sums) == list(found.sums)


@on("eager", "aot_eager", "staged")
def test_a_pytree_of_several_dtypes(backend):
    model = {"a": [t(1), t(2).double()], "b": t(3), "c": t(4).double()}

    def loss_fn(model, x):
        return (model["a"][0] * model["a"][1] * model["b"] * model["c"] * x).sum()

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.5), wrt="a.1"), backend, donate=True)
    state, metrics = step(step.init(model), t(1))
    assert_same(state.params, {**model, "a": [t(1), t(-4).double()]})
    assert metrics["grad_norm"] == 12


def test_a_tied_parameter_goes_by_any_of_its_names():
    trunk = nn.Linear(4, 2)
    model = Net(lambda s, x: s.critic(x) + s.actor(x), actor=trunk, critic=nn.Sequential(trunk))
    grads = sf.grad(mse, "critic.*")
    assert list(grads(grads.init(model), pairs()).sums) == ["actor.weight", "actor.bias"]


def test_the_layers_inside_see_only_these():
    def uphill(inner, state, batch):
        slope = inner(state, batch).mean()
        return inner(
            state.replace(params={n: p + slope[n] for n, p in state.params.items()}), batch
        )

    def stack(wrt):
        grads = sf.wrap(sf.clip_per_example(sf.grad(mse, wrt), 0.3), uphill)
        step = sf.optimize(grads, optim.adamw(0.01, mask=["0.weight", "2.weight"]))
        return sf.report_norms(sf.accumulate_calls(step, 2))

    model, batches = mlp(), [pairs() for _ in range(4)]
    step, reference = copy.deepcopy(stack("2.*")), stack(None)
    state, history = run(step, step.init(model), batches)
    expected, wanted = run(reference, reference.init(frozen_but(model, "2.")), batches)
    assert_holds(state, sf.to_module(expected))
    assert_near({name: history[-1][name] for name in wanted[-1]}, wanted[-1])


def test_a_step_can_be_differentiated_through_the_others():
    step = sf.make_step(lambda m, x: (m["a"] * m["b"] * x).sum(), optim.sgd(0.5), wrt="a")
    state = step.init({"a": t(1), "b": t(2)})
    b = t(2).requires_grad_()
    new, _ = step(state.replace(params={"a": t(1), "b": b}), t(3))
    assert torch.autograd.grad(new.params["a"], b)[0] == -1.5


@on("eager", "aot_eager")
def test_each_member_of_a_stack(backend):
    step, batch = sf.make_step(mse, optim.adam(0.01, eps=1e-3), wrt=["0.weight", "2.bias"]), pairs()
    states = [step.init(mlp()) for _ in range(2)]
    mapped, _ = sf.compile(sf.vmap(step), backend)(sf.stack(states), batch)
    for found, state in zip(sf.unstack(mapped), states, strict=True):
        assert_near(found, step(state, batch)[0])


def test_bad_patterns_and_errors_cost_no_state():
    with pytest.raises(sf.ArgumentError, match=r"'head.\*' matches no"):
        sf.make_step(mse, optim.sgd(), wrt="head.*").init(mlp())
    with pytest.raises(sf.ArgumentError, match="wrt"):
        sf.grad(mse, wrt=[])
    step = sf.make_step(lambda model, batch: model[0](batch[0]).mean(), optim.sgd(), wrt="2.*")
    before = values(state := step.init(mlp()))
    with pytest.raises(sf.LossError, match="reaches none"):
        sf.compile(step, "eager", donate=True)(state, pairs())
    assert_same(values(state), before)
    assert repr(sf.grad(mse, "2.*")) == "grad(mse, wrt='2.*')"
