"""Two towers with a contrastive loss, as in CLIP, in the memory of one microbatch.

Each pair is compared with all others of the step, over all microbatches and ranks. For two ranks:
`torchrun --nproc-per-node 2 examples/two_towers.py`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import stepfn as sf
from stepfn import loop, optim

Pairs = tuple[Tensor, Tensor]


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 8))
        self.text = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 8))
        self.log_scale = nn.Parameter(torch.tensor(2.0))


def pairs(count: int) -> TensorDataset:
    """An image and its text are two views of one meaning."""
    meaning = torch.randn(count, 6)
    return TensorDataset(meaning @ torch.randn(6, 12), (meaning @ torch.randn(6, 10)).tanh())


def embed(model: Towers, batch: Pairs) -> Pairs:
    images, texts = batch
    return F.normalize(model.image(images)), F.normalize(model.text(texts))


def contrast(model: Towers, rows: Pairs) -> sf.Loss:
    images, texts = rows
    logits = model.log_scale.exp() * images @ texts.T
    own = torch.arange(len(logits), device=logits.device)
    loss = (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2
    return sf.Loss.from_mean(loss, len(own), {"recall": (logits.argmax(1) == own).float().mean()})


def build() -> sf.Step:
    grads = sf.all_reduce(sf.cached_grad(embed, contrast, microbatches=4))
    return sf.skip_nonfinite(sf.optimize(grads, optim.adamw(1e-2)))


def main(updates: int = 200) -> dict[str, float]:
    world = loop.join()
    torch.manual_seed(0)
    training, held_out = (
        DataLoader(part, batch_sampler=loop.Sampler(part, batch_size=64))
        for part in torch.utils.data.random_split(pairs(1280), [1024, 256])
    )
    step = build()
    state, _ = sf.fit(step, step.init(Towers().to(world.device)), training, max_updates=updates)
    return sf.evaluate(sf.eval_step(step.grads), state, held_out)


if __name__ == "__main__":
    print(main())
