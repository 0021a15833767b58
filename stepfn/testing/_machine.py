"""The laws on a ready-made model: for an optimizer, a backend, or `python -m stepfn check`."""

import copy
import functools
import platform
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim
from stepfn.compat import devices, torch_private
from stepfn.compiler.compile import obstacle_to
from stepfn.core import Batch
from stepfn.loop._ranks import World
from stepfn.optim._transform import as_transform
from stepfn.tensors import prng, pytree
from stepfn.testing._check import LAWS, check_laws, check_step, failure
from stepfn.testing._compare import Broken, LawError, differ, leaves
from stepfn.testing._on_device import Check, device_checks

_BACKENDS = ("eager", "inductor", "cuda_graphs")


class Model(nn.Module):
    """With tied, frozen and unused parameters. All that are trained are matrices."""

    def __init__(self, *middle: nn.Module) -> None:
        super().__init__()
        self.first, self.unused = nn.Linear(3, 5), nn.Linear(2, 2, bias=False)
        self.first.bias.requires_grad_(False)
        tied = nn.Linear(5, 5, bias=False)
        self.rest = nn.Sequential(tied, *middle, nn.Tanh(), tied, nn.Linear(5, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.rest(self.first(x))
        return out


def _masked_loss(model: nn.Module, batch: dict[str, Tensor]) -> sf.Loss:
    errors = (model(batch["x"])[:, 0] - 1).square() * batch["mask"]
    return sf.Loss(errors.sum(), batch["mask"].sum(), {"rows": sf.Sum(len(errors))})


def _masked_batch(device: torch.device | str) -> dict[str, Tensor]:
    return {"x": torch.randn(8, 3).to(device), "mask": (torch.arange(8) != 1).to(device)}


def check_optimizer(optimizer: optim.Optimizer, model: nn.Module | None = None) -> None:
    """Try the laws on an optimizer of your own, alone and inside a step.

    Args:
        optimizer: Any object with `init` and `update`.
        model: Give one if the optimizer needs certain names or shapes. It is never run.

    Raises:
        LawError: For the first law that is broken.

    Examples:
        >>> testing.check_optimizer(optim.lion())
    """
    with prng.host_generators(0):
        model = Model() if model is None else model
        params = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
        _check_alone(optimizer, params)
        batches = [torch.randn(4), torch.zeros(2)]

    def loss_fn(params: dict[str, Tensor], x: Tensor) -> Tensor:
        used = list(params.values())[: max(len(params) - 1, 1)]
        return torch.stack([(x[:, None] * p.flatten()).sin().abs().mean() for p in used]).sum()

    if not as_transform(optimizer).facts.descends:
        optimizer = optim.chain(optimizer, optim.sgd(0.1))
    check_step(sf.skip_nonfinite(sf.optimize(sf.grad(loss_fn), optimizer)), params, batches)


def _check_alone(optimizer: Any, params: dict[str, Tensor]) -> None:
    opt_state = optimizer.init(params)
    for index, size in enumerate([0.0, 1.0, 1e-3]):
        grads = {name: size * torch.randn_like(param) for name, param in params.items()}
        count = torch.tensor(index)
        inputs = {"grads": grads, "opt_state": opt_state, "params": params, "count": count}
        before = leaves("the argument ", inputs)
        updates, new_state = optimizer.update(*inputs.values())
        if changed := differ(leaves("the argument ", inputs), before):
            raise failure("pure", Broken(f"in update(), {changed}", "Make new tensors."), None)
        fault = pytree.mismatch("updates", updates, params, dtypes=False)
        if fault := fault or pytree.mismatch("opt_state", new_state, opt_state):
            cause = "Let init() make every slot, in its final shape and dtype."
            raise failure("stable", Broken(f"after update(), {fault}", cause), None)
        for name, value in (leaves("updates", updates) | leaves("opt_state", new_state)).items():
            if value.isnan().any():
                found = f"for a gradient of size {size}, {name} is NaN, which no skip would catch"
                raise failure("stable", Broken(found, "It divides 0 by 0. Add an eps."), None)
        opt_state = new_state


def check_backend(name: str, device: torch.device | str = "cpu") -> None:
    """Try the laws on a backend, with a model and a step that are made for that.

    Args:
        name: The backend's name.
        device: The model's device.

    Raises:
        LawError: For the first law that is broken.

    Examples:
        >>> testing.check_backend("eager")
    """
    check_step(*_backend_trial(device), backend=name)
    _check_across_breaks(name, device)


def _backend_trial(device: torch.device | str) -> tuple[sf.Step, nn.Module, list[Batch]]:
    with prng.host_generators(0):
        model = Model(nn.BatchNorm1d(5), nn.Dropout(0.3)).to(device)
        batches = [_masked_batch(device)]
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(optim.linear(0.01, 0, 9)))
    grads = sf.accumulate(sf.precision(sf.grad(_masked_loss), "fp32", loss_scale=4.0), 2)
    return sf.ema(sf.skip_nonfinite(sf.optimize(grads, optimizer)), 0.9), model, batches


def _check_across_breaks(name: str, device: torch.device | str) -> None:
    """On losses whose compiled pieces give a wrong gradient."""
    model = {key: torch.ones(2, device=device) for key in ("used", "other")}
    x = model["used"][None]
    for loss_fn in (_metric_across_a_break, _penalty_across_a_break):
        plain = sf.optimize(sf.grad(loss_fn), optim.sgd(0.1, weight_decay=0.5))
        step = sf.compile(plain, name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sf.StepfnWarning)
            try:
                state, _ = step(step.init(model, 0), x)
            except Exception:  # A backend may refuse it, in any way.
                continue
        expected, _ = plain(plain.init(model, 0), x)
        if changed := differ(leaves("state", state), leaves("state", expected), 1e-4):
            cause = "Compile a stage as one graph (fullgraph=True), or run it as it is."
            raise failure("backends_agree", Broken(f"across a graph break, {changed}", cause), None)


def _metric_across_a_break(model: dict[str, Tensor], x: Tensor) -> sf.Loss:
    total, aside = (model["used"] * x).sum(), (model["other"] * x).sum()
    torch_private.graph_break()
    return sf.Loss(total, len(x), {"aside": aside})


def _penalty_across_a_break(model: dict[str, Tensor], x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    out = (model["used"] * x).square().sum()
    torch_private.graph_break()
    return out + torch.autograd.grad(out, x, create_graph=True)[0].square().sum()


def check_machine(device: str | None) -> bool:
    """Print a line for each check, and say whether all have passed."""
    if device == "cuda" and not torch.cuda.is_available():
        raise sf.ArgumentError(f"torch {torch.__version__} finds no CUDA device.")
    world, failed = sf.loop.join(_parsed(device)), 0

    def tell(line: str) -> None:
        if world.rank == 0:
            print(line, flush=True)

    tell(f"stepfn {sf.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    on_gpu = world.device.type == "cuda"
    kind = torch.cuda.get_device_name(world.device) if on_gpu else platform.machine()
    tell(f"{world.device} ({kind}), {world.size} rank{'s' * (world.size > 1)}")
    checks = [*_of_backends(world.device, tell)]
    if world.device.type != "cpu" and devices.workplace(world.device) == world.device:
        checks += device_checks(world.device)
    if world.size > 1:
        checks += _of_ranks(world)
    for name, check in checks:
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


def _parsed(device: str | None) -> torch.device | str | None:
    try:
        if device is None or device == "cuda":  # for `join` to give each rank its own
            return device
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise sf.ArgumentError(f"torch cannot use the device {device!r}: {cause}") from None


def _of_backends(device: torch.device, tell: Callable[[str], object]) -> Iterator[Check]:
    for backend in _BACKENDS:
        if obstacle := obstacle_to(backend, device):
            tell(f"skipped {backend}: {obstacle}")
            continue
        check = check_laws(*_backend_trial(device), backend)
        for law, (title, _) in LAWS.items():
            if law != "backends_agree" or backend != "eager":
                yield f"{backend}: {title}", functools.partial(check, law)
        breaks = functools.partial(_check_across_breaks, backend, device)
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
    steps = [[_masked_batch(world.device) for _ in range(n)] for n in (world.size, world.size, 1)]
    grads, optimizer = sf.accumulate(sf.grad(_masked_loss)), optim.sgd(0.1, momentum=0.9)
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
