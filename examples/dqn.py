"""Double DQN in a corridor, with a target network that is copied after every ten updates.

The agent steps left or right. The right end pays 1, and the left end pays a little.
"""

import copy
import random
from collections import deque
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate

import stepfn as sf
from stepfn import optim

CELLS, CONSOLATION, DISCOUNT, EXPLORATION = 6, 0.5, 0.8, 0.5
VIEWS = torch.eye(CELLS)  # what the agent sees in each cell
PREDICT = sf.forward(lambda model, views: model["online"](views))


class Transition(NamedTuple):
    view: Tensor
    action: Tensor
    reward: Tensor
    done: Tensor
    next_view: Tensor


def move(cell: int, action: int) -> tuple[int, Transition]:
    """After either end, the next episode starts anywhere."""
    reached = cell + (1 if action else -1)
    reward = {-1: CONSOLATION, CELLS: 1.0}.get(reached, 0.0)
    done = not 0 <= reached < CELLS
    reached = random.randrange(CELLS) if done else reached
    outcome = torch.tensor(action), torch.tensor(reward), torch.tensor(done)
    return reached, Transition(VIEWS[cell], *outcome, VIEWS[reached])


def networks() -> nn.ModuleDict:
    online = nn.Sequential(nn.Linear(CELLS, 32), nn.ReLU(), nn.Linear(32, 2))
    return nn.ModuleDict({"online": online, "target": copy.deepcopy(online).requires_grad_(False)})


def loss_fn(model: nn.ModuleDict, batch: Transition) -> Tensor:
    with torch.no_grad():
        best = model["online"](batch.next_view).argmax(1, keepdim=True)
        future = model["target"](batch.next_view).gather(1, best)[:, 0]
    value = model["online"](batch.view).gather(1, batch.action[:, None])[:, 0]
    return F.huber_loss(value, batch.reward + DISCOUNT * future * ~batch.done)


def build() -> sf.Step:
    step = sf.make_step(loss_fn, optim.adam(1e-2), clip=1.0)
    return sf.track(step, "online", "target", decay=0.0, every=10)


def values(state: sf.TrainState) -> Tensor:
    """Of each action in each cell."""
    table: Tensor = PREDICT(state, VIEWS)
    return table


def main(updates: int = 400) -> list[list[float]]:
    torch.manual_seed(0)
    random.seed(0)
    step = build()
    state, cell, replay = step.init(networks()), 0, deque[Transition](maxlen=1000)
    for _ in range(updates):
        greedy = values(state).argmax(1).tolist()
        for _ in range(4):
            action = random.randrange(2) if random.random() < EXPLORATION else greedy[cell]
            cell, transition = move(cell, action)
            replay.append(transition)
        state, _ = step(state, default_collate(random.choices(replay, k=32)))
    return values(state).tolist()


if __name__ == "__main__":
    print(main())
