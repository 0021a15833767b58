"""Master weights, torch's schedulers, and the rates of groups."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_leaves

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_near, assert_same, mse, on, plain_loop, run, t


def half(dtype=torch.bfloat16):
    model = nn.ParameterDict({"w": torch.randn(300), "unused": torch.randn(2)}).to(dtype)
    model["full"] = torch.randn(3)
    return model


def linear_loss(model, x):
    """Its gradient is exact in half precision."""
    return sf.Loss((model["w"].float() * x).sum() + model["full"].sum(), 1)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("eager", torch.float16),
        *((name, torch.bfloat16) for name in ("eager", "blind", "inductor")),
    ],
    indirect=["backend"],
)
def test_master_weights_are_the_fp32_optimizers(dtype, backend, tmp_path):
    model, data = half(dtype), [torch.randint(-4, 5, (300,)).float() for _ in range(6)]
    step = sf.make_step(linear_loss, optim.adamw(2e-4), clip=1.0)
    step = sf.compile(step, backend, donate=True)
    state, _ = run(step, step.init(model), [*data[:3], data[0] * torch.nan])
    sf.save(state, tmp_path / "saved")
    state, _ = run(step, sf.load(tmp_path / "saved", step.init(model)), data[3:])

    full = copy.deepcopy(model).float()
    optimizer = torch.optim.AdamW(full.parameters(), 2e-4)
    for x in data:
        optimizer.zero_grad()
        linear_loss(full, x).total.backward()
        nn.utils.clip_grad_norm_(full.parameters(), 1.0)
        optimizer.step()
    master = state.opt_state[1]["master"]
    assert_near(master, dict(full.named_parameters()), atol=2e-6, rtol=0)
    assert_same(state.params, {name: master[name].to(p.dtype) for name, p in model.items()})


def test_the_master_follows_a_weight_that_is_changed():
    step = sf.make_step(torch.mul, optim.master_weights(optim.sgd(0.25)))
    state = step.init(torch.ones((), dtype=torch.bfloat16))
    state, _ = step(state.replace(params=torch.full_like(state.params, 4)), torch.tensor(1.0))
    assert state.params == state.opt_state["master"] == 3.75


def set_to_zero(state):
    return state.replace(params=torch.zeros_like(state.params))


@pytest.mark.parametrize("how", ["replace", "project", "transfer", "load"])
def test_a_weight_that_is_set_stays_what_it_was_set_to(how, tmp_path):
    step = sf.make_step(lambda w, x: (w * x).sum(), optim.sgd(1e-3))
    state, _ = run(step, step.init(torch.full((2,), 100.0).bfloat16()), [torch.ones(2)] * 100)
    assert (state.params == 100).all() and (state.opt_state["master"] < 99.95).all()
    if how == "project":
        state, _ = sf.project(step, torch.zeros_like)(state, torch.zeros(2))
    elif how == "load":
        sf.save(set_to_zero(state), tmp_path)
        state = sf.load(tmp_path, state)
    else:
        state = sf.transfer(set_to_zero(state), state) if how == "transfer" else set_to_zero(state)
    state, _ = step(state, torch.zeros(2))
    assert not state.params.any() and not state.opt_state["master"].any()


def test_small_updates_of_two_optimizers_add_up():
    part = sf.make_step(torch.mul, optim.sgd(2**-10))
    step = sf.sequence(first=part, second=sf.make_step(torch.mul, optim.sgd(2**-12)))
    state, _ = run(step, step.init(torch.ones(()).bfloat16()), [torch.tensor(1.0)] * 128)
    assert state.params == 1 - 128 * (2**-10 + 2**-12)


class Momentum:
    """Its state has the dtype of the weights."""

    def init(self, params):
        return {name: torch.zeros_like(param) for name, param in params.items()}

    def update(self, grads, opt_state, params, count):
        velocity = {name: 0.5 * opt_state[name] + grad for name, grad in grads.items()}
        return {name: -(2**-12) * x for name, x in velocity.items()}, velocity


FOR_HALVES = {
    "adamw": lambda: optim.adamw(2e-4),
    "groups": lambda: optim.groups({"w": optim.adam(2e-4)}, default=optim.sgd(2e-4, 0.9)),
    "no state": lambda: optim.sgd(2e-4),
    "from_torch": lambda: optim.from_torch(torch.optim.NAdam, lr=2e-4),
    "a user's": Momentum,
}


@pytest.mark.parametrize("name", FOR_HALVES)
def test_half_weights_move_as_far_as_full_ones_by_default(name):
    model, data = half(), [torch.ones(300)] * 40
    step = sf.make_step(linear_loss, FOR_HALVES[name](), clip=100.0)
    full, _ = run(step, step.init(copy.deepcopy(model).float()), data)
    state, _ = run(step, step.init(model), data)
    assert_same(state.params["w"], full.params["w"].bfloat16())


def test_without_masters_the_numbers_are_torchs():
    model, data = half(), [torch.ones(300)] * 40
    step = sf.make_step(linear_loss, optim.sgd(2**-12), master_weights=False)
    expected, _ = plain_loop(model, linear_loss, data, lambda p: torch.optim.SGD(p, 2**-12))
    assert_holds(run(step, step.init(model), data)[0], expected)


@pytest.mark.parametrize("name", FOR_HALVES)
def test_a_checkpoint_without_masters_opens_whole(name, tmp_path):
    model = half()
    old = sf.make_step(linear_loss, FOR_HALVES[name](), master_weights=False)
    saved, _ = run(old, old.init(model), [torch.ones(300)] * 2)
    sf.save(saved, tmp_path)
    like = sf.make_step(linear_loss, FOR_HALVES[name](), clip=1.0).init(model)
    state = sf.load(tmp_path, like)
    kept = list(state.opt_state[1].values()) if name == "groups" else [state.opt_state[1]]
    masters = {name: x for own in kept for name, x in own["master"].items()}
    assert_same(masters, {name: param.float() for name, param in saved.params.items()})
    found, wanted = tree_leaves([own["inner"] for own in kept]), tree_leaves(saved.opt_state)
    assert_same([x.double() for x in found], [x.double() for x in wanted])


def transformers_cosine(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 2, 8)


def in_phases(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    return lr_scheduler.SequentialLR(optimizer, phases, [3])


def one_cycle(optimizer, cycle_momentum=False):
    return lr_scheduler.OneCycleLR(optimizer, 0.5, 8, cycle_momentum=cycle_momentum)


@pytest.mark.parametrize("make", [transformers_cosine, in_phases, one_cycle])
@on("eager", "recorded")
def test_a_torch_scheduler_gives_its_rates(make, backend):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, expected = make(optimizer), []
    with pytest.raises(sf.ArgumentError, match=r"lr=optim\.from_scheduler\(scheduler, updates="):
        optim.sgd(scheduler)
    step = sf.make_step(torch.mul, optim.sgd(optim.from_scheduler(scheduler, 7)))
    _, history = run(sf.compile(step, backend), step.init(t(1)), [t(1)] * 7)
    for _ in range(7):
        expected.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    assert [m["lr"].item() for m in history] == expected
    with pytest.raises(sf.ArgumentError, match="stepped already"):
        optim.from_scheduler(scheduler, 7)


def test_schedulers_that_a_schedule_cannot_follow():
    groups = [{"params": [torch.zeros(1)], "lr": lr} for lr in (0.1, 0.2)]
    scheduler = lr_scheduler.StepLR(optimizer := torch.optim.SGD(groups, momentum=0.9), 1, 0.5)
    assert optim.from_scheduler(scheduler, 3, group=1)(torch.tensor(1)) == 0.1
    for refused, message in [
        (scheduler, "group="),
        (lr_scheduler.ReduceLROnPlateau(optimizer), "lr_patience"),
        (one_cycle(torch.optim.Adam([torch.zeros(1)]), True), "cycle_momentum=False"),
    ]:
        with pytest.raises(sf.ArgumentError, match=message):
            optim.from_scheduler(refused, 3)


@on("eager", "recorded")
def test_the_rate_of_each_group_is_logged(backend):
    rates = optim.groups({"bias": optim.sgd(optim.linear(1.0, 0.0, 4))}, default=optim.adamw(0.125))
    step = sf.compile(sf.make_step(mse, rates, clip=1.0), backend)
    data, state = [(torch.ones(1, 2), torch.ones(1, 1))], step.init(nn.Linear(2, 1))
    _, history = sf.fit(step, state, data, max_updates=4, log_every=2, progress=False)
    assert [(x["lr/bias"], x["lr/default"]) for x in history] == [(0.75, 0.125), (0.25, 0.125)]


def test_two_parts_that_share_a_weight_lose_no_update():
    parts = {
        str(lr): sf.make_step(torch.mul, optim.master_weights(optim.sgd(lr))) for lr in (1e-3, 3e-4)
    }
    step = sf.sequence(**parts)
    state, _ = run(step, step.init(torch.ones((), dtype=torch.bfloat16)), [torch.ones(())] * 200)
    assert state.params.item() == pytest.approx(1 - 200 * 1.3e-3, abs=2**-8)


def test_a_chained_scheduler_that_has_stepped_is_refused():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(optimizer, 0.5)])
    assert optim.from_scheduler(scheduler, 3)(torch.tensor(2)) == 0.25
    optimizer.step(), scheduler.step()
    with pytest.raises(sf.ArgumentError, match="stepped already"):
        optim.from_scheduler(scheduler, 3)


def test_a_checkpoint_in_which_only_one_part_has_masters_opens(tmp_path):
    def game(default):
        optimizers = {
            "first": optim.master_weights(optim.sgd(0.25)),
            "second": optim.sgd(0.25, 0.5),
        }
        parts = {
            n: sf.make_step(torch.mul, x, master_weights=default) for n, x in optimizers.items()
        }
        return sf.sequence(**parts)

    first = torch.ones(()).bfloat16()
    sf.save(game(False)(game(False).init(first), torch.tensor(1.0))[0], tmp_path)
    opt_state = sf.load(tmp_path, game(True).init(first)).opt_state
    assert (opt_state["first"]["master"], opt_state["second"]["master"]) == (0.75, 0.5)


@on("eager", "blind")
def test_adams_master_follows_a_weight_that_was_set_unless_the_step_is_skipped(backend):
    step = sf.compile(sf.make_step(lambda w, x: (w * x).sum(), optim.adam(0.5)), backend)
    state = step.init(torch.ones(2, dtype=torch.bfloat16))
    state = state.replace(params=torch.full((2,), 8, dtype=torch.bfloat16))
    skipped, _ = step(state, torch.tensor([torch.nan]))
    assert_same((skipped.params, skipped.opt_state), (state.params, state.opt_state))
    assert step(state, torch.ones(1))[0].params.tolist() == [7.5, 7.5]
