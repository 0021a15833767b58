"""Set prediction in the manner of DETR: Hungarian matching, and a loss after every layer.

An "image" is a strip with up to three bumps, and the model lists their positions. The position
loss is divided by the count of objects over the whole step, with no collective in the loss.
It needs SciPy.
"""

from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim

Batch = dict[str, Any]
PIXELS, QUERIES, WIDTH = 32, 5, 128


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(PIXELS, WIDTH), nn.Linear(WIDTH, WIDTH)])
        self.head = nn.Linear(WIDTH, 2 * QUERIES)

    def forward(self, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
        """After each layer, each query's logit for being an object, and its position."""
        outputs = []
        for layer in self.layers:
            hidden = layer(hidden).relu()
            logits, offsets = self.head(hidden).chunk(2, dim=1)
            outputs.append((logits, torch.linspace(0.1, 0.9, QUERIES) + 0.1 * offsets))
        return outputs


def draw(size: int) -> Batch:
    objects = [torch.rand(count) for count in torch.randint(4, (size,)).tolist()]
    bumps = [(-400 * (torch.linspace(0, 1, PIXELS) - at[:, None]) ** 2).exp() for at in objects]
    return {"strips": torch.stack([bump.sum(0) for bump in bumps]), "objects": objects}


def count(batch: Batch) -> dict[str, int]:
    return {"images": len(batch["strips"]), "boxes": sum(map(len, batch["objects"]))}


def matched(logits: Tensor, positions: Tensor, objects: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Which queries stand for an object, and where it is."""
    found, targets = torch.zeros_like(logits), torch.zeros_like(positions)
    for row, at in enumerate(objects):
        costs = 10 * (positions[row, :, None] - at).abs() - logits[row, :, None].sigmoid()
        queries, chosen = linear_sum_assignment(costs.detach())
        found[row, queries], targets[row, queries] = 1, at[chosen]
    return found, targets


def loss_fn(model: Detector, batch: Batch) -> sf.Terms:
    terms = {}
    for layer, (logits, positions) in enumerate(model(batch["strips"])):
        found, targets = matched(logits, positions, batch["objects"])
        wrong = F.binary_cross_entropy_with_logits(logits, found, reduction="sum")
        terms[f"class_{layer}"] = sf.Term(wrong, per="images")
        terms[f"distance_{layer}"] = sf.Term(
            (found * (positions - targets).abs()).sum(), "boxes", 20
        )
    return sf.Terms(terms)


def main(updates: int = 300) -> dict[str, float]:
    torch.manual_seed(0)
    grads = sf.with_totals(sf.all_reduce(sf.accumulate(sf.grad(loss_fn), 2)), count)
    step = sf.optimize(grads, optim.adamw(optim.cosine(1e-2, updates)))

    first = state = step.init(Detector())
    for _ in range(updates):
        state, _ = step(state, draw(32))

    held_out = [draw(50) for _ in range(4)]
    before, after = (sf.evaluate(sf.eval_step(grads), s, held_out) for s in (first, state))
    return {name: after[name] / before[name] for name in ("class_1", "distance_1")}


if __name__ == "__main__":
    print("as a fraction of the untrained model's:", main())
