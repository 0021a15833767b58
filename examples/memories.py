"""A language model with memories, in fp16, on data that is sometimes corrupt.

Each stream repeats a phrase that is longer than a microbatch, so only the carried memory can tell
what comes next. Each call takes one microbatch, and every second call updates.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim

Batch = dict[str, Tensor]
SYMBOLS, STREAMS, LENGTH, WIDTH = 8, 16, 4, 32


class Model(nn.Module):
    """One attention layer over the last microbatch's hidden states and this one's."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(SYMBOLS, WIDTH), nn.Linear(WIDTH, SYMBOLS)
        self.attention = nn.Parameter(torch.zeros(LENGTH, 2 * LENGTH))

    def forward(self, tokens: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.embed(tokens)
        future = torch.ones_like(self.attention).triu(LENGTH + 1).bool()
        weights = self.attention.masked_fill(future, -torch.inf).softmax(1)
        return self.head(weights @ torch.cat([memory, hidden], dim=1)), hidden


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

    state, dropped = step.init(Model(), carry=torch.zeros(STREAMS, LENGTH, WIDTH)), 0
    for batch in microbatches(calls):
        state, metrics = step(state, batch)
        dropped += int(metrics["dropped"])

    loss = sf.evaluate(sf.eval_step(grads), state, microbatches(24))["loss"]
    return {"loss": loss, "dropped": dropped, "loss_scale": metrics["loss_scale"].item()}


if __name__ == "__main__":
    print(main())
