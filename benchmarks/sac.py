"""An update of SAC: two critics with targets, and an actor and a temperature on every second one.

The networks have two layers of width 64, and a batch has 64 transitions. `small` races it.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepfn as sf

OBSERVED, ACTIONS, WIDTH, EXAMPLES = 8, 2, 64, 64
LR, DISCOUNT, TAU, DELAY = 3e-4, 0.99, 0.005, 2
Batch = tuple[Tensor, ...]  # observations, actions, rewards, next observations, and ends


def _mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.actor = _mlp(OBSERVED, 2 * ACTIONS)
        self.critics = nn.ModuleList(_mlp(OBSERVED + ACTIONS, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(-2.0))

    def act(self, observed: Tensor) -> tuple[Tensor, Tensor]:
        """An action, and its log-probability."""
        mean, log_std = self.actor(observed).chunk(2, 1)
        policy: Any = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        action = (drawn := policy.rsample()).tanh()
        return action, (policy.log_prob(drawn) - (1 + 1e-6 - action**2).log()).sum(1)


def _values(critics: nn.ModuleList, observed: Tensor, action: Tensor) -> list[Tensor]:
    both = torch.cat([observed, action], 1)
    return [critic(both)[:, 0] for critic in critics]


def critic_loss(agent: Agent, batch: Batch) -> Tensor:
    observed, action, reward, following, ends = batch
    with torch.no_grad():
        then, log_p = agent.act(following)
        value = torch.minimum(*_values(agent.targets, following, then))
        wanted = reward + DISCOUNT * (1 - ends) * (value - agent.log_alpha.exp() * log_p)
    first, second = _values(agent.critics, observed, action)
    return F.mse_loss(first, wanted) + F.mse_loss(second, wanted)


def actor_loss(agent: Agent, batch: Batch) -> Tensor:
    action, log_p = agent.act(batch[0])
    alpha, value = agent.log_alpha.exp(), torch.minimum(*_values(agent.critics, batch[0], action))
    return (alpha.detach() * log_p - value).mean() - alpha * (log_p.detach() - ACTIONS).mean()


def batches(count: int) -> list[Batch]:
    torch.manual_seed(1)
    shapes = (OBSERVED,), (ACTIONS,), (), (OBSERVED,)
    columns = [torch.randn(count, EXAMPLES, *shape) for shape in shapes]
    return list(zip(*columns, (torch.rand(count, EXAMPLES) < 0.05).float(), strict=True))


def step() -> sf.Step:
    critic = sf.make_step(critic_loss, sf.optim.adam(LR), wrt="critics.*")
    actor = sf.make_step(actor_loss, sf.optim.adam(LR), wrt=["actor.*", "log_alpha"])
    both = sf.sequence(critic=critic, actor=sf.every(actor, DELAY))
    return sf.track(both, "critics", "targets", 1 - TAU)


def plain(data: list[Batch], compiled: bool) -> Callable[[], float]:
    """With fused Adams. If `compiled`, both losses are under `torch.compile`."""
    agent = Agent()
    critics, targets = list(agent.critics.parameters()), list(agent.targets.parameters())
    actor = [*agent.actor.parameters(), agent.log_alpha]
    losses = [torch.compile(x) if compiled else x for x in (critic_loss, actor_loss)]
    parts = [(x, torch.optim.Adam(x, LR, fused=True)) for x in (critics, actor)]
    follow = torch.optim.swa_utils.get_ema_multi_avg_fn(1 - TAU)

    def update(index: int, batch: Batch) -> Tensor:
        (own, optimizer), loss = parts[index], losses[index](agent, batch)
        torch.autograd.backward(loss, inputs=own)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def turn() -> float:
        for call, batch in enumerate(data, 1):
            loss = update(0, batch)
            if call % DELAY == 0:
                update(1, batch)
            follow(targets, critics, None)
        return float(loss)

    return turn
