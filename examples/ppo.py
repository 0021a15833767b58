"""PPO balances a pole on a cart. It acts through `forward`, on the weights in its state."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical

import stepfn as sf
from stepfn import optim

CARTS, HORIZON, DISCOUNT, TRACE, CLIP = 32, 32, 0.98, 0.9, 0.2


class Rollout(NamedTuple):
    view: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    target: Tensor  # for the critic


def move(view: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The carts 20 ms later, and which have failed. Those start again."""
    _, speed, angle, spin = view.unbind(1)
    push = (20.0 * action - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
    turn = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - angle.cos() ** 2 / 22)
    view = view + 0.02 * torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], 1)
    failed = (view[:, 0].abs() > 2.4) | (view[:, 2].abs() > 0.21)
    return torch.where(failed[:, None], (torch.rand_like(view) - 0.5) / 10, view), failed


def networks() -> nn.ModuleDict:
    def mlp(outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))

    return nn.ModuleDict({"actor": mlp(2), "critic": mlp(1)})


def policy(model: nn.ModuleDict, view: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    choices = Categorical(logits=model["actor"](view))
    action = choices.sample()
    return action, choices.log_prob(action), model["critic"](view)[:, 0]


def loss_fn(model: nn.ModuleDict, batch: Rollout) -> Tensor:
    log_prob = Categorical(logits=model["actor"](batch.view)).log_prob(batch.action)
    ratio = (log_prob - batch.log_prob).exp()
    gain = torch.minimum(ratio * batch.advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * batch.advantage)
    return F.mse_loss(model["critic"](batch.view)[:, 0], batch.target) - gain.mean()


def main(rounds: int = 60, backend: str = "auto") -> list[int]:
    """How many poles fell in each round."""
    torch.manual_seed(0)
    step = sf.compile(sf.make_step(loss_fn, optim.adam(3e-3), clip=1.0), backend, donate=True)
    act = sf.compile(sf.forward(policy), backend)
    state, view, falls = step.init(networks()), torch.zeros(CARTS, 4), []
    for _ in range(rounds):
        seen = []
        for _ in range(HORIZON):
            action, log_prob, value = act(state, view)
            after, failed = move(view, action)
            seen.append((view, action, log_prob, value, failed))
            view = after
        views, actions, log_probs, values, failures = map(torch.stack, zip(*seen, strict=True))
        falls.append(int(failures.sum()))

        # A fall costs 1, and nothing else counts.
        advantages, later, ahead = torch.zeros_like(values), act(state, view)[2], torch.zeros(())
        for time in reversed(range(HORIZON)):
            goal = torch.where(failures[time], -1, DISCOUNT * (later + TRACE * ahead))
            advantages[time] = ahead = goal - values[time]
            later = values[time]
        scaled = (advantages - advantages.mean()) / advantages.std()
        fields = [x.flatten(0, 1) for x in (views, actions, log_probs, scaled, advantages + values)]
        for rows in torch.cat([torch.randperm(CARTS * HORIZON) for _ in range(2)]).split(256):
            state, _ = step(state, Rollout(*[x[rows] for x in fields]))
    return falls


if __name__ == "__main__":
    print(main())
