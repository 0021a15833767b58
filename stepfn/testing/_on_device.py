"""The part of `python -m stepfn check` for code that only a device runs."""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim
from stepfn.compiler.compile import obstacle_to
from stepfn.core import Batch
from stepfn.core.batch import for_step
from stepfn.tensors import prng
from stepfn.testing._compare import LawError, differ, leaves

Check = tuple[str, Callable[[], object]]

_UNTIL_REPLAYED = 4  # calls
_RARE_DTYPES = torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.float64


def device_checks(device: torch.device) -> Iterator[Check]:
    with_graphs = not obstacle_to("cuda_graphs", device)
    checks = {
        "AdamW equals torch's": _adamw,
        "A fused head equals the whole one": _fused_head,
        "Trimmed microbatches have few shapes": _trimming,
    }
    if with_graphs:
        checks["cuda_graphs: Follows a teacher that changes"] = _changing_teacher
        checks["cuda_graphs: Takes batches of rare dtypes"] = _rare_dtypes
    if with_graphs and device.type == "cuda":
        checks["cuda_graphs: Dropping a graph spares the others"] = _dropping_a_graph

    def seeded(check: Callable[[torch.device], None]) -> None:
        with prng.host_generators(0):
            check(device)

    return ((name, functools.partial(seeded, check)) for name, check in checks.items())


def _square(model: nn.Module, x: Tensor) -> Tensor:
    loss: Tensor = model(x).square().mean()
    return loss


def _run(step: sf.Step, state: sf.TrainState, batch: Batch) -> sf.TrainState:
    for _ in range(_UNTIL_REPLAYED):
        state, _ = step(state, batch)
    return state


def _require_equal(when: str, found: Any, wanted: Any, tolerance: float = 1e-3) -> None:
    if changed := differ(leaves("", found), leaves("", wanted), tolerance):
        raise LawError(f"{when}, {changed}.")


def _adamw(device: torch.device) -> None:
    """With an unused parameter, and a step that is skipped."""
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]).to(device)
    step = sf.make_step(lambda m, x: _square(m[0], x), optim.adamw(0.01), microbatches=2)
    x = torch.randn(6, 8).to(device)
    state = _run(step, step(step.init(model), x * torch.nan)[0], x)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(_UNTIL_REPLAYED):
        optimizer.zero_grad()
        _square(model[0], x).backward()
        optimizer.step()
    _require_equal("After four updates", state.params, dict(model.named_parameters()))


def _fused_head(device: torch.device) -> None:
    """On a GPU it is large enough to be compiled, and to go in two blocks."""
    rows, classes = (4096, 16384) if device.type == "cuda" else (16, 32)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, classes)).to(device)
    labels = torch.randint(classes, (4, rows // 4))
    labels[:, ::3] = -100
    batch = for_step((torch.randn(4, rows // 4, 16), labels), device)

    def loss_fn(model: nn.Module, batch: Batch) -> sf.Loss:
        logits, labels = model(batch[0]).float().flatten(0, 1), batch[1].flatten()
        return sf.Loss(F.cross_entropy(logits, labels, reduction="sum"), rows)

    whole = sf.precision(sf.grad(loss_fn), "bf16")
    found, wanted = (x(x.init(model), batch) for x in (sf.fuse_head(whole, "1"), whole))
    _require_equal("In bf16", (found.total, found.sums), (wanted.total, wanted.sums), 0.05)


def _trimming(device: torch.device) -> None:
    """A GPU's libraries plan for each new shape, and cuDNN's attention takes long over it."""
    widths, with_cudnn = set[int](), False

    def loss_fn(w: Tensor, batch: dict[str, Tensor]) -> sf.Loss:
        nonlocal with_cudnn
        with_cudnn |= w.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()
        widths.add(batch["mask"].shape[1])
        return sf.Loss((w * batch["mask"]).sum(), batch["mask"].sum())

    grads = sf.trim_padding(sf.grad(loss_fn), {"mask": []})
    state = grads.init(torch.ones(()).to(device))
    for length in range(200, 400, 5):
        mask = (torch.arange(512) < length).long().repeat(2, 1)
        grads(state, {"mask": mask.to(device)})
    if len(widths) > 8:
        raise LawError(f"Batches of 40 lengths are trimmed to {len(widths)} widths.")
    if with_cudnn:
        raise LawError("Attention may go to cuDNN, which builds a plan for each of their shapes.")


def _changing_teacher(device: torch.device) -> None:
    teacher = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, track_running_stats=False))
    teacher, x = teacher.to(device).requires_grad_(False), torch.randn(6, 8).to(device)
    plain = sf.make_step(lambda m, x: (m(x) - teacher(x)).square().mean(), optim.sgd(0.1))
    step, state = sf.compile(plain, "cuda_graphs"), plain.init(nn.Linear(8, 8).to(device))
    norm: Any = teacher[1]
    changes: dict[str, Callable[[], object]] = {
        "After an assignment to .data": lambda: setattr(norm.weight, "data", 2 * norm.weight),
        "After load_state_dict(assign=True)": lambda: teacher.load_state_dict(
            {name: x + 1 for name, x in teacher.state_dict().items()}, assign=True
        ),
        "After a change to an attribute": lambda: setattr(norm, "eps", 10.0),
    }
    for when, change in changes.items():
        state, kept = _run(step, state, x), [p.data for p in teacher.parameters()]
        change()
        _require_equal(when, step(state, x)[1]["loss"], plain(state, x)[1]["loss"])
        del kept  # which has held the old values where a stale graph would read them


def _rare_dtypes(device: torch.device) -> None:
    """Two tensors of each, since a replay copies those of one dtype together."""

    def loss_fn(w: Tensor, batch: list[Tensor]) -> sf.Loss:
        return sf.Loss(w * torch.stack([x.float() for x in batch]).sum(), 1)

    def batch(value: int) -> list[Tensor]:
        return [torch.full((3,), value).to(dtype).to(device) for dtype in 2 * _RARE_DTYPES]

    plain = sf.make_step(loss_fn, optim.sgd(1.0))
    step, state = sf.compile(plain, "cuda_graphs"), plain.init(torch.ones(()).to(device))
    _run(step, state, batch(1))
    _require_equal("In a replay", step(state, batch(2))[0].params, plain(state, batch(2))[0].params)


def _dropping_a_graph(device: torch.device) -> None:
    """The only large block of so small a model is cuBLAS's workspace, which all its graphs use."""

    def freed() -> int:
        gc.collect()
        torch.cuda.empty_cache()
        return int(torch.cuda.memory_stats(device)["reserved_bytes.large_pool.freed"])

    step = sf.compile(sf.make_step(_square, optim.sgd(0.1)), "cuda_graphs", True, verify=False)
    first, x = step.init(nn.Linear(64, 64).to(device)), torch.randn(64, 64).to(device)
    states = [_run(step, first.clone(), x) for _ in range(2)]  # Each has a graph of its own.
    before = freed()
    del states[0]
    _run(step, first, x)  # whose capture drops the graph of the state that is gone
    if freed() != before:
        raise LawError("Memory that the remaining graphs use was handed back to the device.")
