"""What the loop costs: `python -m benchmarks.loop [DIRECTORY]`.

`fit` against a bare loop, and a checkpoint of 1 GB against safetensors alone. Memory is read from
Linux's /proc.
"""

import contextlib
import gc
import io
import os
import re
import shutil
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.utils import _pytree as pytree

import stepfn as sf

from .scaling import DEVICE, in_turns, seconds
from .workloads import CLIP, LR, WORKLOADS


def cost_of_fit(steps: int = 100, rounds: int = 30) -> None:
    """With its defaults: the banner, the progress lines, and a record for every 50 steps."""
    workload = WORKLOADS["tiny-gpt"]
    step = sf.make_step(lambda model, batch: model(*batch), sf.optim.adamw(LR), clip=CLIP)
    step = sf.compile(step, donate=True)
    first = step.init(workload.model().to(DEVICE))
    batches = [window[0] for window in workload.windows(DEVICE, steps)]

    def bare() -> None:
        state = first.clone()
        for batch in batches:
            state, _ = step(state, batch)

    def fitted() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            sf.fit(step, first, batches, max_updates=steps)

    bare()
    ratios = [seconds(fitted, 1) / seconds(bare, 1) for _ in range(rounds)]
    low, middle, high = statistics.quantiles(ratios)
    print(f"fit / bare loop: {middle:.3f} ({low:.3f} to {high:.3f})")


def peak_growth(work: Callable[[], object]) -> int:
    """By how many bytes the resident memory rises while `work` runs."""

    def resident() -> int:
        return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    readings, done = [resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            readings.append(resident())

    (watcher := threading.Thread(target=watch)).start()
    work()
    done.set()
    watcher.join()
    return max(readings) - readings[0]


def cost_of_a_checkpoint(folder: Path) -> None:
    step = sf.make_step(lambda model, x: x, sf.optim.adamw())
    state = step.init([torch.randn(1024, 1024, device=DEVICE) for _ in range(80)])
    tensors = {str(index): leaf for index, leaf in enumerate(pytree.tree_leaves(state))}
    size = sum(tensor.nbytes for tensor in tensors.values())
    ours, theirs = folder / "checkpoint", folder / "plain.safetensors"

    def save_plain() -> None:
        save_file(tensors, theirs)
        for path in (theirs, folder):
            os.fsync(descriptor := os.open(path, os.O_RDONLY))
            os.close(descriptor)

    def load_plain() -> object:
        # `load_file` only maps the file. The copy reads it, as `load_state_dict` would.
        return [tensor.to(DEVICE, copy=True) for tensor in load_file(theirs).values()]

    def afresh(save: Callable[[], None], remove: Callable[[], None]) -> float:
        remove()
        os.sync()
        return seconds(save, 1)

    times = in_turns(
        lambda: afresh(lambda: sf.save(state, ours), lambda: shutil.rmtree(ours, True)),
        lambda: afresh(save_plain, lambda: theirs.unlink(missing_ok=True)),
        lambda: seconds(lambda: sf.load(ours, state), 1),
        lambda: seconds(load_plain, 1),
        rounds=5,
    )
    for name, (a, b) in {"save": times[:2], "load": times[2:]}.items():
        print(f"{name} of {size / 1e9:.2f} GB: {a:.2f} s, {a / b:.2f} times safetensors' {b:.2f} s")
    saving = peak_growth(lambda: sf.save(state, ours))
    loading = peak_growth(lambda: sf.load(ours, state)) - size * (DEVICE.type == "cpu")
    print(f"extra memory / state: {saving / size:.2f} to save, {loading / size:.2f} to load")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else None) as scratch:
        cost_of_a_checkpoint(Path(scratch))
    cost_of_fit()
