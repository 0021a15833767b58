"""BYOL: a student predicts what its own moving average makes of another view of the example.

A point's class shows in 4 of its 16 features. The augmentation draws the other, louder ones anew.
"""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim

Views = tuple[Tensor, Tensor]
CLASSES, CLUTTER = 4, 12


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 16)
    )


class Byol(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.student, self.predictor = mlp(CLASSES + CLUTTER), mlp(16)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)


def view(labels: Tensor) -> Tensor:
    signal = 2 * F.one_hot(labels, CLASSES) + 0.2 * torch.randn(len(labels), CLASSES)
    return torch.cat([signal, 2 * torch.randn(len(labels), CLUTTER)], dim=1)


def batches(size: int = 128) -> Iterator[Views]:
    while True:
        labels = torch.randint(CLASSES, (size,))
        yield view(labels), view(labels)


def loss_fn(model: Byol, views: Views) -> Tensor:
    guesses = torch.stack([model.predictor(model.student(x)) for x in views])
    targets = torch.stack([model.teacher(x) for x in views]).flip(0)
    return 2 - 2 * F.cosine_similarity(guesses, targets, dim=2).mean()


def build(updates: int) -> sf.Step:
    step = sf.make_step(loss_fn, optim.adamw(1e-2))
    return sf.track(step, "student", "teacher", decay=optim.cosine(0.9, updates, end=1.0))


def probe(state: sf.TrainState) -> float:
    """How often a point's nearest neighbour, as the student sees them, is of its class."""
    labels = torch.randint(CLASSES, (500,))
    features = sf.to_module(state).eval().student(view(labels)).detach()
    nearest = torch.cdist(features, features).fill_diagonal_(torch.inf).argmin(1)
    return (labels[nearest] == labels).float().mean().item()


def main(updates: int = 300) -> dict[str, float]:
    torch.manual_seed(0)
    step = build(updates)
    first = step.init(Byol())
    last, _ = sf.fit(step, first, batches(), max_updates=updates)
    return {"before": probe(first), "after": probe(last)}


if __name__ == "__main__":
    print(main())
