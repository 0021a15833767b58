"""Two networks that are trained against each other, with stepfn and with a plain loop."""

import copy

import torch
from torch import nn

import stepfn as sf
from stepfn import optim

ADAM = {"lr": 0.01, "eps": 1e-3}


def players():
    """The critic's parameters lie on both sides of the generator's."""
    return nn.ModuleDict(
        {
            "critic": nn.Sequential(nn.Linear(2, 5), nn.Tanh()),
            "generator": nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)),
            "critic_head": nn.Linear(5, 1),
        }
    ).double()


def samples(count=6):
    return {"z": torch.randn(count, 3).double(), "real": torch.randn(count, 2).double() + 1}


def score(model, x):
    return model["critic_head"](model["critic"](x))


def critic_loss(model, batch):
    fake, real = score(model, model["generator"](batch["z"])), score(model, batch["real"])
    total = (fake.square() + (real - 1).square()).sum()
    return sf.Loss(total, len(real), {"best": sf.Max(real.max()), "rows": sf.Sum(len(real))})


def generator_loss(model, batch):
    return (score(model, model["generator"](batch["z"])) - 1).square().mean()


def parts(reduce=sf.all_reduce, microbatches=2):
    def part(loss_fn, wrt):
        grads = reduce(sf.accumulate(sf.grad(loss_fn, wrt), microbatches))
        optimizer = optim.chain(optim.clip_by_global_norm(0.5), optim.adamw(**ADAM))
        return sf.skip_nonfinite(sf.optimize(grads, optimizer))

    return part(critic_loss, "critic*"), part(generator_loss, "generator.*")


def plain_game(model, batches, critic_steps=1, generator_every=1):
    """The trained copy, and each update's loss by its part."""
    model, losses = copy.deepcopy(model), {"critic": [], "generator": []}
    own = {who: [p for n, p in model.named_parameters() if n.startswith(who)] for who in losses}
    optimizers = {who: torch.optim.AdamW(params, **ADAM) for who, params in own.items()}

    def update(who, loss):
        if loss.isfinite():
            model.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(own[who], 0.5)
            optimizers[who].step()
            losses[who].append(loss.item())

    for call, batch in enumerate(batches, 1):
        for _ in range(critic_steps):
            update("critic", critic_loss(model, batch).total / len(batch["real"]))
        if call % generator_every == 0:
            update("generator", generator_loss(model, batch))
    return model, losses


def without_real(batch):
    """A batch on which only the critic's loss is NaN."""
    return {**batch, "real": batch["real"] * torch.nan}
