"""A loss that has random numbers in eval mode too is tried with them fixed, or else left out."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from stepfn import optim, testing

TRIED = {"backends_agree": "no other backend than 'eager' was asked for"}


def padded():
    return {"x": torch.randn(5, 4, 2), "mask": torch.arange(4) < torch.tensor([[4, 1, 3, 2, 4]]).T}


def weighted(errors, mask):
    return sf.Loss((errors * mask).sum(), mask.sum())


def bare(errors, mask):
    return (errors * mask).sum() / mask.sum()


def denoising(corrupt, reduce=weighted):
    def loss_fn(model, batch):
        return reduce((model(corrupt(batch["x"])) - batch["x"]).square().mean(-1), batch["mask"])

    return loss_fn


def step_for(corrupt, reduce=weighted):
    return sf.make_step(denoising(corrupt, reduce), optim.adam(0.1), microbatches=2)


def blend(x, share, other):
    return x.lerp(other, share.view(-1, 1, 1))


def diffuse(x):
    return blend(x, torch.randint(10, (len(x),)) / 10, torch.randn_like(x))


PER_EXAMPLE = {
    "diffusion": diffuse,
    "rand": lambda x: x * torch.rand(len(x), 1, 1),
    "normal": lambda x: torch.normal(x, 0.5),
    "bernoulli": lambda x: x * torch.bernoulli(x.sigmoid()),
    "dropout": lambda x: F.dropout(x, 0.5),
    "several samples": lambda x: distributions.Normal(x, 1).rsample((5,)).amax(0),
    "beta": lambda x: x * distributions.Beta(2.0, 2.0).sample(x.shape),
    "gamma": lambda x: distributions.Gamma(x.exp(), 1).rsample(),
    "categorical": lambda x: x + distributions.Categorical(logits=x).sample()[..., None],
    "gumbel": lambda x: F.gumbel_softmax(x),
}


@pytest.mark.parametrize("name", PER_EXAMPLE)
@pytest.mark.slow
def test_the_right_weight_passes_and_the_wrong_one_is_caught(name):
    model, batches = nn.Linear(2, 2), [padded()]
    assert testing.check_step(step_for(PER_EXAMPLE[name]), model, batches) == TRIED
    with pytest.raises(testing.LawError, match=r"split_invariant.*\n.*return Loss"):
        testing.check_split_invariant(step_for(PER_EXAMPLE[name], bare), model, batches)


def test_diffusion_on_generated_batches():
    model, batches = nn.Linear(2, 2), testing.batches_like(padded())
    assert testing.check_split_invariant(step_for(diffuse), model, batches) == {}


@pytest.mark.slow
def test_noise_for_the_whole_batch_and_in_other_layers():
    def augment(inner, state, batch):
        with sf.seeded(state, "augment"):
            batch = {**batch, "x": diffuse(batch["x"])}
        return inner(state, batch)

    def twice(inner, state, batch):
        inner(state.fold_in("first"), batch)
        return inner(state.fold_in("second"), batch)

    grads = sf.grad(denoising(diffuse))
    for step in (
        step_for(lambda x: x * torch.rand(()) + torch.randn(5).sum()),  # as long as the batch
        sf.grad(lambda m, b: checkpoint(denoising(diffuse), m, b, use_reentrant=False)),
        sf.accumulate(sf.wrap(grads, augment), 2),
        sf.wrap(sf.accumulate(grads, 2), augment),
        sf.wrap(sf.accumulate(grads, 2), twice),
        sf.accumulate(sf.clip_per_example(grads, 0.5), 2),
    ):
        assert testing.check_step(step, nn.Linear(2, 2), [padded()]) == TRIED


def stratified(x, offset):
    return blend(x, (offset + torch.arange(len(x)) / len(x)) % 1, torch.randn_like(x))


def antithetic(x):
    half = torch.rand(len(x) // 2 + 1)
    return x * torch.cat([half, 1 - half])[: len(x), None, None]


NOT_PER_EXAMPLE = {
    "mixup": lambda x: blend(x, torch.rand(len(x)), x[torch.randperm(len(x))]),
    "mixup by sorting": lambda x: blend(x, torch.rand(len(x)), x[torch.rand(len(x)).argsort()]),
    "mixup with a neighbour": lambda x: blend(x, torch.rand(()), x.roll(1, 0)),
    "another example": lambda x: x + x[torch.randint(len(x), (len(x),))],
    "a chosen example": lambda x: x + x[torch.multinomial(torch.ones(len(x)), 1)],
    "stratified": lambda x: stratified(x, torch.rand(len(x)) / len(x)),
    "low discrepancy": lambda x: stratified(x, torch.rand(())),
    "antithetic": antithetic,
    "samples first": lambda x: x + torch.randn(2 * len(x)).view(2, -1, 1, 1).amax(0),
    "a loop": lambda x: torch.stack([row + torch.randn_like(row) for row in x]),
    "Python": lambda x: x * random.random(),
    "NumPy": lambda x: diffuse(x) + torch.tensor(np.random.randn(*x.shape), dtype=x.dtype),
}


@pytest.mark.parametrize("name", NOT_PER_EXAMPLE)
@pytest.mark.slow
def test_what_cannot_be_fixed_is_left_out_of_the_split_but_is_faithful(name):
    step, model = step_for(NOT_PER_EXAMPLE[name]), nn.Linear(2, 2)
    with pytest.warns(sf.StepfnWarning, match="split_invariant: .*random numbers"):
        left_out = testing.check_split_invariant(step, model, testing.batches_like(padded()))
    assert list(left_out) == ["split_invariant"]
    assert testing.check_faithful(step, model, [padded()]) == {}


def test_an_unfaithful_model_is_caught_under_noise():
    class Peeking(nn.Linear):
        def forward(self, x):
            """In a state, the bias lies behind the weight."""
            return super().forward(x) * (2 if self.bias.storage_offset() else 1)

    with pytest.raises(testing.LawError, match="plain PyTorch"):
        testing.check_faithful(step_for(diffuse), Peeking(2, 2), [padded()])


def test_a_generator_outside_the_state_is_not_taken_for_unfaithfulness():
    generator = np.random.default_rng(0)
    step = step_for(lambda x: x * generator.random())
    with pytest.warns(sf.StepfnWarning, match="faithful: .*the state does not decide"):
        testing.check_faithful(step, nn.Linear(2, 2), [padded()])
