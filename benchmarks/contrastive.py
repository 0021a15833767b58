"""`cached_grad` against one pass over the whole batch: `python -m benchmarks.contrastive`."""

import argparse
import statistics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepfn as sf

from .scaling import DEVICE, seconds
from .worker import peak_during

DEPTH, WIDTH, EMBEDDING, TOKENS, MICROBATCH = 4, 128, 32, 128, 32

Pairs = tuple[Tensor, Tensor]


def tower() -> nn.Module:
    layers = [layer for _ in range(DEPTH) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(WIDTH, EMBEDDING))


def embed(model: nn.ModuleList, batch: Pairs) -> Pairs:
    left, right = (F.normalize(net(x).mean(1)) for net, x in zip(model, batch, strict=True))
    return left, right


def contrast(model: nn.ModuleList, rows: Pairs) -> Tensor:
    logits = 10 * rows[0] @ rows[1].T
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def compare(model: nn.ModuleList, microbatches: int, tokens: int, rounds: int) -> str:
    left, right = (torch.randn(microbatches * MICROBATCH, tokens, WIDTH).to(DEVICE) for _ in model)
    batch, grads = (left, right), sf.cached_grad(embed, contrast, microbatches)
    state = grads.init(model)

    def plain() -> list[Tensor]:
        loss = contrast(model, embed(model, batch))
        return list(torch.autograd.grad(loss, list(model.parameters())))

    def cached() -> list[Tensor]:
        return list(grads(state, batch).mean().values())

    ours, theirs = (torch.cat([x.flatten() for x in work()]) for work in (cached, plain))
    if not (ours - theirs).norm() < 1e-3 * theirs.norm():
        raise SystemExit("cached_grad and the plain pass do not give the same gradient.")

    peaks = [f"{peak_during(work, DEVICE) / 2**20:.1f}" for work in (plain, cached)]
    ratios = [seconds(cached, 1) / seconds(plain, 1) for _ in range(rounds)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    cells = [microbatches, len(left), *peaks, f"{median:.2f} ({low:.2f} to {high:.2f})"]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=TOKENS, help="in each example")
    parser.add_argument("--rounds", type=int, default=15, help="timed turns, at least 2")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = nn.ModuleList([tower(), tower()]).to(DEVICE)
    print("| Microbatches | Pairs | Plain, peak MiB | `cached_grad`, peak MiB | Time / plain |")
    print("|---|---|---|---|---|")
    for microbatches in (1, 10):
        print(compare(model, microbatches, options.tokens, options.rounds))


if __name__ == "__main__":
    main()
