"""Losses on tokens, with their logits held and not: `python -m benchmarks.logits [LOSS ...]`.

The model is a head alone. Each entrant computes the loss, and leaves the gradients of the head and
of its input in `.grad`. The memory is the most that its tensors hold at once, those included.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepfn as sf

from .race import check_losses
from .scaling import DEVICE
from .worker import peak_during

PEER_CHUNKS = 128, 256, 512, 1024, 2048


class Heads(nn.Module):
    """The hidden states are a parameter, so that they get a gradient as a model's would."""

    def __init__(self, tokens: int, vocabulary: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(8, tokens // 8, width))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.teacher = nn.Linear(width, vocabulary, bias=False).requires_grad_(False)

    def forward(self, labels: Tensor, by_teacher: bool = False) -> Tensor:
        hidden = self.hidden[:, : labels.shape[1]]
        logits: Tensor = self.teacher(hidden.detach()) if by_teacher else self.head(hidden)
        return logits.float()


def cross_entropy(model: Heads, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(labels).flatten(0, 1), labels.flatten())


def grpo(model: Heads, labels: Tensor) -> Tensor:
    def scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = logits.log_softmax(-1)
        return log_probs.gather(-1, labels[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)

    log_probs, entropy = sf.per_token(scores, model(labels), labels)
    ratio = (log_probs - log_probs.detach()).exp()
    advantages = torch.linspace(-1, 2, 8, device=labels.device)[:, None]
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return -(gain + 0.01 * entropy).mean()


def dpo(model: Heads, labels: Tensor) -> Tensor:
    def margin(logits: Tensor) -> Tensor:
        chosen, rejected = logits.log_softmax(-1).gather(-1, labels[..., None]).sum((1, 2)).chunk(2)
        return chosen - rejected

    with torch.no_grad():
        reference = margin(model(labels, by_teacher=True))
    return -F.logsigmoid(0.1 * (margin(model(labels)) - reference)).mean()


def distillation(model: Heads, labels: Tensor) -> Tensor:
    def divergence(student: Tensor, teacher: Tensor) -> Tensor:
        pair = student.log_softmax(-1), teacher.log_softmax(-1)
        return F.kl_div(*pair, reduction="none", log_target=True).sum(-1)

    return sf.per_token(divergence, model(labels), model(labels, by_teacher=True)).mean()


LOSSES = {"cross-entropy": cross_entropy, "grpo": grpo, "dpo": dpo, "distillation": distillation}


def by_torch(rows: int, model: Heads, labels: Tensor) -> Tensor:
    hidden = model.hidden[:, : labels.shape[1]].flatten(0, 1)
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    return F.linear_cross_entropy(hidden, model.head.weight, labels.flatten(), options=options)


def entrants(name: str) -> dict[str, Callable[[Heads, Tensor], Tensor]]:
    loss_fn = LOSSES[name]
    heads = ["head", "teacher"] if name in ("dpo", "distillation") else ["head"]
    # With a weight of its own, a loss needs no trial.
    fused = sf.as_loss(sf.fuse_head(sf.grad(lambda *args: sf.Loss(loss_fn(*args), 1)), heads))
    found: dict[str, Any] = {"plain": loss_fn, "stepfn": lambda *args: fused(*args)[0]}
    if name == "cross-entropy" and hasattr(F, "linear_cross_entropy"):
        found |= {f"torch, {n} rows": functools.partial(by_torch, n) for n in PEER_CHUNKS}
    return found


def race(
    name: str, model: Heads, labels: Tensor, rounds: int, bf16: bool = False
) -> dict[str, tuple[float, int]]:
    """Each entrant's median seconds, and its peak bytes."""
    runners, times, losses = entrants(name), dict[str, list[float]](), dict[str, list[float]]()

    def work(entrant: str, labels: Tensor = labels) -> float:
        start = time.perf_counter()
        with torch.autocast(labels.device.type, torch.bfloat16, enabled=bf16):
            loss = runners[entrant](model, labels)
        loss.backward()
        losses[entrant] = [loss.item()]  # which waits for the backward pass too
        model.zero_grad()
        return time.perf_counter() - start

    peaks = {}
    for entrant in runners:
        work(entrant, labels[:, :2])  # A first call copies the parameters, to check them.
        peaks[entrant] = peak_during(functools.partial(work, entrant), labels.device)
    for _ in range(rounds):
        for entrant in runners:
            times.setdefault(entrant, []).append(work(entrant))
    check_losses(losses, 2e-2 if bf16 else 1e-3)
    return {entrant: (statistics.median(times[entrant]), peaks[entrant]) for entrant in runners}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="*", help=f"of {[*LOSSES]}; by default all")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=128_000)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bf16", action="store_true", help="under autocast")
    parser.add_argument("--frozen", action="store_true", help="a frozen head, as under LoRA")
    options = parser.parse_args()

    torch.manual_seed(0)
    with DEVICE:
        model = Heads(options.tokens, options.vocabulary, options.width)
        labels = torch.randint(options.vocabulary, model.hidden.shape[:2])
    model.head.requires_grad_(not options.frozen)
    print("| Loss | Entrant | ms | Of plain | MiB | Of plain |\n|---|---|---|---|---|---|")
    for name in options.losses or LOSSES:
        results = race(name, model, labels, options.rounds, options.bf16)
        for entrant, (seconds, peak) in results.items():
            took, held = seconds / results["plain"][0], peak / results["plain"][1]
            figures = f"{seconds * 1e3:,.1f} | {took:.2f} | {peak / 2**20:,.0f} | {held:.2f}"
            print(f"| {name} | {entrant} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
