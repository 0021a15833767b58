"""Fine-tuning on padded text: `python -m benchmarks.finetune [WORKLOAD ...]`.

The batches are paragraphs of Python's help text, padded to the longest. Each entrant runs in a
process of its own, so that its peak memory is its own.

`random-lora` is for a GPU, and downloads nothing: its model and its tokens are made at random.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

import stepfn as sf

from .race import check_losses
from .scaling import DEVICE

EXAMPLES, LONGEST, LR = 16, 128, 1e-4
MASKS = {"attention_mask": ["input_ids", "labels"]}

Batch = dict[str, Tensor]
Train = Callable[[Batch], float]


class Workload(NamedTuple):
    model: str | None  # or one made at random
    masked: bool = False  # or else causal, with the first third of each text as its prompt
    lora: bool = False
    padded: bool = True


WORKLOADS = {
    "distilgpt2": Workload("distilbert/distilgpt2"),
    "distilbert": Workload("distilbert/distilbert-base-uncased", masked=True),
    "smollm2-lora": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", lora=True),
    "unpadded": Workload("distilbert/distilgpt2", padded=False),
    "random-lora": Workload(None, lora=True),
}
# The sizes of Llama 3.2 1B.
LLAMA: Any = {"vocab_size": 128_256, "num_hidden_layers": 16, "tie_word_embeddings": True}
LLAMA |= {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}


def load(workload: Workload) -> Any:
    """Without dropout, so that the entrants' losses can be compared."""
    torch.manual_seed(0)
    auto = hf.AutoModelForMaskedLM if workload.masked else hf.AutoModelForCausalLM
    if workload.model is None:
        with DEVICE:
            model = auto.from_config(hf.LlamaConfig(**LLAMA), dtype=torch.bfloat16)
    else:
        model = auto.from_pretrained(workload.model, dtype=torch.float32)
    model.train().config.use_cache = False
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    if workload.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    return model.to(DEVICE)


def random_batch(generator: torch.Generator) -> Batch:
    """The lengths are spread as those of chats are, around 300 tokens and up to 1,024."""
    lengths = torch.empty(EXAMPLES, 1).log_normal_(5.7, 0.8, generator=generator).clamp(8, 1024)
    places = torch.arange(int(lengths.max()))
    mask = places < lengths
    ids = torch.randint(LLAMA["vocab_size"], mask.shape, generator=generator)
    labels = ids.masked_fill(~mask | (places <= lengths // 3), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def batches(workload: Workload, count: int) -> list[Batch]:
    generator, found = torch.Generator().manual_seed(0), []
    if workload.model is None:
        return [random_batch(generator) for _ in range(count)]
    tokenizer = hf.AutoTokenizer.from_pretrained(workload.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    texts = sorted(
        text for text in paragraphs if len(text.split()) > (8 if workload.padded else 64)
    )
    for rows in torch.randperm(len(texts), generator=generator).split(EXAMPLES)[:count]:
        length = LONGEST if workload.padded else 64
        options = {"padding": True, "truncation": True, "max_length": length}
        encoded = tokenizer([texts[row] for row in rows], return_tensors="pt", **options)
        ids, mask = encoded["input_ids"], encoded["attention_mask"]
        if workload.masked:
            asked = (torch.rand(ids.shape, generator=generator) < 0.15) & mask.bool()
        else:
            prompt = mask.sum(1, keepdim=True) // 3 * workload.padded
            asked = (torch.arange(ids.shape[1]) > prompt) & mask.bool()
        inputs = ids.masked_fill(asked, tokenizer.mask_token_id) if workload.masked else ids
        labels = ids.masked_fill(~asked, -100)
        found.append({"input_ids": inputs, "attention_mask": mask, "labels": labels})
    return found


def count_labels(batch: Batch) -> Tensor:
    return (batch["labels"] != -100).sum()  # No first token has one, so a shift loses none.


def plain(model: Any) -> Train:
    """Two microbatches, and fused AdamW. cuDNN's attention would plan anew for each width."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, fused=True)

    def train(batch: Batch) -> float:
        total = torch.zeros((), device=DEVICE)
        for half in sf.split(batch, 2):
            share = model(**half).loss * count_labels(half) / count_labels(batch)
            share.backward()
            total += share.detach()
        nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return train


def with_stepfn(model: Any, max_tokens: int) -> Train:
    def loss_fn(model: Any, batch: Batch) -> sf.Loss:
        return sf.Loss.from_mean(model(**batch).loss, count_labels(batch))

    head = next(name for name, x in model.named_modules() if x is model.get_output_embeddings())
    grads = sf.trim_padding(sf.fuse_head(sf.grad(loss_fn), head), MASKS, max_tokens)
    optimizer = sf.optim.chain(sf.optim.clip_by_global_norm(1.0), sf.optim.adamw(LR))
    step = sf.compile(sf.skip_nonfinite(sf.optimize(grads, optimizer)), "eager", donate=True)
    state = step.init(model, share_frozen=True)

    def train(batch: Batch) -> float:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"].item()

    return train


def measure(
    workload: Workload, entrant: str, warm_up: int, steps: int
) -> tuple[float, float, list[float]]:
    """Seconds per step after those to warm up, the peak GiB, and the losses."""
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    data = [sf.loop.to_device(batch, DEVICE) for batch in batches(workload, warm_up + steps)]
    model, half = load(workload), max(batch["input_ids"].numel() for batch in data) // 2
    train = plain(model) if entrant == "plain" else with_stepfn(model, half)
    del model  # which a state has no need of
    losses, start = [train(batch) for batch in data[:warm_up]], time.perf_counter()
    losses += [train(batch) for batch in data[warm_up:]]
    seconds = time.perf_counter() - start
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else on_host
    return seconds / steps, peak / 2**30, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"of {[*WORKLOADS]}; by default, those that download"
    )
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--warm-up", type=int, default=1, help="steps that are not timed")
    options = parser.parse_args()

    print("| Workload | Entrant | s per step | Speed | Peak GiB |\n|---|---|---|---|---|")
    for name in options.workloads or [name for name, x in WORKLOADS.items() if x.model]:
        entrants, results = ["plain", "stepfn"], {}
        for entrant in entrants:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[entrant] = pool.submit(
                    measure, WORKLOADS[name], entrant, options.warm_up, options.steps
                ).result()
        tolerance = 1e-3 if WORKLOADS[name].model else 1e-2  # in bf16
        check_losses({entrant: results[entrant][2] for entrant in entrants}, tolerance)
        for entrant, (seconds, peak, _) in results.items():
            speed = results["plain"][0] / seconds
            print(f"| {name} | {entrant} | {seconds:.3f} | {speed:.2f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
