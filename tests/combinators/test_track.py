"""`track`, against a plain loop that moves its target by hand."""

import copy

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_near, on, run
from zoo import mlp, pairs

SGD = optim.sgd(0.1)


def student_and_teacher():
    online, target = mlp(nn.BatchNorm1d(5)), mlp(nn.BatchNorm1d(5))
    online[1].bias.requires_grad_(False)
    return nn.ModuleDict({"online": online, "target": target.requires_grad_(False).eval()})


def loss_fn(model, batch):
    return (model["online"](batch[0]) - model["target"](batch[0]) - batch[1]).square().mean()


def by_hand(model, batches, decay, every):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model["online"].parameters(), 0.1)
    for count, batch in enumerate(batches):
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
        rate = decay(count) if callable(decay) else decay
        for name, old in model["target"].state_dict().items() if (count + 1) % every == 0 else ():
            new = model["online"].state_dict()[name]
            old.copy_(
                rate * old + (1 - rate) * new if old.is_floating_point() or rate == 1 else new
            )
    return model


@pytest.mark.parametrize(("decay", "every"), [(0.9, 1), (0, 2), (lambda n: n / 4, 1)])
@on("eager", "blind", "aot_eager", "recorded")
@pytest.mark.in_turn(2)
def test_the_loss_sees_a_target_that_follows(decay, every, backend):
    model, batches = student_and_teacher(), [pairs() for _ in range(5)]
    step = sf.track(sf.make_step(loss_fn, SGD), "online", "target", decay, every)
    step = sf.compile(step, backend, donate=True)
    bad = batches[0][0] * torch.nan, batches[0][1]
    state, _ = run(step, step.init(model), [*batches[:3], bad, *batches[3:]])
    assert_holds(state, by_hand(model, batches, decay, every))
    assert not sf.compile_report(step).recompilations and sf.compile_report(step).graphs <= 5


def test_in_a_sequence_in_a_stack_and_in_a_checkpoint(tmp_path):
    part = sf.track(sf.make_step(loss_fn, SGD, wrt="online.*"), "online", "target", 0.5)
    step, models, batch = (
        sf.sequence(a=sf.repeat(part, 2)),
        [student_and_teacher() for _ in "ab"],
        pairs(),
    )
    states, _ = sf.vmap(step)(sf.stack(map(step.init, models)), batch)
    sf.save(sf.unstack(states)[1], tmp_path)
    assert_holds(sf.load(tmp_path, step.init(models[0])), by_hand(models[1], [batch] * 2, 0.5, 1))


def test_a_hard_copy_is_exact_and_leaves_the_old_state_alone():
    model, step = student_and_teacher(), sf.track(sf.make_step(loss_fn, SGD), "online", "target", 0)
    trained = sf.to_module(step(first := step.init(model), pairs())[0])
    assert_near(trained["target"].state_dict(), trained["online"].state_dict(), rtol=0, atol=0)
    assert_holds(first, model)


@pytest.mark.parametrize(
    ("change", "target", "message"),
    [
        (lambda model: model["target"].train().requires_grad_(True), "target", "is trained"),
        (lambda model: model["target"].append(nn.BatchNorm1d(2, affine=False)), "target", "shapes"),
        (
            lambda model: model["target"].__setitem__(0, nn.Linear(4, 9, bias=False)),
            "target",
            r"shape \(9, 4\)",
        ),
        (lambda model: None, "teacher", "no submodule 'teacher'"),
        (lambda model: None, "online", "deepcopy"),
    ],
)
def test_a_wrong_target_is_refused(change, target, message):
    change(model := student_and_teacher())
    with pytest.raises(sf.ArgumentError, match=message):
        sf.track(sf.make_step(loss_fn, SGD), "online", target, 0.5).init(model)


def test_a_decay_above_one_is_refused():
    with pytest.raises(sf.ArgumentError, match="at most 1"):
        sf.track(sf.make_step(loss_fn, SGD), "online", "target", 1.5)


def two_and_one(dtype=torch.float32):
    nets = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("online", "target")})
    nn.init.constant_(nets["online"].weight, 2)
    nn.init.ones_(nets["target"].requires_grad_(False).weight)
    return nets.to(dtype), sf.make_step(lambda m, x: m["online"](x).mean(), optim.sgd(0.0))


@on("eager", "blind", "recorded")
def test_a_half_target_adds_up_small_moves(backend):
    (nets, step), batch = two_and_one(torch.bfloat16), torch.ones(1, 1).bfloat16()
    tracked = sf.compile(sf.track(step, "online", "target", 0.999), backend, donate=True)
    state, _ = run(tracked, tracked.init(nets), [batch] * 100)
    assert state.buffers["target.weight"] == torch.tensor(2 - 0.999**100).bfloat16()
    state, _ = tracked(state.replace(buffers={"target.weight": 0 * batch}), batch)
    assert state.buffers["target.weight"] == torch.tensor(0.002).bfloat16()


def test_a_checkpoint_without_the_targets_master_opens(tmp_path):
    (nets, step), batch = two_and_one(torch.bfloat16), torch.ones(1, 1).bfloat16()
    old = sf.track(step, "online", "target", 0.5, master_weights=False)
    sf.save(old(old.init(nets), batch)[0], tmp_path)
    state = sf.load(tmp_path, sf.track(step, "online", "target", 0.5).init(nets))
    assert state.extras["master/target"]["target.weight"] == state.buffers["target.weight"] == 1.5


@pytest.mark.parametrize("decay", [0.0, 0.75, 1.0])
def test_infinite_buffers_are_followed(decay):
    (nets, step), low = two_and_one(), torch.finfo().min
    nets["online"].register_buffer("mask", torch.tensor([-torch.inf, 4, -torch.inf, -low]))
    nets["target"].register_buffer("mask", torch.tensor([-torch.inf, torch.inf, 4, low]))
    step = sf.track(step, "online", "target", decay)
    mixed = torch.tensor([-torch.inf, torch.inf, -torch.inf, low / 2])
    expected = {0: nets["online"].mask, 0.75: mixed, 1: nets["target"].mask}[decay]
    assert_near(step(step.init(nets), torch.ones(1, 1))[0].buffers["target.mask"], expected)
