"""GRPO with LoRA teaches a tiny language model to echo: `python examples/grpo.py [FOLDER]`.

Stop it at any time and run it again, and it goes on with the rollouts that it would have made. It
needs `transformers` and `peft`.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import stepfn as sf
from stepfn import loop, optim

WORDS, PROMPTS, GROUP, LENGTH, KL = 6, 16, 8, 3, 0.01


def language_model() -> Any:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=1, initializer_range=0.2, eos_token_id=None, **sizes
    )
    return get_peft_model(LlamaForCausalLM(config), LoraConfig(r=8, target_modules="all-linear"))


def log_probs(model: Any, tokens: Tensor) -> Tensor:
    """Of each token after the prompt, which is one word."""
    logits: Tensor = model(tokens[:, :-1], use_cache=False).logits
    return logits.log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]


def roll_out(model: Any, prompts: Tensor) -> tuple[Tensor, Tensor]:
    """A group of answers to each prompt, and what the base model thinks of them."""
    prompts = prompts.repeat_interleave(GROUP, 0)
    options = {"attention_mask": torch.ones_like(prompts), "do_sample": True}
    tokens = model.generate(prompts, max_new_tokens=LENGTH, **options)
    with model.disable_adapter():
        return tokens, log_probs(model, tokens)


def loss_fn(model: Any, batch: tuple[Tensor, Tensor, Tensor]) -> sf.Loss:
    """Each rollout makes one update, so the ratio to the old policy is 1, and needs no clip."""
    tokens, reference, advantage = batch
    own = log_probs(model, tokens)
    divergence = (reference - own).exp() - (reference - own) - 1
    return sf.Loss((KL * divergence - advantage[:, None] * own).sum(), weight=own.numel())


def main(folder: Path, updates: int = 60) -> list[Tensor]:
    """The rollouts that this run has made."""
    torch.manual_seed(0)
    step = sf.make_step(loss_fn, optim.adamw(4e-3), clip=1.0, head="lm_head")
    sample = sf.forward(roll_out)
    state, rollouts = step.init(language_model(), share_frozen=True), []
    with loop.Checkpoints(folder, frozen=False) as checkpoints:
        state, _ = checkpoints.resume(state) or (state, None)
        for number in range(int(state.counters.steps), updates):
            with sf.seeded(state, "rollout"):  # which makes it a function of the state
                tokens, reference = sample(state, torch.randint(WORDS, (PROMPTS, 1)))
            groups = reward(tokens).view(PROMPTS, GROUP)
            advantage = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)
            state, _ = step(state, (tokens, reference, advantage.flatten()))
            rollouts.append(tokens)
            if number % 10 == 9:
                checkpoints.save(state)
    return rollouts


def reward(tokens: Tensor) -> Tensor:
    """The share of an answer's words that repeat its prompt."""
    return (tokens[:, 1:] == tokens[:, :1]).float().mean(1)


if __name__ == "__main__":
    for made in main(Path(sys.argv[1] if len(sys.argv) > 1 else "grpo-run")):
        print(f"{reward(made).mean():.2f}")
