"""The XLA backend against the usual torch_xla loop: `python -m benchmarks.xla`.

Both get their batches from the host, clip, and use AdamW. Only stepfn also checks for NaN.
"""

import statistics
from collections.abc import Callable

import torch
import torch_xla
from torch import Tensor, nn
from torch_xla.core import xla_model

import stepfn as sf

from .race import check_losses
from .scaling import seconds
from .workloads import BETAS, CLIP, EPS, LR, WEIGHT_DECAY, WORKLOADS, Batch

Train = Callable[[Batch], Tensor]


def by_hand(model: nn.Module) -> Train:
    device = torch_xla.device()
    model = model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, BETAS, EPS, WEIGHT_DECAY)

    def train(batch: Batch) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(*(tensor.to(device) for tensor in batch))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        torch_xla.sync()
        return loss.detach()

    return train


def with_stepfn(model: nn.Module) -> Train:
    optimizer = sf.optim.adamw(LR, BETAS, EPS, WEIGHT_DECAY)
    plain = sf.make_step(lambda model, batch: model(*batch), optimizer, clip=CLIP)
    step = sf.compile(plain, "xla", donate=True)
    state = step.init(model)

    def train(batch: Batch) -> Tensor:
        nonlocal state
        state, metrics = step(state, batch)
        loss: Tensor = metrics["loss"]
        return loss

    return train


def race(name: str, rounds: int = 30) -> None:
    workload = WORKLOADS[name]
    batches = [window[0] for window in workload.windows(torch.device("cpu"))]
    entrants = {"stepfn": with_stepfn(workload.model()), "by hand": by_hand(workload.model())}
    losses = {key: [train(batch).item() for batch in batches] for key, train in entrants.items()}
    check_losses(losses, tolerance=1e-3)

    def turn(train: Train) -> float:
        return seconds(lambda: ([*map(train, batches)], xla_model.wait_device_ops()), 1)

    turns = [[turn(train) / len(batches) for train in entrants.values()] for _ in range(rounds)]
    ours, theirs = (1e3 * statistics.median(column) for column in zip(*turns, strict=True))
    low, middle, high = statistics.quantiles(b / a for a, b in turns)
    print(f"{name}: stepfn {ours:.1f} ms, by hand {theirs:.1f} ms; ", end="")
    print(f"by hand / stepfn: {middle:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    race("tiny-gpt")
    race("mlp")
