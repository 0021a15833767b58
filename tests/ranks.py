"""Running checks on each rank of a real process group, which meets in a file."""

import datetime
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import assert_same, values

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
CHECKS = {}  # by module, and then by name


def check(function):
    CHECKS.setdefault(function.__module__, {})[function.__name__] = function
    return function


def gather(value):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered


def assert_agree(tree):
    everyone = gather(values(tree))
    for other in everyone[1:]:
        assert_same(other, everyone[0])


def mine(rank, *batches):
    """The ranks after those listed have no data."""
    return batches[rank] if rank < len(batches) else None


def shared_folder(name):
    return Path(sys.argv[3], name)


def launch(module, size, folder):
    """Each rank's exit code, and its failure or `None` for each of the module's checks."""
    command, env = [sys.executable, module.__file__], {**os.environ, **LOOPBACK}
    ranks = [subprocess.Popen([*command, str(r), str(size), folder], env=env) for r in range(size)]
    try:
        codes = [rank.wait(timeout=500) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return codes, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


def main(backend="gloo"):
    rank, size, folder, *chosen = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=int(os.environ.get("RANK_TIMEOUT", 120)))
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    results = {}
    for name, function in CHECKS["__main__"].items():
        if chosen and not any(word in name for word in chosen):
            continue
        try:
            torch.manual_seed(0)
            function(rank, size)
            results[name] = None
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(results))
        dist.barrier()
    dist.destroy_process_group()
