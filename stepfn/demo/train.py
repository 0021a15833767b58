"""Train a byte-level GPT. The same code runs in one process and under `torchrun`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import stepfn as sf
from stepfn import optim

from .model import CONTEXT, GPT
from .text import every_window, random_windows
from .world import World

BATCH_SIZE = 32  # windows per update, over all ranks


def loss_fn(model: GPT, windows: Tensor) -> sf.Loss:
    """Predict each byte from those before it."""
    inputs, targets = windows[:, :-1], windows[:, 1:]
    total = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    return sf.Loss(total, weight=targets.numel())


def train(
    text: Tensor, held_out: Tensor, world: World, *, updates: int, backend: str, precision: str
) -> tuple[GPT, float]:
    """The trained model, and its loss on the held-out text in nats per byte."""
    schedule = optim.warmup(optim.cosine(6e-3, updates, end=3e-4), updates // 20)
    optimizer = optim.adamw(schedule, betas=(0.9, 0.95), weight_decay=0.1, mask=is_matrix)

    grads = sf.grad(loss_fn)
    grads = sf.precision(grads, precision)
    grads = sf.all_reduce(grads)
    step = sf.optimize(grads, optim.chain(optim.clip_by_global_norm(1.0), optimizer))
    step = sf.skip_nonfinite(step)
    step = sf.compile(step, backend, donate=True)
    world.say(f"{step}\n")

    torch.manual_seed(0)
    state = step.init(GPT().to(world.device), seed=0)
    batches = random_windows(text, CONTEXT + 1, BATCH_SIZE, count=updates)
    with tqdm(batches, total=updates, unit="step", disable=world.rank > 0, mininterval=0.5) as bar:
        for index, windows in enumerate(bar):
            state, metrics = step(state, world.my_part(windows))
            if index % 20 == 0:  # Reading a metric waits for the device.
                bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)

    batches = map(world.my_part, every_window(held_out, CONTEXT + 1, BATCH_SIZE))
    return sf.to_module(state), sf.evaluate(sf.eval_step(grads), state, batches)["loss"]


def is_matrix(name: str) -> bool:
    """Biases and norms do not decay."""
    return name.endswith("weight") and "norm" not in name
