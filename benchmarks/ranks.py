"""stepfn against DDP and `fully_shard`: `torchrun --nproc-per-node 2 -m benchmarks.ranks`.

All entrants run in the same processes, in turns, on two microbatches per rank. With `--compiled`,
those that replicate the parameters are compiled.
"""

import contextlib
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

import stepfn as sf

from .race import check_losses
from .worker import peak_during
from .workloads import CLIP, GPT, LR, Batch, Tokens, Workload

WORKLOAD = Workload(GPT, (8, 256, 4, 32, 512), Tokens(32, 512), 2, 2)

Train = Callable[[list[Batch]], Tensor]
Entrant = tuple[Train, Callable[[], Any]]  # and the tensors that it keeps between steps


def ours(what: str | None, device: torch.device, compiled: bool) -> Entrant:
    grads = sf.accumulate(sf.grad(lambda model, batch: model(*batch)))
    grads = sf.all_reduce(grads) if what is None else sf.shard(grads, what)
    optimizer = sf.optim.chain(sf.optim.clip_by_global_norm(CLIP), sf.optim.adamw(LR))
    step = sf.skip_nonfinite(sf.optimize(grads, optimizer))
    step = sf.compile(step, "auto" if compiled else "eager", donate=True)
    states = [step.init(WORKLOAD.model().to(device))]

    def train(window: list[Batch]) -> Tensor:
        states[0], metrics = step(states[0], sf.Microbatches(window))
        return metrics["loss"]

    return train, lambda: states


def theirs(sharded: bool, device: torch.device, compiled: bool) -> Entrant:
    model: Any = WORKLOAD.model().to(device)
    if sharded:
        for module in (*model.blocks, model):
            fully_shard(module)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def train(window: list[Batch]) -> Tensor:
        total = torch.zeros((), device=device)
        for batch in window:
            early = not sharded and batch is not window[-1]
            with model.no_sync() if early else contextlib.nullcontext():
                (loss := forward(*batch) / len(window)).backward()
            total += loss.detach()
        if whole(nn.utils.clip_grad_norm_(model.parameters(), CLIP)).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        return total / dist.get_world_size()

    return train, lambda: (list(model.parameters()), list(optimizer.state.values()))


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def held(tree: Any) -> int:
    leaves = pytree.tree_leaves(pytree.tree_map_only(DTensor, DTensor.to_local, tree))
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in leaves}.values()
    )


def turns(train: Train, windows: list[list[Batch]]) -> Iterator[float]:
    while True:
        dist.barrier()
        start = time.perf_counter()
        for window in windows[:2]:
            train(window).item()
        yield (time.perf_counter() - start) / 2


def main(compiled: bool, rounds: int = 25) -> None:
    rank, size, device = sf.loop.join()
    windows = WORKLOAD.windows(device, 4 * size)[rank::size]
    weights = sum(param.nbytes for param in WORKLOAD.model().parameters())
    ddp = "DistributedDataParallel"
    entrants = {
        ddp: (theirs(False, device, compiled), 3, ddp),
        "all_reduce": (ours(None, device, compiled), 3, ddp),
        "shard optimizer": (ours("optimizer", device, compiled), 1 + 2 / size, ddp),
    }
    if not compiled:
        entrants["fully_shard"] = theirs(True, device, False), 3 / size, "fully_shard"
        entrants["shard params"] = ours("params", device, False), 3 / size, "fully_shard"
    trains = {name: entrant[0][0] for name, entrant in entrants.items()}
    check_losses({name: [train(w).item() for w in windows] for name, train in trains.items()}, 1e-3)
    clocks = {name: turns(train, windows) for name, train in trains.items()}
    rows = [{name: next(clock) for name, clock in clocks.items()} for _ in range(rounds)]

    lines = [f"{size} ranks, {weights / 2**20:.1f} MiB of parameters"]
    lines += [
        "| entrant | ms per step | peer's time / this | state / ideal | peak MiB |",
        "|---" * 5 + "|",
    ]
    for name, ((train, kept), share, peer) in entrants.items():
        low, ratio, high = statistics.quantiles(row[peer] / row[name] for row in rows)
        gc.collect()
        state = held(kept())
        peak = state + peak_during(lambda train=train: train(windows[0]), device)  # type: ignore[misc]
        lines.append(
            f"| {name} | {1e3 * statistics.median(row[name] for row in rows):.0f} | {ratio:.2f} "
            f"({low:.2f} to {high:.2f}) | {state / (share * weights):.2f} | {peak / 2**20:.0f} |"
        )
    if rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main("--compiled" in sys.argv)
