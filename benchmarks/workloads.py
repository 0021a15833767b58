"""The models and data that every entrant trains. Each model maps `(x, y)` to a mean loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LR, BETAS, EPS, WEIGHT_DECAY, CLIP = 3e-4, (0.9, 0.95), 1e-8, 0.1, 1.0

Batch = tuple[Tensor, Tensor]


class MLP(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, 16)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for layer in self.hidden:
            x = layer(x).relu()
        return F.cross_entropy(self.head(x), y)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        out: Tensor = x + self.down(F.gelu(self.up(self.norm2(x))))
        return out


class GPT(nn.Module):
    def __init__(self, depth: int, width: int, heads: int, context: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocabulary, width), nn.LayerNorm(width)
        self.positions = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = self.norm(self.blocks(self.tokens(x) + self.positions))
        return F.cross_entropy(F.linear(hidden, self.tokens.weight).flatten(0, 1), y.flatten())


class HuggingFace(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        loss: Tensor = self.model(x, labels=y).loss
        return loss


def resnet50() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = HuggingFace(ResNetForImageClassification(ResNetConfig(num_labels=1000)))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def bert_base() -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    # Without dropout, so that the entrants' losses can be compared.
    config = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return HuggingFace(BertForMaskedLM(config))


@dataclass(frozen=True)
class Vectors:
    width: int

    def __call__(self, size: int) -> Batch:
        return torch.randn(size, self.width), torch.randint(16, (size,))


@dataclass(frozen=True)
class Tokens:
    context: int
    vocabulary: int

    def __call__(self, size: int) -> Batch:
        x, y = (torch.randint(self.vocabulary, (size, self.context)) for _ in range(2))
        return x, y


def images(size: int) -> Batch:
    pixels = torch.randn(size, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return pixels, torch.randint(1000, (size,))


class Workload(NamedTuple):
    build: Callable[..., nn.Module]
    sizes: tuple[int, ...]
    draw: Callable[[int], Batch]
    batch_size: int  # of one microbatch
    microbatches: int = 1

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build(*self.sizes)

    def windows(self, device: torch.device, count: int = 16) -> list[list[Batch]]:
        """The microbatches of `count` steps, which a race goes through again and again."""
        torch.manual_seed(1)
        drawn = [
            [self.draw(self.batch_size) for _ in range(self.microbatches)] for _ in range(count)
        ]
        return [[(x.to(device), y.to(device)) for x, y in window] for window in drawn]


WORKLOADS = {
    "mlp": Workload(MLP, (4, 512), Vectors(512), 256),
    "tiny-gpt": Workload(GPT, (2, 64, 2, 32, 256), Tokens(32, 256), 8),
    "gpt-11m": Workload(GPT, (6, 384, 6, 256, 512), Tokens(256, 512), 16),
    "gpt2": Workload(GPT, (12, 768, 12, 1024, 50304), Tokens(1024, 50304), 8),
    "gpt2x4": Workload(GPT, (12, 768, 12, 1024, 50304), Tokens(1024, 50304), 8, 4),
    "resnet50": Workload(resnet50, (), images, 64),
    "bert-base": Workload(bert_base, (), Tokens(128, 30522), 32),
}
