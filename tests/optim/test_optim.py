"""Optimizers and schedules against `torch.optim`."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils._pytree import tree_map

import stepfn as sf
import strategies
from stepfn import optim
from stepfn.optim import _in_place
from support import (
    assert_holds,
    assert_near,
    assert_same,
    dot,
    graphs_compiled,
    mse,
    on,
    plain_loop,
    run,
    running_on,
    t,
    values,
)
from zoo import ZOO, Net

SGD, ADAM, ADAMW = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW
TABLE = [
    (optim.sgd, SGD, {}),
    (optim.sgd, SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    (optim.sgd, SGD, {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    (optim.sgd, SGD, {"lr": 0.001, "momentum": 0.5, "dampening": 0.3, "maximize": True}),
    (optim.adam, ADAM, {}),
    (optim.adam, ADAM, {"lr": 0.01, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    (optim.adam, ADAM, {"lr": 0.01, "amsgrad": True, "maximize": True, "eps": 0.0}),
    (optim.adamw, ADAMW, {}),
    (optim.adamw, ADAMW, {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.3, "amsgrad": True}),
]
each_optimizer = pytest.mark.parametrize(("ours", "theirs", "options"), TABLE)


def problem(dtype=torch.float64, steps=100):
    """One layer sits out the first steps and some later ones, so its own step count matters."""

    def loss_fn(model, batch):
        x, y, side = batch
        return mse(model.main, (x, y)) + (mse(model.side, (x, y)) if side else 0)

    model = Net(None, main=nn.Linear(3, 2), side=nn.Linear(3, 2)).to(dtype)
    data = [torch.randn(steps, 4, width, dtype=dtype) for width in (3, 2)]
    return model, loss_fn, [(x, y, n % 3 == 2) for n, (x, y) in enumerate(zip(*data, strict=True))]


@each_optimizer
@pytest.mark.in_turn(2)
@pytest.mark.slow
def test_100_steps_match_torch(ours, theirs, options, backend):
    model, loss_fn, batches = problem()
    step = sf.compile(sf.make_step(loss_fn, ours(**options), clip=1.0), backend, donate=True)
    state, _ = run(step, step.init(model), batches)
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: theirs(p, **options), clip=1.0)
    assert_holds(state, expected, rtol=1e-10, atol=1e-12)


@on("eager", seldom=["inductor"])
def test_100_steps_match_torch_in_fp32(backend):
    model, loss_fn, batches = problem(torch.float32)
    step = sf.compile(sf.make_step(loss_fn, optim.adamw(0.01), clip=1.0), backend, donate=True)
    state, _ = run(step, step.init(model), batches)
    assert_holds(state, plain_loop(model, loss_fn, batches, lambda p: ADAMW(p, 0.01), clip=1.0)[0])


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_an_optimizer_works_alone_on_plain_trees(ours, theirs, options, dtype):
    optimizer, params = ours(**options), [torch.randn(3, dtype=dtype), torch.randn((), dtype=dtype)]
    twins = [p.clone().requires_grad_() for p in params]
    opt_state, reference = optimizer.init(params), theirs(twins, **options)
    for count in range(10):
        grads = [torch.randn_like(p) for p in params]
        before = values((grads, opt_state, params))
        updates, new_state = optimizer.update(grads, opt_state, params, torch.tensor(count))
        assert_same(values((grads, opt_state, params)), before)
        params, opt_state = tree_map(torch.add, params, updates), new_state
        for twin, grad in zip(twins, grads, strict=True):
            twin.grad = grad
        reference.step()
    assert_near(params, twins)


def test_complex_parameters_train():
    model, batches = nn.Linear(2, 1, dtype=torch.cfloat), list(torch.randn(5, 4, 2) * (1 + 2j))

    def loss_fn(model, x):
        return model(x).abs().mean()

    step = sf.make_step(loss_fn, optim.adamw(0.1), clip=0.5)
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: ADAMW(p, 0.1), clip=0.5)
    assert_holds(run(step, step.init(model), batches)[0], expected)


@pytest.mark.parametrize("mask", [lambda name: "bias" not in name, ["main.weight", "side.weight"]])
@pytest.mark.parametrize(("ours", "theirs"), [(optim.adam, ADAM), (optim.adamw, ADAMW)])
def test_the_decay_mask_is_torchs_parameter_groups(ours, theirs, mask):
    def grouped(params):
        exempt = {"params": [p for p in params if p.ndim == 1], "weight_decay": 0}
        return theirs([{"params": [p for p in params if p.ndim > 1]}, exempt], 0.01, weight_decay=1)

    model, loss_fn, batches = problem()
    step = sf.make_step(loss_fn, ours(0.01, weight_decay=1, mask=mask))
    expected, _ = plain_loop(model, loss_fn, batches, grouped)
    assert_holds(run(step, step.init(model), batches)[0], expected)


def test_a_mask_with_an_unknown_name_is_refused():
    with pytest.raises(sf.ArgumentError, match="'wieght'"):
        sf.make_step(mse, optim.adamw(mask=["wieght"])).init(nn.Linear(1, 1))


def warm_then_cosine(optimizer):
    parts = schedulers.LinearLR(optimizer, 0.1, 1, 9), schedulers.CosineAnnealingLR(optimizer, 90)
    return schedulers.SequentialLR(optimizer, parts, [10])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.linear(0.5, 0.1, 60), lambda o: schedulers.LinearLR(o, 1, 0.2, 60)),
        (optim.cosine(0.5, 100, end=0.01), lambda o: schedulers.CosineAnnealingLR(o, 100, 0.01)),
        (optim.step_decay(0.5, 30, gamma=0.3), lambda o: schedulers.StepLR(o, 30, 0.3)),
        (optim.warmup(0.5, 20), lambda o: schedulers.LinearLR(o, 1 / 20, 1, 19)),
        (optim.warmup(optim.cosine(0.5, 90), 10), warm_then_cosine),
    ],
)
def test_schedules_match_torch(ours, theirs):
    optimizer, rates = SGD([torch.zeros(1)], 0.5), []
    scheduler = theirs(optimizer)
    for _ in range(100):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step(), scheduler.step()
    step = sf.make_step(dot, optim.sgd(ours))
    state, history = run(step, step.init({"w": torch.zeros((), dtype=torch.float64)}), [t(1)] * 100)
    assert [m["lr"].item() for m in history] == pytest.approx(rates, rel=1e-9)
    assert state.params["w"].item() == pytest.approx(-sum(rates))


def test_cosine_stays_at_its_end():
    assert optim.cosine(1.0, 10, end=0.25)(torch.tensor(17)) == 0.25


class Trace:
    """A user's own momentum, with a count of its own beside the part per parameter."""

    def init(self, params):
        return {"trace": tree_map(torch.zeros_like, params), "calls": torch.tensor(0)}

    def update(self, grads, opt_state, params, count):
        trace = tree_map(lambda m, g: 0.9 * m + g, opt_state["trace"], grads)
        return trace, {"trace": trace, "calls": opt_state["calls"] + 1}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.in_turn(2)
def test_a_users_own_transform(backend, donate):
    model, loss_fn, batches = problem(steps=12)
    stateless = SimpleNamespace(init=lambda params: None, update=lambda g, s, p, n: (g, None))
    optimizer = optim.chain(stateless, Trace(), optim.sgd(0.05))
    step = sf.compile(sf.make_step(loss_fn, optimizer), backend, donate=donate)
    state, _ = run(step, step.init(model), [*batches, None])
    assert_holds(state, plain_loop(model, loss_fn, batches, lambda p: SGD(p, 0.05, 0.9))[0])
    assert state.opt_state[1]["calls"] == 12


def test_a_transform_that_remembers_the_parameters_survives_donation(backend):
    def update(grads, _, params, count):
        return tree_map(torch.neg, grads), params

    step = sf.optimize(sf.grad(dot), SimpleNamespace(init=lambda params: params, update=update))
    step = sf.compile(step, backend, donate=True)
    state, _ = run(step, step.init({"w": torch.tensor(5.0)}), [t(1), t(2)])
    assert (state.opt_state["w"], state.params["w"]) == (4, 2)


def test_a_transform_that_changes_its_state_is_refused():
    growing = SimpleNamespace(init=lambda p: {}, update=lambda g, s, p, n: (g, {"new": n}))
    step = sf.optimize(sf.grad(dot), growing)
    with pytest.raises(sf.ArgumentError, match=r"opt_state\['new'\] is not expected"):
        step(step.init({"w": t(0)}), t(1))


def test_the_norm_of_a_large_gradient_keeps_its_digits():
    step = sf.make_step(lambda w, x: (w * x).sum(), optim.sgd(0.0))
    _, metrics = step(step.init(torch.zeros(9_000_000)), t(0.1))
    assert metrics["grad_norm"].item() == pytest.approx(300, rel=1e-4)


def test_the_rate_multiplier_changes_with_no_recompilation(backend):
    model, loss_fn, batches = problem(steps=9)
    step = sf.compile(sf.make_step(loss_fn, optim.adamw(0.1), clip=1.0), backend, donate=True)
    state, reference = step.init(model), ADAMW(model.parameters())
    for index, batch in enumerate(batches):
        graphs = graphs_compiled()
        state, metrics = step(state.with_lr_scale(0.5**index) if index else state, batch)
        assert index < 3 or graphs_compiled() == graphs
        assert metrics["lr"] == 0.1 * 0.5**index
        reference.param_groups[0]["lr"] = 0.1 * 0.5**index
        reference.zero_grad(), loss_fn(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0), reference.step()
    assert_holds(state, model)


def test_a_multiplier_that_would_miss_some_parameters_is_refused():
    step = sf.make_step(mse, optim.groups({"bias": Trace()}, default=optim.sgd()))
    with pytest.raises(sf.StateError, match="lacks a learning rate"):
        step(step.init(nn.Linear(1, 1)).with_lr_scale(0.5), (t(1), t(1)))


def frozen_and_tied():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))).double()
    model[0].requires_grad_(False)
    model[3].weight = model[1].weight
    return model


@pytest.mark.parametrize(
    "around",
    [
        lambda adamw: adamw,
        lambda adamw: optim.chain(optim.clip_by_value(1e9), optim.groups({"2.*": adamw}, adamw)),
    ],
)
def test_a_mask_may_name_any_parameter_of_the_model(around):
    def build(*mask):
        return sf.make_step(mse, around(optim.adamw(0.1, weight_decay=1, mask=mask)))

    model, batch = frozen_and_tied(), tuple(torch.randn(2, 5, 2).double())
    step = build("0.weight", "1.weight", "2.weight", "3.weight")
    state, _ = step(step.init(model), batch)
    with pytest.raises(sf.ArgumentError, match=r"'2\.wieght'"):
        build("2.wieght").init(model)
    with pytest.raises(sf.ArgumentError, match=r"'2\.wieght'"):
        build("2.wieght")(state, batch)
    by_second_name = build("0.weight", "2.weight", "3.weight")
    assert_same(by_second_name(by_second_name.init(model), batch)[0].params, state.params)

    weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": weights, "weight_decay": 1}, {"params": biases, "weight_decay": 0}]
    mse(model, batch).backward()
    torch.optim.AdamW(groups, 0.1).step()
    torch.testing.assert_close(sf.to_module(state).state_dict(), model.state_dict())


def test_outside_a_step_a_mask_is_held_against_all_the_params():
    params = {"a": torch.ones(1), "b": torch.ones(1)}
    optim.groups({"a": optim.adamw(mask=["a", "b"])}, optim.sgd()).init(params)
    with pytest.raises(sf.ArgumentError, match="'c'"):
        optim.chain(optim.adamw(mask=["c"])).init(params)


@pytest.mark.parametrize("name", ["nesterov", "adamw", "adagrad", "rmsprop", "lion"])
@pytest.mark.parametrize("donate", [False, True])
def test_a_large_update_goes_in_slices_with_the_same_numbers(name, donate, monkeypatch):
    monkeypatch.setattr("stepfn.optim._in_place._LEAST_BYTES", (1024, 1024))
    monkeypatch.setattr("stepfn.execution.executor.STREAMED_BYTES", 0)
    ours, theirs, options = strategies.OPTIMIZERS[name]
    model, loss_fn, make_batch = ZOO["frozen_and_unused"]()
    batches = [make_batch() for _ in range(3)]
    spoilt = batches[0][0] * torch.nan, batches[0][1]
    with running_on("blind"):
        step = sf.make_step(loss_fn, ours(**options), clip=0.1, microbatches=2)
        step = sf.compile(step, "eager", donate)
        state, _ = run(step, step.init(model), [batches[0], spoilt, *batches[1:]])
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: theirs(p, **options), clip=0.1)
    assert_holds(state, expected)


BRANCHING = {
    "adamw": lambda: (optim.adamw(0.1), lambda p: ADAMW(p, 0.1)),
    "adam": lambda: (
        optim.adam(0.1, weight_decay=0.5, amsgrad=True, maximize=True),
        lambda p: ADAM(p, 0.1, weight_decay=0.5, amsgrad=True, maximize=True),
    ),
    "masked": lambda: (
        optim.adamw(0.1, weight_decay=0.5, mask=["0.weight"]),
        lambda p: ADAMW(
            [{"params": p[:1], "weight_decay": 0.5}, {"params": p[1:]}], 0.1, weight_decay=0
        ),
    ),
    "groups": lambda: (
        optim.groups({"0.*": optim.adamw(0.3)}, optim.adamw(0.1)),
        lambda p: ADAMW([{"params": p[:2], "lr": 0.3}, {"params": p[2:]}], 0.1),
    ),
}


@pytest.mark.parametrize("name", BRANCHING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_device_adams_kernel_moves_just_the_parameters_that_have_counted(name, dtype):
    """Each microbatch takes one branch, and one with a weight of zero uses nothing."""

    def loss_fn(model, batch):
        branch, weight = batch
        return sf.Loss(weight * sum(p.float().sum() for p in model[branch].parameters()), weight)

    model = nn.ModuleList(nn.Linear(300, 2) for _ in range(4)).to(dtype)
    steps = [[(0, 1), (1, 2)], [(1, 1), (2, 0)], [(0, torch.nan)], [(0, 0)], [(2, 1), (0, 3)]]
    ours, theirs = BRANCHING[name]()
    with running_on("blind"), mock.patch.object(_in_place, "_by_slices", None):
        step = sf.make_step(loss_fn, ours)
        batches = [sf.Microbatches([(i, torch.tensor(w * 1.0)) for i, w in x]) for x in steps]
        state, _ = run(step, step.init(model), batches)

    def plain(model, parts):
        return sum(loss_fn(model, x).total for x in parts if x[1]) / sum(x[1] for x in parts)

    expected, _ = plain_loop(model.float(), plain, [steps[i] for i in (0, 1, 4)], theirs)
    assert_holds(state, expected.to(dtype))
