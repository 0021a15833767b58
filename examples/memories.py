"""A language model with memories, in fp16, on data that is sometimes corrupt.

Each stream repeats a phrase that is longer than a microbatch, so only the carried memory can tell
what comes next. Each call takes one microbatch, and every second call updates.

The memory starts empty and grows to a limit. A carry keeps its shape, so it has room for the limit
from the start, and a mask says which places are filled.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim

Batch = dict[str, Tensor]
SYMBOLS, STREAMS, LENGTH, LIMIT, WIDTH = 8, 16, 4, 6, 32


class Memory(NamedTuple):
    states: Tensor  # the newest last
    filled: Tensor


def empty_memory() -> Memory:
    return Memory(torch.zeros(STREAMS, LIMIT, WIDTH), torch.zeros(LIMIT, dtype=torch.bool))


class Model(nn.Module):
    """One attention layer over the remembered hidden states and this microbatch's."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(SYMBOLS, WIDTH), nn.Linear(WIDTH, SYMBOLS)
        self.attention = nn.Parameter(torch.zeros(LENGTH, LIMIT + LENGTH))

    def forward(self, tokens: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        states = torch.cat([memory.states, self.embed(tokens)], dim=1)
        filled = torch.cat([memory.filled, memory.filled.new_ones(LENGTH)])
        future = torch.ones_like(self.attention).triu(LIMIT + 1).bool()
        weights = self.attention.masked_fill(future | ~filled, -torch.inf).softmax(1)
        return self.head(weights @ states), Memory(states[:, -LIMIT:], filled[-LIMIT:])


def microbatches(count: int) -> Iterator[Batch]:
    for index in range(count):
        if index % 24 == 0:
            text = torch.randint(SYMBOLS, (STREAMS, LENGTH + 1)).repeat(1, 24)
        window = text[:, index % 24 * LENGTH :][:, : LENGTH + 1]
        gain = torch.full((STREAMS, 1), torch.nan if index % 50 == 49 else 1.0)
        yield {"tokens": window[:, :-1], "targets": window[:, 1:], "gain": gain}


def loss_fn(model: Model, batch: Batch, context: sf.Context) -> sf.Loss:
    logits, memory = model(batch["tokens"], context.carry)
    losses = F.cross_entropy(logits.mT, batch["targets"], reduction="none") * batch["gain"]
    return sf.Loss(losses.sum(), weight=losses.numel(), carry=memory)


def main(calls: int = 400) -> dict[str, float]:
    torch.manual_seed(0)
    grads = sf.precision(sf.grad(loss_fn), "fp16", sf.DynamicScale(2.0**20, hysteresis=2))
    grads = sf.drop_nonfinite(grads)
    step = sf.optimize(grads, optim.chain(optim.clip_by_global_norm(1.0), optim.adam(5e-2)))
    step = sf.accumulate_calls(sf.skip_nonfinite(step), 2)

    state, dropped = step.init(Model(), carry=empty_memory()), 0
    for batch in microbatches(calls):
        state, metrics = step(state, batch)
        dropped += int(metrics["dropped"])

    loss = sf.evaluate(sf.eval_step(grads), state, microbatches(24))["loss"]
    return {"loss": loss, "dropped": dropped, "loss_scale": metrics["loss_scale"].item()}


if __name__ == "__main__":
    print(main())
