"""LoRA fine-tuning of SmolLM2 on chats, with peft: `python examples/lora.py [FOLDER]`.

Stop it at any time and run it again, and it resumes. It needs `transformers` and `peft`, and
downloads the model (270 MB) from Hugging Face.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepfn as sf
from stepfn import loop, optim

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PADDED = {"attention_mask": ["input_ids", "labels"]}

Chat = list[dict[str, str]]


def chat(first: int, last: int) -> Chat:
    """The task is to count in a set form, which the base model does not know."""
    numbers = " > ".join(str(number) for number in range(first, last + 1))
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Count from {first} to {last}."},
        {"role": "assistant", "content": f"Here: {numbers}!"},
    ]


def encode(tokenizer: Any, chats: list[Chat]) -> Any:
    """A padded batch, with labels for the answers alone."""
    template = tokenizer.apply_chat_template
    batch = template(chats, padding=True, return_tensors="pt", return_dict=True)
    prompts = template([own[:-1] for own in chats], add_generation_prompt=True, return_dict=True)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for labels, prompt in zip(batch["labels"], prompts["input_ids"], strict=True):
        labels[: len(prompt)] = -100
    return batch


def loss_fn(model: Any, batch: Any) -> sf.Loss:
    count = (batch["labels"][:, 1:] != -100).sum()  # The model shifts the labels by one.
    return sf.Loss.from_mean(model(**batch, use_cache=False).loss, count)


def answer(model: Any, tokenizer: Any, own: Chat) -> str:
    options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
    prompt = tokenizer.apply_chat_template(own[:-1], **options).to(model.device)
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    return str(
        tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    )


def main(folder: Path, updates: int = 20) -> loop.History:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="right")
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    rank, size, device = loop.join()
    model.to(device).train()

    chats = [chat(first, first + more) for first in range(3, 30) for more in (1, 2, 4, 9)]
    held_out = [chat(1, 3), chat(2, 5)]
    sampler = loop.Sampler(chats, batch_size=4)
    data: Any = DataLoader(chats, batch_sampler=sampler, collate_fn=lambda x: encode(tokenizer, x))  # type: ignore[arg-type]

    step = sf.make_step(loss_fn, optim.adamw(3e-3), clip=1.0, trim=PADDED, head="lm_head")

    def validate(state: sf.TrainState) -> dict[str, float]:
        share = [encode(tokenizer, held_out)][rank::size]
        scores = sf.evaluate(sf.eval_step(step.grads), state, share)
        reply = sf.forward(lambda model, own: answer(model, tokenizer, own))
        right = [reply(state, own) == own[-1]["content"] for own in held_out]
        return {"loss": scores["loss"], "right": sum(right) / len(right)}

    state, history = sf.fit(
        step,
        step.init(model, share_frozen=True),
        data,
        max_updates=updates,
        validation=loop.Validation(validate, every=10),
        checkpoint_dir=folder / "checkpoints",
        checkpoint_every=5,
        save_frozen=False,
        log_every=5,
    )
    sf.to_module(state, share_frozen=True).save_pretrained(folder / "adapter")
    return history


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "lora-run"))
