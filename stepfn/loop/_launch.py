"""`join`: this process's place among those that `torchrun` has started."""

import atexit
import os
import secrets
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from stepfn.errors import RankError, check_number


class World(NamedTuple):
    rank: int
    size: int
    device: torch.device


def join(device: torch.device | str | None = None, *, timeout: float = 600.0) -> World:
    """Join torchrun's process group, as `init_process_group` does. Alone, only pick a device.

    The result has the fields `rank`, `size` and `device`.

    Args:
        device: By default this rank's GPU, if the machine has one for each of its ranks, and
            otherwise the CPU.
        timeout: A rank that waits this many seconds for another raises `RankError`.

    Examples:
        >>> loop.join("cpu")
        World(rank=0, size=1, device=device(type='cpu'))
    """
    check_number("timeout", timeout, above=0)
    device = _pick(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        _start(device, timedelta(seconds=timeout))
    if not dist.is_initialized():
        return World(0, 1, device)
    return World(dist.get_rank(), dist.get_world_size(), device)


def _pick(asked: torch.device | str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    enough = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    device = torch.device(asked or ("cuda" if enough else "cpu"))
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK") or 0))
    return device


def _start(device: torch.device, timeout: timedelta) -> None:
    if missing := [n for n in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(n)]:
        raise RankError(
            f"WORLD_SIZE is set, but not {', '.join(missing)}. Start the script with torchrun."
        )
    store, rank, size = next(rendezvous("env://", timeout=timeout))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore(_attempt(store, rank, size), store),  # type: ignore[attr-defined]
        rank=rank,
        world_size=size,
        timeout=timeout,
    )
    atexit.register(_leave)


def _attempt(store: Any, rank: int, size: int) -> str:
    """A name that the ranks of this start share, and those of no earlier one.

    torchrun's store outlives a restart, with the addresses of the dead processes, and each agent
    counts restarts by itself. So each rank draws a ticket, and the first answers all tickets.
    """
    if rank:
        name: str = store.get(f"stepfn/answer-{store.add('stepfn/tickets', 1)}").decode()
        store.add(name, 1)
        return name
    name, answered = f"stepfn/{secrets.token_hex(8)}", 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(name, 0) < size - 1:
        if time.monotonic() > deadline:
            raise RankError(f"Only {store.add(name, 0) + 1} of {size} ranks have joined in time.")
        while answered < store.add("stepfn/tickets", 0):
            answered += 1
            store.set(f"stepfn/answer-{answered}", name)
        time.sleep(0.01)
    return name


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
