"""The ways to run a step. All do the same work: forward and backward (in bf16 on a GPU), clipping,
a skip if the norm is not finite, and AdamW on fp32 weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import stepfn as sf

from .workloads import BETAS, CLIP, EPS, LR, WEIGHT_DECAY, Batch

Window = list[Batch]
# Takes a model and the windows, and gives a function from a window's index to its loss.
Entrant = Callable[[nn.Module, list[Window]], Callable[[int], Any]]


def _on_gpu(windows: list[Window]) -> bool:
    return windows[0][0][0].is_cuda


def stepfn(
    model: nn.Module, windows: list[Window], backend: str = "auto", donate: bool = True
) -> Callable[[int], Tensor]:
    step = sf.make_step(
        lambda model, batch: model(*batch),
        sf.optim.adamw(LR, BETAS, EPS, WEIGHT_DECAY),
        precision="bf16" if _on_gpu(windows) else "fp32",
        clip=CLIP,
    )
    step = sf.compile(step, backend, donate)
    state = step.init(model)

    def train(index: int) -> Tensor:
        nonlocal state
        state, metrics = step(state, sf.Microbatches(windows[index]))
        return metrics["loss"]

    return train


def _adamw(model: nn.Module, capturable: bool = False) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        model.parameters(), LR, BETAS, EPS, WEIGHT_DECAY, fused=True, capturable=capturable
    )


def skip_unless_finite(optimizer: Any, norm: Tensor) -> None:
    """The fused kernel takes the flag that `GradScaler` gives it, so the host never waits."""
    optimizer.grad_scale, optimizer.found_inf = None, (~norm.isfinite()).float()


def loop(
    model: nn.Module, windows: list[Window], compiled: bool = False, capturable: bool = False
) -> Callable[[int], Tensor]:
    parameters, optimizer = list(model.parameters()), _adamw(model, capturable)
    forward = torch.compile(model) if compiled else model
    gpu = _on_gpu(windows)

    def train(index: int) -> Tensor:
        losses = []
        for batch in (window := windows[index]):
            with torch.autocast("cuda" if gpu else "cpu", torch.bfloat16, gpu, not capturable):
                loss = forward(*batch)
            (loss if len(window) == 1 else loss / len(window)).backward()
            losses.append(loss.detach())
        skip_unless_finite(optimizer, nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True))
        optimizer.step()
        optimizer.zero_grad()
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()

    return train


def captured(model: nn.Module, windows: list[Window]) -> Callable[[int], Tensor]:
    """The compiled loop, captured by hand in one CUDA graph after three steps."""
    fixed = [(x.clone(), y.clone()) for x, y in windows[0]]
    step = loop(model, [fixed], compiled=True, capturable=True)
    graph, side, losses = torch.cuda.CUDAGraph(), torch.cuda.Stream(), list[Tensor]()

    def train(index: int) -> Tensor:
        for targets, sources in zip(fixed, windows[index], strict=True):
            targets[0].copy_(sources[0])
            targets[1].copy_(sources[1])
        if len(losses) < 3:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                losses.append(step(0))
            torch.cuda.current_stream().wait_stream(side)
            return losses[-1]
        if len(losses) == 3:
            with torch.cuda.graph(graph, stream=side):
                losses.append(step(0))
        graph.replay()
        return losses[-1]

    return train


def accelerate(model: nn.Module, windows: list[Window]) -> Callable[[int], Tensor]:
    from accelerate import Accelerator

    accelerator = Accelerator(
        mixed_precision="bf16" if _on_gpu(windows) else "no",
        gradient_accumulation_steps=len(windows[0]),
        dynamo_backend="inductor",
    )
    parameters, fused = list(model.parameters()), _adamw(model)
    model, optimizer = accelerator.prepare(model, fused)

    def train(index: int) -> Tensor:
        losses = []
        for batch in windows[index]:
            with accelerator.accumulate(model):
                loss = model(*batch)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    skip_unless_finite(fused, accelerator.clip_grad_norm_(parameters, CLIP))
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.detach())
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()

    return train


def jax(model: nn.Module, windows: list[Window]) -> Callable[[int], Any]:
    from .jax_entrant import jax_with_optax

    return jax_with_optax(model, windows)


ENTRANTS: dict[str, Entrant] = {
    "stepfn": stepfn,
    "stepfn-kept": functools.partial(stepfn, donate=False),
    "stepfn-eager": functools.partial(stepfn, backend="eager"),
    "eager": loop,
    "compiled": functools.partial(loop, compiled=True),
    "captured": captured,
    "accelerate": accelerate,
    "jax": jax,
}
