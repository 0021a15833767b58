"""LoRA fine-tuning of DistilGPT2, with padded microbatches and activation checkpointing.

It prints its losses beside those of the plain PyTorch loop. It needs `transformers`, and downloads
`distilbert/distilgpt2` (350 MB) from Hugging Face.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepfn as sf
from stepfn import optim

NAME = "distilbert/distilgpt2"
TEXTS = [
    "A step is a function.",
    "The state goes in, and a new state comes out, with the metrics beside it.",
    "Padding adds nothing.",
    "A skipped step moves no weight, no moment and no schedule.",
]


class LowRank(nn.Module):
    """A frozen layer, plus a trained correction of low rank."""

    def __init__(self, layer: nn.Module, inputs: int, outputs: int, rank: int = 4) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Parameter(torch.randn(inputs, rank) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.layer(x) + x @ self.down @ self.up
        return result


def load() -> tuple[Any, Any]:
    # Without dropout, so that the two loops can be compared.
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model.requires_grad_(False).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for block in model.transformer.h:
        block.attn.c_attn = LowRank(block.attn.c_attn, *block.attn.c_attn.weight.shape)

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model, batch


def loss_fn(model: Any, batch: Any) -> sf.Loss:
    targets = (batch["labels"][:, 1:] != -100).sum()  # The model shifts the labels by one.
    return sf.Loss.from_mean(model(**batch, use_cache=False).loss, targets)


def main(updates: int = 10) -> list[tuple[float, float]]:
    torch.manual_seed(0)
    model, batch = load()
    step = sf.make_step(loss_fn, optim.adamw(3e-3), microbatches=2, clip=1.0)
    state = step.init(model)

    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, 3e-3), []
    for _ in range(updates):
        state, metrics = step(state, batch)

        optimizer.zero_grad()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        losses.append((metrics["loss"].item(), loss.item()))
    return losses


if __name__ == "__main__":
    for ours, plain in main():
        print(f"stepfn {ours:.5f}   plain loop {plain:.5f}")
