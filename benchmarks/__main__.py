"""`python -m benchmarks`"""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

import torch

from . import report
from .entrants import ENTRANTS
from .race import matrix_seconds, race
from .workloads import WORKLOADS


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The entrants' profilers are talkative.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Race stepfn and its peers."
    )
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: those for this device")
    add("--entrants", nargs="+", choices=list(ENTRANTS), help="ratios are to the first")
    add("--rounds", type=int, default=100, help="timed turns of each entrant")
    add("--microbatches", type=int, help="per step, in place of the workload's own count")
    add("--batch-size", type=int, help="of a microbatch, in place of the workload's own")
    add("--cold", action="store_true", help="time the first step from an empty and a full cache")
    add("--kernels", action="store_true", help="print where each entrant's time goes")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {min(unknown)}")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")

    names = options.workloads or (list(WORKLOADS) if gpu else ["tiny-gpt", "mlp"])
    entrants = options.entrants or [name for name in ENTRANTS if gpu or name != "captured"]
    hardware = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__}, {platform.machine()}, {hardware}; medians and quartiles")
    races = {}
    for name in names:
        sizes = {key: vars(options)[key] for key in ("microbatches", "batch_size")}
        workload = WORKLOADS[name]._replace(**{key: n for key, n in sizes.items() if n})
        scores = race(workload, entrants, device, options.rounds, options.cold, options.kernels)
        if not scores:
            raise SystemExit(f"No entrant can run {name}.")
        races[name] = scores
        print(f"\n{name}\n\n{report.table(scores, matrix_seconds(workload, device))}", flush=True)
        for entrant, score in scores.items():
            if score.kernels:
                print(f"\n{entrant}\n{score.kernels}")
    if options.chart:
        report.chart(races, options.chart)
    if not (gpu or options.workloads):  # in a process of its own, which keeps to one core
        print("\nsmall steps\n", flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks.small"], check=True)


if __name__ == "__main__":
    main()
