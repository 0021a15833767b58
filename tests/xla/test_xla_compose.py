"""Steps made of steps on XLA, against plain PyTorch."""

import copy

import torch
from torch import nn

import stepfn as sf
from players import parts, plain_game, players, samples
from stepfn import optim
from support import assert_holds, assert_near, graphs_compiled, mse, plain_loop, run
from towers import couples, embed, towers, whole_loss
from zoo import mlp, pairs

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def test_a_game():
    critic, generator = parts()
    step = sf.sequence(critic=sf.repeat(critic, 2), generator=sf.every(generator, 2))
    step, model, batches = sf.compile(step, "xla", True), players(), [samples() for _ in range(6)]
    state, _ = run(step, step.init(model), batches[:4])
    graphs = graphs_compiled()
    state, _ = run(step, state, batches[4:])
    assert graphs_compiled() == graphs
    assert_holds(state._fetched(), plain_game(model, batches, 2, 2)[0], **CLOSE)


def test_scan_compiles_one_step_whatever_its_length():
    model, batches = mlp(), [pairs() for _ in range(7)]
    step = sf.compile(sf.scan(sf.make_step(mse, optim.sgd(0.1))), "xla", donate=True)
    state = step.init(model)
    for own in (batches[:2], batches[2:]):
        state, metrics = step(state, tuple(map(torch.stack, zip(*own, strict=True))))
    expected, losses = plain_loop(model, mse, batches, lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(state._fetched(), expected, **CLOSE)
    assert_near(metrics["loss"].cpu(), torch.tensor(losses[2:]), **CLOSE)
    assert sf.compile_report(step).graphs <= 2


def test_a_target_follows():
    online = mlp()
    model = nn.ModuleDict({"a": online, "b": copy.deepcopy(online).requires_grad_(False)})
    step = sf.make_step(lambda model, batch: mse(model["a"], batch), optim.sgd(0.1))
    step = sf.compile(sf.track(step, "a", "b", 0.25), "xla", donate=True)
    trained = sf.to_module(step(step.init(model), pairs())[0])
    assert_near(
        trained["b"][0].weight, online[0].weight.lerp(trained["a"][0].weight, 0.75), **CLOSE
    )


def test_cached_grad():
    model, batches = towers(), [couples(6) for _ in range(2)]

    def loss_fn(model, rows):
        logits = model.scale * rows["a"] @ rows["b"].T
        return (logits.logsumexp(1) - logits.diagonal()).mean()

    step = sf.compile(sf.optimize(sf.cached_grad(embed, loss_fn, 2), optim.sgd(0.1)), "xla")
    state, _ = run(step, step.init(model), batches)
    expected, _ = plain_loop(model, whole_loss, batches, lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(state._fetched(), expected, **CLOSE)
