"""What recipes for `torch.optim` use: lists of groups, names, decay masks and decay schedules."""

import re

import pytest
import torch
from torch import nn

import stepfn as sf
from optim_support import Lion, assert_follows, problem
from stepfn import optim
from support import assert_holds, mse, on, run

SGD = optim.sgd(0.1)


def listed(model):
    return [
        {"params": [model.main.weight], "lr": 0.03},
        {"params": []},
        {"params": (p for n, p in model.named_parameters() if "bias" in n), "weight_decay": 0},
        {"params": model.side.weight, "betas": (0.5, 0.9), "name": "side"},
    ]


@on("eager", "blind", "recorded")
@pytest.mark.parametrize("base", [optim.adamw(0.01), optim.from_torch(torch.optim.AdamW, lr=0.01)])
def test_a_list_of_groups_is_torchs(base, backend):
    model, batches = problem()
    optimizer = optim.groups(listed(model), base, model=model)
    state = assert_follows(
        optimizer, lambda own: torch.optim.AdamW(listed(own), 0.01), model, batches, backend
    )
    assert list(state.opt_state) == ["group0", "group2", "side"]


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad"])
def test_an_optimizers_own_groups_are_accepted(name):
    def theirs(model):
        groups = [
            {"params": model.main.parameters(), "lr": 0.03},
            {"params": model.side.parameters()},
        ]
        return getattr(torch.optim, name)(groups, 0.01, weight_decay=0.1)

    model, batches = problem(steps=5)
    ours = optim.groups(theirs(model).param_groups, getattr(optim, name.lower())(), model=model)
    assert_follows(ours, theirs, model, batches, "eager")


def layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))


def first_metrics(optimizer, model):
    step = sf.make_step(mse, optimizer)
    return step(step.init(model), (torch.ones(1, 2), torch.ones(1, 1)))[1]


@pytest.mark.parametrize("lr", [0.5, optim.linear(0.5, 0, 10)])
def test_a_list_may_hold_names_pairs_frozen_parameters_and_the_scales_of_timm(lr):
    model = layers()
    model[0].requires_grad_(False)
    groups = [
        {"params": model[0].parameters(), "lr_scale": 0.1},
        {"params": model[1].named_parameters(), "lr_scale": 0.25, "param_names": ["a", "b"]},
        {"params": ["2.weight", "2.bias"]},
    ]
    metrics = first_metrics(optim.groups(groups, optim.sgd(lr), model=model), model)
    rates = {key: rate.item() for key, rate in metrics.items() if key.startswith("lr/")}
    assert rates == {"lr/group1": 0.125, "lr/group2": 0.5}


@pytest.mark.parametrize(
    ("changes", "base", "message"),
    [
        ({"weight_decy": 0}, SGD, "'weight_decy'"),
        ({"decoupled_weight_decay": True}, optim.adam(), "made for"),
        ({"momentum": -1}, SGD, "momentum"),
        ({"lr": 0.1}, optim.sgd(optim.cosine(1, 9)), "lr_scale"),
        ({}, optim.chain(optim.clip_by_global_norm(1), SGD), "clip goes in front"),
        ({}, None, "needs the optimizer"),
        ({"params": [torch.ones(1)]}, SGD, "model="),
        ({"params": ["0.*"]}, SGD, "'1.weight' is in no group"),
        ({"name": "a/b"}, SGD, "'a/b'"),
    ],
)
def test_a_list_that_would_train_otherwise_than_in_torch_is_refused(changes, base, message):
    model = layers()
    with pytest.raises(sf.ArgumentError, match=re.escape(message)):
        groups = optim.groups([{"params": model.parameters(), **changes}], base, model=model)
        first_metrics(groups, model)


@pytest.mark.parametrize(
    ("groups", "names"),
    [
        ({"0.weight": SGD, ("*.bias", "2.*"): SGD}, ["0.weight", "bias_2"]),
        ({"no decay": ("*.bias", SGD), "[01].*": SGD}, ["no decay", "01"]),
        ({"*.bias": SGD, "bias": ("0.*", SGD)}, ["group0", "bias"]),
        ({("0.weight", "0.bias", "1.weight", "1.bias", "2.weight") * 2: SGD}, ["group0"]),
    ],
)
def test_a_groups_name_is_the_key_of_its_rate_and_its_state(groups, names):
    step, model = sf.make_step(mse, optim.groups(groups, default=SGD)), layers()
    assert list(step.init(model).opt_state) == [*names, "default"]
    rates = [key for key in first_metrics(step.inner.optimizer, model) if key.startswith("lr/")]
    assert rates == [f"lr/{name}" for name in (*names, "default")]


def test_listed_names_do_not_swell_a_checkpoint(tmp_path):
    model = nn.Sequential(*[nn.Linear(1, 1) for _ in range(100)])

    def size(key):
        step = sf.make_step(mse, optim.groups({key: optim.adam()}, default=optim.adamw()))
        sf.save(step.init(model), tmp_path)
        return sum(file.stat().st_size for file in tmp_path.iterdir())

    assert size(tuple(f"{index}.bias" for index in range(100))) < 1.1 * size("*.bias")


TWINS = {
    "sgd": (optim.sgd, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "adam": (optim.adam, torch.optim.Adam, {}),
    "adamw": (optim.adamw, torch.optim.AdamW, {}),
    "adagrad": (optim.adagrad, torch.optim.Adagrad, {}),
    "rmsprop": (optim.rmsprop, torch.optim.RMSprop, {}),
    "adafactor": (optim.adafactor, torch.optim.Adafactor, {}),
    "lion": (optim.lion, Lion, {}),
}


@on("eager", "blind", "recorded")
@pytest.mark.in_turn(3)
@pytest.mark.parametrize("name", TWINS)
def test_weight_decay_takes_a_mask_and_a_schedule(name, backend):
    ours, theirs, options = TWINS[name]
    model, batches = layers().double(), [torch.randn(2, 4, 2).double() for _ in range(4)]
    decay, mask = optim.linear(0.1, 0.9, 4), lambda name: "weight" in name

    def loss_fn(model, batch):
        return (model(batch[0]) - batch[1, :, :1]).square().mean()

    step = sf.make_step(loss_fn, ours(0.01, weight_decay=decay, mask=mask, **options))
    state, _ = run(sf.compile(step, backend, donate=True), step.init(model), batches)
    groups = [{"params": [getattr(x, kind) for x in model]} for kind in ("weight", "bias")]
    optimizer = theirs(groups, 0.01, weight_decay=0, **options)
    for index, batch in enumerate(batches):
        optimizer.param_groups[0]["weight_decay"] = 0.1 + 0.2 * index
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
    assert_holds(state, model, rtol=1e-9, atol=1e-11)


def test_muon_takes_them_too():
    decay = optim.linear(0.5, 0, 4)
    optimizer = optim.muon(0.5, weight_decay=decay, mask=["a"])
    step = sf.make_step(lambda w, x: (w["a"] + w["b"]).sum() * x, optimizer)
    state, _ = step(step.init({name: torch.ones(1, 1) for name in "ab"}), torch.tensor(0.0))
    assert [x.item() for x in state.params.values()] == [0.75, 1]
