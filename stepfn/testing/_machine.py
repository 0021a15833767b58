"""`python -m stepfn check`: the laws, on this machine's device and with its versions."""

import copy
import functools
import platform
import time
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import nn

import stepfn as sf
from stepfn.compiler.compile import obstacle_to
from stepfn.loop._ranks import World
from stepfn.testing._check import LAWS, check_laws
from stepfn.testing._compare import LawError, differ, leaves
from stepfn.testing._plugins import (
    Model,
    backend_trial,
    check_across_breaks,
    masked_batch,
    masked_loss,
)

Check = tuple[str, Callable[[], object]]

_BACKENDS = ("eager", "inductor", "cuda_graphs")


def check_machine(device: str | None) -> bool:
    """Print a line for each check, and say whether all have passed."""
    if device == "cuda" and not torch.cuda.is_available():
        raise sf.ArgumentError(f"torch {torch.__version__} finds no CUDA device.")
    world, failed = sf.loop.join(_parsed(device)), 0

    def tell(line: str) -> None:
        if world.rank == 0:
            print(line, flush=True)

    tell(f"stepfn {sf.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    tell(f"{_name(world.device)}, {world.size} rank{'s' * (world.size > 1)}")
    checks = _of_ranks(world) if world.size > 1 else iter(())
    for name, check in [*_of_backends(world.device, tell), *checks]:
        start = time.perf_counter()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                check()
        except Exception as error:
            failed += 1
            where = f" on rank {world.rank}" if world.size > 1 else ""
            print(f"FAILED  {name}{where}: {type(error).__name__}: {error}", flush=True)
        else:
            tell(f"ok      {name} ({time.perf_counter() - start:.1f} s)")
    tell(f"{failed} failed." if failed else "All passed.")
    return not failed


def _parsed(device: str | None) -> torch.device | None:
    try:
        return None if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise sf.ArgumentError(f"torch cannot use the device {device!r}: {cause}") from None


def _name(device: torch.device) -> str:
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{device} ({kind})"


def _of_backends(device: torch.device, tell: Callable[[str], object]) -> Iterator[Check]:
    for backend in _BACKENDS:
        if obstacle := obstacle_to(backend, device):
            tell(f"skipped {backend}: {obstacle}")
            continue
        check = check_laws(*backend_trial(device), backend)
        for law, (title, _) in LAWS.items():
            if law != "backends_agree" or backend != "eager":
                yield f"{backend}: {title}", functools.partial(check, law)
        breaks = functools.partial(check_across_breaks, backend, device)
        yield f"{backend}: Right across a graph break", breaks


def _of_ranks(world: World) -> Iterator[Check]:
    for what in (None, "optimizer", "params"):
        for backend in ("eager", "auto"):
            name = "all_reduce" if what is None else f"shard {what}"
            check = functools.partial(_equals_one_process, world, what, backend)
            yield f"{name}, {backend}: Equal to one process", check


def _equals_one_process(world: World, what: str | None, backend: str) -> None:
    """The ranks have parts of uneven weight, and in the last step only the first has any."""
    torch.manual_seed(0)
    model = Model(nn.Linear(5, 1024, bias=False), nn.Linear(1024, 512), nn.Linear(512, 5))
    model = model.to(world.device)  # It is large enough to travel in buckets.
    steps = [[masked_batch(world.device) for _ in range(n)] for n in (world.size, world.size, 1)]
    grads, optimizer = sf.accumulate(sf.grad(masked_loss)), sf.optim.sgd(0.1, momentum=0.9)
    alone = sf.optimize(grads, optimizer)
    grads = sf.all_reduce(grads, bucket_mb=1) if what is None else sf.shard(grads, what)
    step = sf.compile(sf.optimize(grads, optimizer), backend, donate=True)
    expected, state = alone.init(copy.deepcopy(model)), step.init(model)
    for parts in steps:
        expected, _ = alone(expected, sf.Microbatches(parts))
        state, _ = step(state, parts[world.rank] if world.rank < len(parts) else None)
    found = leaves("params", dict(sf.to_module(state).named_parameters()))
    wanted = leaves("params", dict(sf.to_module(expected).named_parameters()))
    if changed := differ(found, wanted, 1e-3):
        raise LawError(f"On {world.size} ranks, {changed}.")
