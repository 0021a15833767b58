"""The transformers `Trainer` with `as_loss`, against its peers: `python -m benchmarks.trainer`.

Each entrant makes one pass over the same examples of `benchmarks.finetune`, about 16 to an update,
in a process of its own. The time is all of `train()`, and so includes stepfn's trials.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import nn

import stepfn as sf

from .finetune import EXAMPLES, LONGEST, LR, MASKS, WORKLOADS, Batch, batches, count_labels, load
from .race import check_losses
from .scaling import DEVICE


class Entrant(NamedTuple):
    host: str  # "Trainer", "as_loss" or "TRL"
    rows: int  # in a microbatch of the host's
    order: str = "random"  # or "group_by_length"; for TRL also "padding_free" or "packing"

    def __str__(self) -> str:
        return f"{self.host}, {self.rows} at a time, {self.order}"


MAX_TOKENS = 3 * LONGEST
OURS, USUAL = Entrant("as_loss", EXAMPLES), Entrant("Trainer", 8)
ENTRANTS = [
    USUAL,
    OURS,
    Entrant("Trainer", 4, "group_by_length"),
    Entrant("Trainer", 2, "group_by_length"),
    Entrant("TRL", 4, "padding_free"),
]
# The peers above have their best settings on a CPU. With --all, these are raced too.
OTHERS = [
    Entrant(host, rows, order)
    for host, orders in {
        "Trainer": ["random", "group_by_length"],
        "TRL": ["group_by_length", "padding_free", "packing"],
    }.items()
    for order in orders
    for rows in (2, 4, 8, 16)
]


def collate(examples: list[dict[str, list[int]]]) -> Batch:
    def padded(key: str, value: int) -> torch.Tensor:
        return nn.utils.rnn.pad_sequence([torch.tensor(x[key]) for x in examples], True, value)

    pads = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    return {key: padded(key, value) for key, value in pads.items()}


def bridge_for(model: Any) -> Any:
    def loss_fn(model: Any, batch: Batch) -> sf.Loss:
        return sf.Loss.from_mean(model(**batch).loss, count_labels(batch))

    head = next(name for name, x in model.named_modules() if x is model.get_output_embeddings())
    grads = sf.trim_padding(sf.fuse_head(sf.grad(loss_fn), head), MASKS, MAX_TOKENS)
    return sf.as_loss(grads)


def measure(
    name: str, entrant: Entrant, steps: int, bf16: bool
) -> tuple[float, float, list[float]]:
    """Seconds for each 16 examples, the peak GiB, and the losses."""
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    first, *data = batches(WORKLOADS[name], steps + 1)
    examples = [
        {key: rows[index, :length].tolist() for key, rows in batch.items()}
        for batch in data
        for index, length in enumerate(batch["attention_mask"].sum(1))
    ]
    model = load(WORKLOADS[name])
    model(**sf.loop.to_device(sf.split(first, 8)[0], DEVICE)).loss.backward()  # to warm up
    model.zero_grad()
    model.accepts_loss_kwargs = not WORKLOADS[name].masked  # DistilBERT drops the Trainer's count.
    grouped = entrant.order == "group_by_length"
    settings = {
        "per_device_train_batch_size": entrant.rows,
        "gradient_accumulation_steps": EXAMPLES // entrant.rows,
        "num_train_epochs": 1,
        "learning_rate": LR,
        "train_sampling_strategy": "group_by_length" if grouped else "random",
        "bf16": bf16,
        "gradient_checkpointing": False,
        "use_cpu": DEVICE.type == "cpu",
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        if entrant.host == "TRL":
            trainer = by_trl(model, folder, settings, examples, entrant)
        else:
            arguments = hf.TrainingArguments(folder, remove_unused_columns=False, **settings)
            trainer = hf.Trainer(model, arguments, collate, examples)
        if entrant.host == "as_loss":
            bridge_for(model).attach(trainer)
        trainer.remove_callback(hf.PrinterCallback)
        start = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else on_host
    losses = [x["loss"] for x in trainer.state.log_history if "loss" in x]
    return seconds / steps, peak / 2**30, losses


def by_trl(
    model: Any, folder: str, settings: dict[str, Any], examples: list[Any], entrant: Entrant
) -> Any:
    import datasets
    import trl

    datasets.disable_progress_bars()
    if entrant.order == "packing":  # One row then holds as many tokens as so many examples do.
        tokens = sum(len(x["input_ids"]) for x in examples) * entrant.rows // len(examples)
        packed = {"packing": True, "max_length": max(tokens, LONGEST)}
        settings = {**settings, **packed, "per_device_train_batch_size": 1}
    elif entrant.order == "padding_free":
        settings = {**settings, "padding_free": True, "max_length": None}
    rows = [{key: x[key] for key in ("input_ids", "labels")} for x in examples]
    data = datasets.Dataset.from_list(rows)
    return trl.SFTTrainer(model, trl.SFTConfig(folder, **settings), train_dataset=data)


def main() -> None:
    padded = [name for name, workload in WORKLOADS.items() if workload.padded and workload.model]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {padded}; by default all")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--all", action="store_true", help="race more settings of the peers")
    options = parser.parse_args()

    print("| Workload | Entrant | s per update | Speed | Peak GiB |\n|---|---|---|---|---|")
    for name in options.workloads or padded:
        results = {}
        for entrant in dict.fromkeys(ENTRANTS + OTHERS * options.all):
            if entrant.host == "TRL" and WORKLOADS[name].masked:
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                job = pool.submit(measure, name, entrant, options.steps, options.bf16)
                seconds, peak, _ = results[entrant] = job.result()
            speed = results[USUAL][0] / seconds
            print(f"| {name} | {entrant} | {seconds:.2f} | {speed:.2f} | {peak:.2f} |", flush=True)
        # Under its accumulation, the Trainer gives a masked model's microbatches equal weights.
        tolerance = 0.1 if WORKLOADS[name].masked or options.bf16 else 1e-3
        check_losses({str(x): results[x][2] for x in (USUAL, OURS)}, tolerance)


if __name__ == "__main__":
    main()
