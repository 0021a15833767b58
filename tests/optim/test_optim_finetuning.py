"""Master weights, torch's schedulers, and the rates of groups."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import stepfn as sf
from stepfn import optim
from support import assert_near, assert_same, mse, on, run, t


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
    step = sf.make_step(linear_loss, optim.master_weights(optim.adamw(2e-4)), clip=1.0)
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


def test_half_weights_without_it_warn():
    with pytest.warns(sf.StepfnWarning, match="master_weights") as warnings:
        sf.make_step(linear_loss, optim.adamw(), clip=1.0).init(half())
    assert len(warnings) == 1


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
