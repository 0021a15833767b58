"""`check_step` on steps that are made of steps, or need a model or a batch of their own kind."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn as sf
from players import critic_loss, generator_loss, parts, players, samples
from stepfn import optim, testing
from support import exhaustive, mse, on
from towers import contrast, couples, embed, towers
from zoo import mlp, pairs

ADAM = optim.adam(0.01, eps=1e-3)


def game():
    critic, generator = parts()
    return sf.sequence(critic=sf.repeat(critic, 2), generator=sf.ema(sf.every(generator, 2), 0.9))


def guarded_outside():
    def part(loss_fn, wrt):
        grads = sf.precision(sf.grad(loss_fn, wrt), "fp32", sf.DynamicScale(64))
        return sf.accumulate_calls(sf.optimize(grads, ADAM), 2)

    both = sf.sequence(a=part(critic_loss, "critic*"), b=part(generator_loss, "generator*"))
    return sf.derive(sf.skip_nonfinite(both), lambda m: {"sum": m["a/loss"] + m["b/loss"]})


def teacher():
    online = mlp(nn.Dropout(0.3))
    model = nn.ModuleDict({"a": online, "b": copy.deepcopy(online).requires_grad_(False)})
    step = sf.make_step(lambda m, x: mse(m["a"], (x[0], x[1] + m["b"](x[0]))), ADAM, microbatches=2)
    return sf.track(step, "a", "b", 0.9), model, pairs()


def stacked(*batches):
    return {key: torch.stack([batch[key] for batch in batches]) for key in batches[0]}


def cross_entropy(model, batch):
    labels = batch["ids"].masked_fill(~batch["mask"], -100)
    return F.cross_entropy(model(batch["ids"]).flatten(0, 1), labels.flatten())


def squared_entropy(model, batch):
    entropy = sf.per_token(
        lambda x: (x.softmax(-1) * x.log_softmax(-1)).sum(-1), model(batch["ids"])
    )
    return sf.Loss((entropy.square() * batch["mask"]).sum(), batch["mask"].sum())


def language_model(combinator, loss_fn=cross_entropy):
    model = nn.Sequential(nn.Embedding(20, 4), nn.Tanh(), nn.Linear(4, 20))
    mask = torch.arange(32) < torch.tensor([[3], [20], [5], [9]])
    step = sf.skip_nonfinite(sf.optimize(combinator(sf.grad(loss_fn)), ADAM))
    return step, model, {"ids": torch.randint(20, mask.shape), "mask": mask}


CASES = {
    "game": lambda: (game(), players(), samples()),
    "guarded outside": lambda: (guarded_outside(), players(), samples()),
    "scan": lambda: (sf.scan(game()), players(), stacked(samples(), samples())),
    "track": teacher,
    "cached_grad": lambda: (
        sf.skip_nonfinite(sf.optimize(sf.cached_grad(embed, contrast, 2), ADAM)),
        towers(nn.Dropout(0.3)),
        couples(),
    ),
    "trim_padding": lambda: language_model(lambda grads: sf.trim_padding(grads, {"mask": ["ids"]})),
    "fuse_head": lambda: language_model(lambda grads: sf.fuse_head(grads, "2")),
    "per_token": lambda: language_model(lambda grads: sf.fuse_head(grads, "2"), squared_entropy),
    "master_weights": lambda: (
        sf.make_step(mse, optim.master_weights(ADAM)),
        mlp().bfloat16(),
        [x.bfloat16() for x in pairs()],
    ),
    "lbfgs": lambda: (sf.make_step(mse, optim.lbfgs(max_iter=3)), mlp(), pairs()),
    "wrt in a pytree": lambda: (
        sf.make_step(lambda m, x: (x @ m["a"][0] * m["b"]).square().mean(), ADAM, wrt="a.*"),
        {"a": [torch.randn(4)], "b": torch.ones(())},
        torch.randn(5, 4),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_they_obey_every_law(name):
    step, model, batch = CASES[name]()
    assert list(testing.check_step(step, model, [batch])) == ["backends_agree"]


@pytest.mark.parametrize("name", ["game", "cached_grad"])
@on("aot_eager")
@exhaustive
def test_compiled_too(name, backend):
    step, model, batch = CASES[name]()
    assert testing.check_step(step, model, [batch], backend=backend) == {}


@pytest.mark.ranks
def test_a_game_on_real_ranks():
    exempt = ["pure", "stable", "randomness", "skip", "resumable", "donation", "faithful"]
    left_out = testing.check_step(game(), players(), [samples()], exempt=exempt, ranks=2)
    assert list(left_out) == ["backends_agree"]


def decay(inner, state, batch):
    state, metrics = inner(state, batch)
    return state.replace(params={name: 0.99 * p for name, p in state.params.items()}), metrics


def summed(model, batch):
    return generator_loss(model, batch) * len(batch["z"])


@pytest.mark.parametrize(
    ("spoil", "law"),
    [
        (lambda part: sf.wrap(part, decay), "skip"),
        (lambda part: sf.make_step(summed, ADAM, wrt="generator.*"), "split_invariant"),
    ],
)
def test_a_fault_in_one_part_is_named(spoil, law):
    critic, generator = parts()
    step = sf.sequence(critic=critic, generator=sf.every(spoil(generator), 3))
    with pytest.raises(testing.LawError, match="in the part 'generator'") as caught:
        testing.check_step(step, players(), [samples()])
    assert caught.value.law == law


def test_a_layer_outside_that_moves_when_all_are_skipped():
    with pytest.raises(testing.LawError, match="on a skip"):
        testing.check_skip(sf.wrap(game(), decay), players(), [samples()])


def test_an_embedding_that_mixes_its_examples():
    grads = sf.cached_grad(lambda w, x: w * x - x.mean(), lambda w, rows: rows.square().mean())
    with pytest.raises(testing.LawError, match="in microbatches of"):
        testing.check_split_invariant(grads, torch.ones(()), [torch.randn(5)])
