"""The ranks of a run: how they join, and what they must have in common."""

import atexit
import os
import secrets
import time
from datetime import timedelta
from typing import Any, NamedTuple

import attrs
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from stepfn.comm.group import NO_REDUCTION, RankGroup
from stepfn.comm.protocol import Purpose, SharedError
from stepfn.core import Metrics, Step, TrainState
from stepfn.core.data import parts_of
from stepfn.core.layer import stack_traits
from stepfn.core.slots import LR_SCALE
from stepfn.core.state import check_state
from stepfn.errors import RankError, check_number
from stepfn.loop._checkpointing import describe, digests
from stepfn.loop._options import Options
from stepfn.loop._sampler import Sampler
from stepfn.metrics.steps import prefixes

_OPTIONS = ("max_updates", "max_epochs", "window", "max_skips", "checkpoint_dir", "save_first_skip")
_CHECKPOINT_OPTIONS = ("checkpoint_every", "keep", "background", "save_frozen")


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
        timeout: A rank that waits this many seconds for another raises `RankError`. Inside an NCCL
            collective, torch ends its process instead.

    Examples:
        >>> loop.join("cpu")
        World(rank=0, size=1, device=device(type='cpu'))
    """
    check_number("timeout", timeout, above=0)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    enough = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    device = torch.device(device or ("cuda" if enough else "cpu"))
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK") or 0))
        torch.cuda.set_device(device)
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        _start(device, timedelta(seconds=timeout))
    group = RankGroup()
    return World(group.rank, group.size, device)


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


def check_reduction(step: Step, state: TrainState, data: Any) -> None:
    """Only a sampler for one rank shows that the data is not divided."""
    whole = any(isinstance(x, Sampler) and x.rank_and_ranks()[1] == 1 for x in parts_of(data))
    if RankGroup().size > replicas_of(state) and not (stack_traits(step).reduces or whole):
        raise RankError(NO_REDUCTION)


def replicas_of(state: TrainState) -> int:
    """How many ranks work on each batch: those of a model axis."""
    sharding = (state._skeleton.unsharded or state._skeleton).layout.shard_spec
    return int(sharding.mesh.size()) if sharding else 1


def check_settings(group: RankGroup, step: Step, state: TrainState, options: Options) -> None:
    """Refuse what would let the replicas drift apart, or leave a rank waiting."""
    if group.size == 1:
        return
    settings = {name: getattr(options, name) for name in _OPTIONS}
    if options.checkpoint_dir is not None:
        settings.update({name: getattr(options, name) for name in _CHECKPOINT_OPTIONS})
    settings["validation"] = None
    if (validation := options.validation) is not None:
        settings["validation"] = "a function" if validation.is_function else "batches"
        for name, value in attrs.asdict(validation, recurse=False).items():
            if name != "data":
                shown = describe(value) if isinstance(value, Step) else value
                settings[f"validation.{name}"] = shown
    scale = state._extras.get(LR_SCALE)
    settings["the step"] = describe(step)
    settings["the loss scale"] = state.scaler and repr(state.scaler.rule)
    settings["lr_scale"] = None if scale is None else scale.tolist()
    settings["counters.updates"] = state.counters.updates.tolist()
    _require_equal(group, settings)


def check_first_rate(group: RankGroup, metrics: Metrics) -> None:
    """A schedule of the user's own shows only its name in the step's description."""
    if group.size > 1:
        names = [f"{prefix}lr" for prefix in prefixes(metrics) if f"{prefix}lr" in metrics]
        rates = [rate for name in names for rate in metrics[name].flatten().tolist()]
        _require_equal(group, {"the learning rate": ", ".join(f"{rate:.6g}" for rate in rates)})


def _require_equal(group: RankGroup, settings: dict[str, Any]) -> None:
    first, *others = group.gather(settings, Purpose.START)
    for name, value in first.items():
        for rank, other in enumerate(others, start=1):
            if other.get(name) != value:
                raise SharedError(
                    f"The ranks differ in {name}: rank 0 has {value}, and rank {rank} has "
                    f"{other.get(name)}. Give fit() the same on every rank."
                )


def check_replicas(state: TrainState, metrics: object = None) -> None:
    """Make sure that the ranks agree, bit for bit, on all that several of them hold.

    All ranks call it. It copies the state to the host.

    Args:
        state: This rank's state.
        metrics: Not used. It lets this function be a hook.

    Raises:
        RankError: With the name of a tensor that differs.

    Examples:
        >>> hook = loop.every(1000, loop.check_replicas)
    """
    check_state(state)
    group = RankGroup()
    first: dict[tuple[object, ...], tuple[int, bytes]] = {}
    for rank, own in enumerate(group.gather(digests(state, group.rank), Purpose.REPLICAS)):
        for key, digest in own.items():
            if (other := first.setdefault(key, (rank, digest)))[1] != digest:
                raise SharedError(
                    f"Ranks {other[0]} and {rank} have drifted apart in {key[0]!r}. Look for a "
                    "wrap outside the reduction that reads its batch, or that uses random numbers "
                    "outside seeded()."
                )
