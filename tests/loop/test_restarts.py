"""Ranks that are killed in mid-step and in mid-save, and that torchrun starts again."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, TensorDataset

import stepfn as sf
from processes import free_port, torchrun
from ranks import LOOPBACK
from stepfn import loop, optim
from stepfn.checkpoint import writer
from support import assert_same, mse
from zoo import mlp, pairs

pytestmark = pytest.mark.ranks


def job(folder):
    world, attempt = loop.join(timeout=60), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    doomed = attempt if world.rank == 1 else None

    def loss_fn(model, batch, context):
        if doomed == 0 and context.updates == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return mse(model, batch)

    def save_file(tensors, path, real=writer.save_file):
        real(tensors, path)
        if doomed == 1 and "step-00000006" in str(path):
            os.kill(os.getpid(), signal.SIGKILL)

    def train(**options):
        torch.manual_seed(0)
        dataset, step = (
            TensorDataset(*pairs(11)),
            sf.optimize(sf.shard(sf.grad(loss_fn), "params"), optim.adam(0.1)),
        )
        data = DataLoader(dataset, batch_sampler=loop.Sampler(dataset, 3))
        state, _ = sf.fit(step, step.init(mlp(nn.Dropout())), data, max_updates=9, **options)
        return pytree.tree_map_only(DTensor, DTensor.to_local, state)

    with mock.patch.object(writer, "save_file", save_file):
        resumed = train(checkpoint_dir=folder, checkpoint_every=2)
    assert_same(resumed, train(progress=False))
    print(f"rank {world.rank} of {world.size} ended in attempt {attempt}", flush=True)


def test_torchrun_resumes_to_the_same_state(tmp_path):
    output = torchrun("--max-restarts", 2, __file__, tmp_path)
    assert "Resuming after 2 updates" in output and "Resuming after 4 updates" in output
    assert all(f"rank {rank} of 2 ended in attempt 2" in output for rank in range(2))
    assert sorted(int(path.name[5:]) for path in tmp_path.iterdir()) == [6, 8, 9]


def machine(folder, node):
    """One rank dies. The other's agent restarts it for that, and counts no restart."""
    with open(folder / node, "a") as file:
        again = file.tell() > 0
        print("started", file=file, flush=True)
        loop.join("cpu", timeout=60)
        torch.distributed.all_reduce(total := torch.ones(()))
        print(int(total), file=file)
    if not again:
        time.sleep(0.5 if node == "1" else 200)
        os._exit(1)


def test_two_machines_join_again_after_a_restart(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    agents = [
        subprocess.Popen(
            [*command, f"--rdzv-conf=is_host={1 - node}", __file__, tmp_path, str(node)],
            env={**os.environ, **LOOPBACK},
        )
        for node in range(2)
    ]
    try:
        for agent in agents:
            agent.wait(timeout=180)
    finally:
        for agent in agents:
            agent.terminate(), agent.wait()
    for node in "01":
        assert (tmp_path / node).read_text().split() == ["started", "2"] * 2


def test_joining_alone_and_without_a_launcher(monkeypatch):
    assert loop.join("cpu") == (0, 1, torch.device("cpu"))
    assert not torch.distributed.is_initialized()
    monkeypatch.setenv("WORLD_SIZE", "2"), monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(sf.RankError, match="Start the script with torchrun"):
        loop.join("cpu")


if __name__ == "__main__":
    (machine if sys.argv[2:] else job)(Path(sys.argv[1]), *sys.argv[2:])
