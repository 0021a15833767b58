"""WGAN-GP: five updates of the critic for each of the generator, as one step.

Each network has its own optimizer, and they share one state and one checkpoint.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim

Batch = dict[str, Tensor]
TURNS, PENALTY = 5, 0.1
MEAN, SPREAD = torch.tensor([2.0, -1.0]), torch.tensor([0.5, 1.0])


def networks() -> nn.ModuleDict:
    critic = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1, bias=False))
    generator = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    return nn.ModuleDict({"critic": critic, "generator": generator})


def batches(size: int = 128) -> Iterator[Batch]:
    """Each has data for every turn of the critic, and noise for the generator's turn after them."""
    while True:
        yield {
            "real": MEAN + SPREAD * torch.randn(size, TURNS, 2),
            "mix": torch.rand(size, TURNS, 1),
            "noise": torch.randn(size, TURNS + 1, 2),
        }


def critic_loss(model: nn.ModuleDict, batch: Batch, context: sf.Context) -> sf.Loss:
    turn = context.updates % TURNS  # The critic counts its own updates.
    real, mix, noise = (batch[key][:, turn] for key in ("real", "mix", "noise"))
    critic, fake = model["critic"], model["generator"](noise)

    between = real.lerp(fake, mix).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    distance = critic(real).mean() - critic(fake).mean()
    return sf.Loss.from_mean(PENALTY * penalty - distance, len(real), {"distance": distance})


def generator_loss(model: nn.ModuleDict, batch: Batch) -> Tensor:
    scores: Tensor = model["critic"](model["generator"](batch["noise"][:, TURNS]))
    return -scores.mean()


def build(updates: int) -> sf.Step:
    critic = sf.make_step(critic_loss, optim.adam(1e-2, betas=(0.0, 0.9)), wrt="critic.*")
    slowing = optim.adam(optim.cosine(1e-2, updates), betas=(0.0, 0.9))
    generator = sf.make_step(generator_loss, slowing, wrt="generator.*")
    return sf.sequence(critic=sf.repeat(critic, TURNS), generator=generator)


def main(updates: int = 500) -> dict[str, list[float]]:
    torch.manual_seed(0)
    step = build(updates)
    state, _ = sf.fit(step, step.init(networks()), batches(), max_updates=updates)

    samples = sf.to_module(state)["generator"](torch.randn(4000, 2))
    return {"mean": samples.mean(0).tolist(), "spread": samples.std(0).tolist()}


if __name__ == "__main__":
    print(main())
