"""`scan`, against the Python loop over its batches."""

import pytest
import torch
from torch import nn

import stepfn as sf
from players import parts, plain_game, players, samples
from stepfn import optim, testing
from support import assert_holds, assert_near, assert_same, dot, mse, on, run, t, weight
from zoo import mlp, pairs

STEP = sf.make_step(dot, optim.sgd(1.0))


def stacked(batches):
    if isinstance(batches[0], dict):
        return {key: torch.stack([batch[key] for batch in batches]) for key in batches[0]}
    return tuple(map(torch.stack, zip(*batches, strict=True)))


@on("eager", "blind", "recorded", seldom=["aot_eager"])
def test_it_is_the_python_loop_and_compiles_once(backend):
    model, batches = mlp(nn.BatchNorm1d(5), nn.Dropout(0.5)), [pairs() for _ in range(11)]
    batches[2] = batches[2][0] * torch.nan, batches[2][1]
    plain = sf.ema(sf.make_step(mse, optim.adam(optim.cosine(0.1, 9))), 0.9)
    step, scan = sf.compile(plain, backend), sf.compile(sf.scan(plain), backend, donate=True)
    expected, history = run(step, step.init(model, seed=0), batches)
    state, first = scan(scan.init(model, seed=0), stacked(batches[:4]))
    with testing.assert_no_compilation():
        state, rest = scan(state, stacked(batches[4:]))
    assert_same(state, expected)
    assert_same({name: torch.cat([first[name], rest[name]]) for name in first}, stacked(history))


def test_shared_values_and_rows():
    def loss_fn(model, batch):
        x = batch["x"] * batch["scale"]
        return sf.Loss(
            dot(model, x).total, x.count_nonzero(), {"x": sf.Concat(x), "top": sf.Max(x.max())}
        )

    step = sf.scan(sf.make_step(loss_fn, optim.sgd(1.0)))
    batch = {"x": torch.tensor([[1.0, 3], [0, 0], [2, 2]]), "scale": sf.Shared(t(2)), "name": "a"}
    state, metrics = step(step.init(weight()), batch)
    assert state.params["w"] == -8 and metrics["skipped"].tolist() == [False, True, False]
    assert metrics["x"].tolist() == [2, 6, 0, 0, 4, 4] and metrics["top"].tolist() == [6, 0, 4]
    scores = sf.evaluate(sf.scan(sf.eval_step(step.grads)), state, [batch] * 2)
    assert (scores["loss"], scores["top"], scores["x"]) == (-32, 6, [2, 6, 0, 0, 4, 4] * 2)


def test_a_game_and_a_stack_of_games():
    critic, generator = parts()
    game = sf.sequence(critic=sf.repeat(critic, 2), generator=sf.every(generator, 2))
    models, batches = [players(), players()], [samples() for _ in range(3)]
    state, metrics = sf.scan(game)(game.init(models[0]), stacked(batches))
    assert_holds(state, plain_game(models[0], batches, 2, 2)[0])
    assert metrics["generator/applied"].tolist() == [False, True, False]
    states, metrics = sf.scan(sf.vmap(game))(sf.stack(map(game.init, models)), stacked(batches))
    assert_near(sf.unstack(states)[0].params, state.params)
    assert metrics["critic/loss"].shape == (3, 2)


def test_explain_finds_the_bad_step():
    step = sf.scan(STEP)
    assert (
        sf.explain(step, step.init(weight()), torch.tensor([[1.0], [torch.nan]])).cause == "input"
    )


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.ones(2, 1), torch.ones(3, 1)), "has 3 steps"),
        ((torch.ones(2, 1), t(1)[0]), "Shared"),
        ("text", "no tensor"),
    ],
)
def test_a_batch_without_its_axis_is_refused(batch, message):
    with pytest.raises(sf.BatchError, match=message):
        sf.scan(STEP)(STEP.init(weight()), batch)


@pytest.mark.parametrize("outer", [sf.vmap, sf.skip_nonfinite, lambda step: sf.sequence(a=step)])
def test_what_works_on_one_step_goes_inside(outer):
    with pytest.raises(sf.CompositionError, match=r"Move it inside: scan\("):
        outer(sf.scan(STEP))
