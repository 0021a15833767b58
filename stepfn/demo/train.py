"""Train a byte-level GPT. The same code runs in one process and under `torchrun`."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

import stepfn as sf
from stepfn import loop, optim
from stepfn.demo.model import CONTEXT, GPT
from stepfn.demo.text import every_window

BATCH_SIZE = 32  # windows per update, over all ranks
MOST_VALIDATED = 2**17  # bytes of the held-out text, so that a large file validates in seconds


def loss_fn(model: GPT, windows: Tensor) -> sf.Loss:
    """Predict each byte from those before it."""
    inputs, targets = windows[:, :-1].long(), windows[:, 1:].long()
    total = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    return sf.Loss(total, weight=targets.numel(), metrics={"tokens": sf.Sum(targets.numel())})


def train(
    text: Tensor, held_out: Tensor, *, updates: int, backend: str, precision: str, out: Path | None
) -> tuple[GPT, float]:
    """The trained model, and its loss on the held-out text in nats per byte."""
    world = loop.join()
    schedule = optim.warmup(optim.cosine(6e-3, updates, end=3e-4), updates // 20)
    optimizer = optim.adamw(schedule, betas=(0.9, 0.95), weight_decay=0.1, mask=is_matrix)

    grads = sf.grad(loss_fn)
    grads = sf.precision(grads, precision)
    grads = sf.all_reduce(grads)
    step = sf.optimize(grads, optim.chain(optim.clip_by_global_norm(1.0), optimizer))
    step = sf.skip_nonfinite(step)
    step = sf.compile(step, backend, donate=True)

    windows: Any = text.unfold(0, CONTEXT + 1, 1)  # every run of that many bytes, as a view
    sampler = loop.Sampler(windows, BATCH_SIZE, drop_last=True)
    batches = list(every_window(held_out[:MOST_VALIDATED], CONTEXT + 1, BATCH_SIZE))

    torch.manual_seed(0)
    state, history = sf.fit(
        step,
        step.init(GPT().to(world.device), seed=0),
        DataLoader(windows, batch_sampler=sampler),
        max_updates=updates,
        validation=loop.Validation(batches[world.rank :: world.size], every=200),
        checkpoint_dir=out and out / "checkpoints",
        checkpoint_every=100,
        log=[loop.JsonLines(out / "log.jsonl")] if out else [],
        log_every=20,
    )
    return sf.to_module(state), history.validations[-1]["loss"]


def is_matrix(name: str) -> bool:
    """Biases and norms do not decay."""
    return name.endswith("weight") and "norm" not in name
