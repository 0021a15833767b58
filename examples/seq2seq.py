"""Reversing digits, with a likelihood term per token and a self-critical reward term per sentence.

Each term has its own denominator, so the mix is the same for any count of microbatches or ranks.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim

Batch = dict[str, Tensor]
PAD, SYMBOLS, LONGEST = 0, 8, 4


class Translator(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(SYMBOLS, width), nn.Linear(width, SYMBOLS)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.GRU(width, width, batch_first=True)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The logits of each target token, given those before it."""
        _, memory = self.encoder(self.embed(source))
        logits: Tensor = self.head(self.decoder(self.embed(F.pad(target, (1, -1))), memory)[0])
        return logits

    @torch.no_grad()
    def decode(self, source: Tensor, sample: bool) -> Tensor:
        _, memory = self.encoder(self.embed(source))
        tokens = [torch.full_like(source[:, :1], PAD)]
        for _ in range(LONGEST):
            hidden, memory = self.decoder(self.embed(tokens[-1]), memory)
            logits = self.head(hidden[:, 0])
            tokens.append(logits.softmax(1).multinomial(1) if sample else logits.argmax(1, True))
        return torch.cat(tokens[1:], dim=1)


def draw(size: int) -> Batch:
    real = torch.arange(LONGEST) < torch.randint(1, LONGEST + 1, (size, 1))
    target = torch.randint(1, SYMBOLS, (size, LONGEST)) * real
    return {"source": target.flip(1), "target": target}


def count(batch: Batch) -> dict[str, Tensor | int]:
    return {"tokens": (batch["target"] != PAD).sum(), "sentences": len(batch["target"])}


def loss_fn(model: Translator, batch: Batch) -> sf.Terms:
    source, target = batch["source"], batch["target"]
    real = target != PAD

    def surprise(tokens: Tensor) -> Tensor:
        return (F.cross_entropy(model(source, tokens).mT, tokens, reduction="none") * real).sum(1)

    def reward(tokens: Tensor) -> Tensor:
        return ((tokens == target) & real).sum(1) / real.sum(1)

    sampled, baseline = model.decode(source, True), reward(model.decode(source, False))
    critical = ((reward(sampled) - baseline) * surprise(sampled)).sum()
    terms = {
        "nll": sf.Term(surprise(target).sum(), per="tokens"),
        "self_critical": sf.Term(critical, per="sentences", coefficient=0.1),
    }
    return sf.Terms(terms, {"reward": sf.Mean(baseline.sum(), len(target))})


def main(updates: int = 200) -> dict[str, float]:
    torch.manual_seed(0)
    grads = sf.with_totals(sf.all_reduce(sf.accumulate(sf.grad(loss_fn), 2)), count)
    step = sf.optimize(grads, optim.chain(optim.clip_by_global_norm(1.0), optim.adam(1e-2)))

    state = step.init(Translator())
    for _ in range(updates):
        state, _ = step(state, draw(64))

    validate = sf.derive(sf.eval_step(grads), lambda metrics: {"perplexity": metrics["nll"].exp()})
    result = sf.evaluate(validate, state, [draw(100) for _ in range(5)])
    return {"perplexity": result["perplexity"], "reward": result["reward"]}


if __name__ == "__main__":
    print(main())
