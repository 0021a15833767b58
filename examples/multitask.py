"""One encoder, two classification heads, a confusion matrix, and pruning as it trains.

Each point has a quadrant. Only some have a label for the second task, whether they lie in a ring.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim

Batch = dict[str, Tensor]
UNLABELLED = -100


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.quadrant, self.ring = nn.Linear(64, 4), nn.Linear(64, 2)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.encoder(points)
        return self.quadrant(hidden), self.ring(hidden)


def draw(size: int) -> Batch:
    points = torch.randn(size, 2)
    ring = torch.where(torch.rand(size) < 0.3, (points.norm(dim=1) > 1.2).long(), UNLABELLED)
    return {"points": points, "quadrant": (points[:, 0] > 0) + 2 * (points[:, 1] > 0), "ring": ring}


def count(batch: Batch) -> Batch:
    return {name + "s": (batch[name] != UNLABELLED).sum() for name in ("quadrant", "ring")}


def loss_fn(model: Classifier, batch: Batch) -> sf.Terms:
    quadrant, ring = model(batch["points"])
    pairs = F.one_hot(4 * batch["quadrant"] + quadrant.argmax(1), 16)
    terms = {
        "quadrant": sf.Term(
            F.cross_entropy(quadrant, batch["quadrant"], reduction="sum"), "quadrants"
        ),
        "ring": sf.Term(F.cross_entropy(ring, batch["ring"], reduction="sum"), "rings", 0.5),
    }
    metrics = {
        "confusion": sf.Sum(pairs.sum(0).view(4, 4)),
        "ring_accuracy": sf.Mean((ring.argmax(1) == batch["ring"]).sum(), count(batch)["rings"]),
        "scores": sf.Concat(ring.softmax(1)[:, 1]),
    }
    return sf.Terms(terms, metrics)


def f1(metrics: Batch) -> Batch:
    confusion = metrics["confusion"]
    return {"macro_f1": (2 * confusion.diag() / (confusion.sum(0) + confusion.sum(1))).mean()}


def main(updates: int = 300) -> dict[str, float]:
    torch.manual_seed(0)
    grads = sf.with_totals(sf.accumulate(sf.grad(loss_fn), 2), count)
    step = sf.skip_nonfinite(sf.optimize(grads, optim.adamw(1e-2)))
    step = sf.prune(step, optim.linear(0, 0.8, updates // 2), params="encoder.2.weight", every=10)

    state = step.init(Classifier())
    for _ in range(updates):
        state, _ = step(state, draw(64))

    result = sf.evaluate(sf.derive(sf.eval_step(grads), f1), state, [draw(100) for _ in range(10)])
    print(torch.tensor(result["confusion"]))
    pruned = (state.params["encoder.2.weight"] == 0).float().mean().item()
    return {
        "macro_f1": result["macro_f1"],
        "ring_accuracy": result["ring_accuracy"],
        "pruned": pruned,
    }


if __name__ == "__main__":
    print(main())
