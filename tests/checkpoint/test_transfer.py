"""`transfer`, against plain optimizers that get a new parameter group."""

import copy
import itertools

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_near, assert_same, dot, mse, run, t, weight


def network(outputs=2):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, outputs))


def batches(count):
    return [(torch.randn(6, 3), torch.randn(6, 2)) for _ in range(count)]


def train(model, optimizer, data):
    for batch in data:
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()


def adamw():
    return optim.adamw(0.05, eps=1e-3)


@pytest.mark.parametrize(
    "later",
    [
        adamw,
        lambda: optim.chain(optim.clip_by_global_norm(1e9), adamw()),
        lambda: optim.groups({"0.*": adamw()}, default=adamw()),
        lambda: optim.master_weights(adamw()),
    ],
)
def test_unfreezing(later):
    model, data = network(), batches(4)
    model[0].requires_grad_(False)
    step, plain = sf.make_step(mse, adamw()), copy.deepcopy(model)
    old, _ = run(step, step.init(model, seed=3), data[:2])
    step = sf.make_step(mse, later())
    like = step.init(network())
    untouched = like.clone()
    state = sf.transfer(old, like=like)
    assert_same((state.counters, state.rng, like), (old.counters, old.rng, untouched))
    state, _ = run(sf.compile(step, "eager", donate=True), state, data[2:])

    optimizer = torch.optim.AdamW(plain[1:].parameters(), 0.05, eps=1e-3)
    train(plain, optimizer, data[:2])
    optimizer.add_param_group({"params": plain[0].requires_grad_(True).parameters()})
    train(plain, optimizer, data[2:])
    assert_holds(state, plain)
    assert old.counters.updates == 2 and old.params["3.bias"].isfinite().all()


def test_a_layer_that_is_frozen_after_training_is_still_saved(tmp_path):
    model, step = network(), sf.make_step(mse, adamw())
    old, _ = run(step, step.init(model), batches(2))
    model[0].requires_grad_(False)
    like, before = step.init(model, share_frozen=True), model[0].weight.clone()
    state = sf.transfer(old, like)
    assert torch.equal(state.buffers["0.weight"], old.params["0.weight"])
    assert torch.equal(model[0].weight, before)
    for _ in range(2):
        sf.save(state, tmp_path / "saved", frozen=False)
        assert_same(loaded := sf.load(tmp_path / "saved", like), state)
        state = loaded


def test_a_new_head_and_lost_slots_are_named():
    step = sf.ema(sf.make_step(mse, adamw()), 0.9)
    guarded = sf.skip_spikes(step, sigmas=6)
    old, _ = run(guarded, guarded.init(network()), batches(2))
    like = step.init(network(outputs=5))
    with pytest.warns(sf.StepfnWarning, match=r"the weights '3.weight', '3.bias'.*spike"):
        state = sf.transfer(old.with_lr_scale(0.5), like)
    for name, source in [("0.weight", old), ("3.weight", like)]:
        assert_same(state.params[name], source.params[name])
        assert_same(state.opt_state["exp_avg"][name], source.opt_state["exp_avg"][name])
    assert_same(sf.averaged(state).params["0.weight"], sf.averaged(old).params["0.weight"])
    assert step(state, (torch.randn(6, 3), torch.randn(6, 5)))[1]["lr"] == 0.025


def test_another_optimizer_starts_afresh():
    step, other = sf.make_step(mse, optim.lion()), sf.make_step(mse, adamw())
    old, _ = run(step, step.init(network()), batches(2))
    with pytest.warns(sf.StepfnWarning, match="the optimizer state of '0.weight'"):
        state = sf.transfer(old, like := other.init(network()))
    assert_same((state.params, state.opt_state), (old.params, like.opt_state))


@pytest.mark.parametrize(
    "make",
    [
        lambda: sf.sequence(a=sf.make_step(mse, adamw()), b=sf.make_step(mse, adamw(), wrt="3.*")),
        lambda: sf.make_step(mse, optim.from_torch(torch.optim.NAdam)),
        lambda: sf.make_step(mse, optim.lbfgs(max_iter=2)),
        lambda: sf.make_step(mse, optim.adafactor(), precision="fp16"),
        lambda: sf.accumulate_calls(sf.make_step(mse, optim.sgd(0.1, momentum=0.9)), 2),
    ],
)
def test_to_the_same_step_nothing_is_lost(make):
    old, _ = run(step := make(), step.init(network()), batches(3))
    assert_same(sf.transfer(old, step.init(network(), seed=1)), old)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda p: torch.optim.AdamW(p, 0.05, eps=1e-3), adamw),
        (lambda p: torch.optim.SGD(p, 0.1, 0.9, 0.3), lambda: optim.sgd(0.1, 0.9, 0.3)),
        (lambda p: torch.optim.RMSprop(p, eps=1e-3), lambda: optim.rmsprop(eps=1e-3)),
        (
            lambda p: torch.optim.Adafactor(p, eps=(1e-3, 1e-3)),
            lambda: optim.adafactor(eps=(1e-3, 1e-3)),
        ),
        (lambda p: torch.optim.Adagrad(p, eps=1e-3), lambda: optim.adagrad(eps=1e-3)),
        (
            lambda p: torch.optim.NAdam(p, eps=1e-3),
            lambda: optim.from_torch(torch.optim.NAdam, eps=1e-3),
        ),
    ],
)
def test_going_on_from_a_torch_optimizer(theirs, ours):
    model, data, step = network(), batches(4), sf.make_step(mse, ours())
    train(model, optimizer := theirs(model.parameters()), data[:2])
    state, _ = run(step, sf.transfer(optimizer, like=step.init(model)), data[2:])
    train(model, optimizer, data[2:])
    assert_holds(state, model)
    if "step" in optimizer.state[model[0].weight]:
        assert_near(state.counters.updates, torch.tensor(4))


def test_what_has_nothing_in_common_is_refused():
    step = sf.make_step(mse, adamw())
    like = step.init(network())
    with pytest.raises(sf.ArgumentError, match="no weight in common"):
        sf.transfer(step.init(nn.Linear(2, 2)), like)
    with pytest.raises(sf.ArgumentError, match="the same model object"):
        sf.transfer(torch.optim.AdamW(network().parameters()), like)
    with pytest.raises(sf.ArgumentError, match="must be a state"):
        sf.transfer({"state": {}}, like)


def test_a_new_average_starts_from_the_trained_weights():
    old, _ = run(step := sf.make_step(mse, adamw()), step.init(network()), batches(2))
    state = sf.transfer(old, sf.ema(step, 0.999).init(network()))
    assert_same(sf.averaged(state).params, old.params)


def test_two_torch_optimizers_go_into_the_parts_of_a_sequence():
    model, data = network(), batches(4)
    parts = {name: sf.make_step(mse, adamw(), wrt=f"{name}.*") for name in "03"}
    step, stale = sf.sequence(**parts), sf.sequence(**parts).init(model)
    optimizers = [torch.optim.AdamW(model[int(n)].parameters(), 0.05, eps=1e-3) for n in parts]

    def play(batches):
        for batch, optimizer in itertools.product(batches, optimizers):
            train(model, optimizer, [batch])

    play(data[:2])
    with pytest.raises(sf.ArgumentError, match="has changed since"):
        sf.transfer(optimizers[0], stale)
    state = sf.transfer(optimizers[1], sf.transfer(optimizers[0], step.init(model)))
    state, _ = run(step, state, data[2:])
    play(data[2:])
    assert_holds(state, model)
    assert state.extras["3/counters"].updates == 4


def test_an_average_of_weights_that_began_as_zeros():
    step = sf.make_step(dot, optim.sgd(1.0, momentum=0.5))
    old, _ = step(step.init(weight()), t(3))
    counting = sf.wrap(step, lambda f, *x: f(*x), lambda s: s.with_extra("sums", weight()))
    state = sf.transfer(old, sf.ema(counting, 0.9, name="slow").init(weight()))
    assert (state.extras["slow"]["w"], state.extras["sums"]["w"]) == (-3, 0)


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_a_step_goes_on_as_the_part_of_a_sequence(momentum):
    def part(wrt):
        return sf.make_step(mse, optim.sgd(optim.linear(0.1, 0.0, 10), momentum), wrt=wrt)

    model, data, one = network(), batches(7), sf.ema(part("3.*"), 0.5)
    old, _ = run(one, one.init(model), data[:6])
    step = sf.sequence(old=one, new=part("0.*"))
    state, metrics = step(sf.transfer(old, step.init(model)), data[6])
    expected, _ = one(old, data[6])
    assert metrics["old/lr"] == pytest.approx(0.04)
    assert not momentum or metrics["new/lr"] == 0.1
    assert_same(state.params["3.weight"], expected.params["3.weight"])
    assert_same(state.extras["old/ema"], expected.extras["ema"])


def test_optimizers_without_state_in_any_nesting():
    old, _ = run(step := sf.make_step(mse, optim.sgd(0.1)), step.init(network()), batches(1))
    for new in (
        sf.make_step(mse, optim.groups({"0.*": optim.sgd()}, default=optim.sgd())),
        sf.make_step(mse, optim.sgd(), clip=1.0),
    ):
        assert_same(sf.transfer(old, new.init(network())).params, old.params)


def test_the_digits_of_fp32_survive_half_precision():
    step = sf.make_step(dot, optim.sgd(1.0))
    full = step.init(weight(1.001))
    half = sf.transfer(full, sf.ema(step, 0.5).init({"w": torch.zeros((), dtype=torch.bfloat16)}))
    assert (half.params["w"], half.extras["ema"]["w"]) == (1, full.params["w"])
    half, _ = sf.ema(step, 0.5)(half, t(2**-10))
    back = sf.transfer(half, sf.ema(step, 0.5).init(weight()))
    assert back.params["w"] == full.params["w"] - 2**-10


def test_a_renamed_module_is_refused_and_a_new_one_is_not():
    def state(**modules):
        return sf.grad(mse).init(nn.ModuleDict({"body": nn.Linear(2, 2), **modules}))

    for renamed in (network(), nn.ModuleDict({"inside": network()})):
        with pytest.raises(sf.ArgumentError, match="'enc' seems to have been renamed to 'encoder"):
            sf.transfer(state(enc=network()), state(encoder=renamed))
    with pytest.warns(sf.StepfnWarning, match="the weights 'enc"):
        sf.transfer(state(enc=network()), state(encoder=network()), strict=False)
    # As from a language model's head to a pooler, which has one layer of the same shape.
    head = nn.ModuleDict(
        {"dense": nn.Linear(2, 2), "norm": nn.LayerNorm(2), "out": nn.Linear(2, 9)}
    )
    with pytest.warns(sf.StepfnWarning, match="the weights 'head"):
        sf.transfer(state(head=head), state(pooler=nn.ModuleDict({"dense": nn.Linear(2, 2)})))
    with pytest.warns(sf.StepfnWarning, match="the weights 'dense"):
        sf.transfer(state(**head), state(pooler=nn.Linear(2, 2)))
