"""MAML: learn first weights, and a rate, from which a few steps fit a new sine wave.

The outer loss runs the inner step and is differentiated through it.
"""

from typing import Any

import torch
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim

Points = tuple[Tensor, Tensor]


def error(model: nn.Module, points: Points) -> Tensor:
    x, y = points
    return nn.functional.mse_loss(model(x), y)


def draw(tasks: int) -> dict[str, Points]:
    x = 6 * torch.rand(tasks, 20, 1) - 3
    y = (1 + torch.rand(tasks, 1, 1)) * torch.sin(x + 2 * torch.pi * torch.rand(tasks, 1, 1))
    return {"support": (x[:, :10], y[:, :10]), "query": (x[:, 10:], y[:, 10:])}


def main(updates: int = 300) -> dict[str, float]:
    torch.manual_seed(0)
    inner = sf.make_step(error, optim.sgd(0.02), clip=10.0)
    test = sf.eval_step(inner.grads)
    learner = inner.init(
        nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    )

    def meta_loss(meta: dict[str, Any], tasks: dict[str, Points]) -> Tensor:
        def adapted_error(task: dict[str, Points]) -> Tensor:
            state = learner.replace(params=meta["weights"]).with_lr_scale(meta["log_rate"].exp())
            for _ in range(2):
                state, _ = inner(state, task["support"])
            return test(state, task["query"])[1]["loss"]

        errors: Tensor = torch.func.vmap(adapted_error)(tasks)
        return errors.mean()

    outer = sf.make_step(meta_loss, optim.adam(1e-2), clip=1.0)
    first = state = outer.init({"weights": learner.params, "log_rate": torch.zeros(())})
    for _ in range(updates):
        state, _ = outer(state, draw(16))

    held_out = [draw(200)]
    before, after = (sf.evaluate(sf.eval_step(outer.grads), s, held_out) for s in (first, state))
    rate = 0.02 * state.params["log_rate"].exp().item()
    return {"before": before["loss"], "after": after["loss"], "rate": rate}


if __name__ == "__main__":
    print(main())
