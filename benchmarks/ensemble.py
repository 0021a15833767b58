"""32 small MLPs as one step, against Python loops over them: `python -m benchmarks.ensemble`."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

import stepfn as sf

from .race import check_losses
from .scaling import DEVICE, in_turns, seconds
from .workloads import CLIP, LR, MLP, Batch, Vectors

MEMBERS, DEPTH, WIDTH, BATCH_SIZE = 32, 2, 32, 32

Train = Callable[[Batch], Tensor]


def plain_loop(models: list[nn.Module], compiled: bool) -> Train:
    models = copy.deepcopy(models)
    optimizers = [torch.optim.AdamW(model.parameters(), LR, fused=True) for model in models]
    forwards = [torch.compile(model) if compiled else model for model in models]

    def train(batch: Batch) -> Tensor:
        losses = []
        for model, forward, optimizer in zip(models, forwards, optimizers, strict=True):
            optimizer.zero_grad()
            losses.append(forward(*batch))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
        return torch.stack(losses).detach()

    return train


def with_stepfn(models: list[nn.Module], backend: str, stacked: bool) -> Train:
    plain = sf.make_step(lambda model, batch: model(*batch), sf.optim.adamw(LR), clip=CLIP)
    states = [plain.init(model) for model in models]
    states = [sf.stack(states)] if stacked else states
    step = sf.compile(sf.vmap(plain) if stacked else plain, backend, donate=True)

    def train(batch: Batch) -> Tensor:
        results = [step(state, batch) for state in states]
        states[:] = [state for state, _ in results]
        return torch.stack([metrics["loss"] for _, metrics in results]).flatten()

    return train


def main() -> None:
    torch.manual_seed(0)
    models: list[nn.Module] = [MLP(DEPTH, WIDTH).to(DEVICE) for _ in range(MEMBERS)]
    draws = [Vectors(WIDTH)(BATCH_SIZE) for _ in range(8)]
    batches = [(x.to(DEVICE), y.to(DEVICE)) for x, y in draws]
    entrants = {
        "vmap, compiled": with_stepfn(models, "auto", stacked=True),
        "vmap, eager": with_stepfn(models, "eager", stacked=True),
        "loop over compiled steps": with_stepfn(models, "auto", stacked=False),
        "plain loop": plain_loop(models, compiled=False),
        "plain loop, torch.compile": plain_loop(models, compiled=True),
    }
    losses = {name: torch.cat([*map(train, batches)]).tolist() for name, train in entrants.items()}
    check_losses(losses, tolerance=1e-3)

    def timer(train: Train) -> Callable[[], float]:
        return lambda: seconds(lambda: [*map(train, batches)], 1) / len(batches)

    times = in_turns(*map(timer, entrants.values()))
    for name, time in zip(entrants, times, strict=True):
        print(f"{name}: {1e3 * time:.2f} ms, {time / times[0]:.1f} times the first")


if __name__ == "__main__":
    main()
