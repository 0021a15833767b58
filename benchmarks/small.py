"""Steps so small that overhead is all: `python -m benchmarks.small`.

Most have an MLP 8-64-64-4 on 32 examples, with clipping, a skip and Adam. All run on one core. The
entrants of a race take turns of 64 steps in this process, and start from the same weights.
"""

import contextlib
import io
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import stepfn as sf

from . import sac
from .entrants import skip_unless_finite
from .ordinary import CASES, LR, mse, network, step_with
from .race import check_losses

STEPS = 64
Turn = Callable[[], float]  # It gives the last loss.


def data(steps: int = STEPS, examples: int = 32) -> tuple[Tensor, Tensor]:
    torch.manual_seed(1)
    return torch.randn(steps, examples, 8), torch.randn(steps, examples, 4)


def plain(models: list[nn.Module], schedule: bool = False, microbatches: int = 1) -> Turn:
    """Each model in turn on each batch, with a fused Adam of its own."""
    optimizers = [torch.optim.Adam(model.parameters(), LR, fused=True) for model in models]
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR
    schedules = [cosine(optimizer, 10**5) for optimizer in optimizers if schedule]
    parameters = [list(model.parameters()) for model in models]
    batches = list(zip(*data(STEPS if microbatches == 1 else microbatches), strict=True))

    def turn() -> float:
        for start in range(0, len(batches), microbatches):
            for model, optimizer, own in zip(models, optimizers, parameters, strict=True):
                total = 0
                for batch in batches[start : start + microbatches]:
                    loss = mse(model, batch)
                    (loss if microbatches == 1 else loss / microbatches).backward()
                    total = loss.detach() if microbatches == 1 else total + loss.detach()  # type: ignore[assignment]
                skip_unless_finite(optimizer, nn.utils.clip_grad_norm_(own, 1.0, foreach=True))
                optimizer.step()
                optimizer.zero_grad()
            for scheduler in schedules:
                scheduler.step()
        return float(total) / microbatches

    return turn


def ours(step: sf.Step, model: nn.Module, batches: list[Any], backend: str = "auto") -> Turn:
    step = sf.compile(step, backend, donate=True)
    state = step.init(model)

    def turn() -> float:
        nonlocal state
        for batch in batches:
            state, metrics = step(state, batch)
        name = next(x for x in ("loss", "b/loss", "critic/loss") if x in metrics)
        return float(metrics[name].flatten()[-1])

    return turn


def with_jax(scan: bool) -> Turn:
    import jax
    import optax

    params = [jax.numpy.array(p.detach().numpy().T) for p in network().parameters()]
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(LR))
    optimizer = optax.apply_if_finite(optimizer, 100)

    def loss_fn(p: Any, x: Any, y: Any) -> Any:
        for weight, bias in (p[:2], p[2:4]):
            x = jax.numpy.tanh(x @ weight + bias)
        return ((x @ p[4] + p[5] - y) ** 2).mean()

    def step(state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(state[0], *batch)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), loss

    stacked = [jax.numpy.array(x.numpy()) for x in data()]
    batches = [stacked] if scan else list(zip(*stacked, strict=True))
    jitted = jax.jit((lambda *args: jax.lax.scan(step, *args)) if scan else step, donate_argnums=0)
    state = params, optimizer.init(params)

    def turn() -> float:
        nonlocal state
        for batch in batches:
            state, loss = jitted(state, batch)
        return float(jax.device_get(loss).flat[-1])

    return turn


def fitted(step: sf.Step, repeats: int = 20) -> tuple[Turn, Turn]:
    """`fit` with its defaults, and a bare loop, over enough steps to leave out `fit`'s start."""
    step, batches = sf.compile(step, donate=True), list(zip(*data(), strict=True)) * repeats
    first = step.init(network())

    def by_fit() -> float:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return float(sf.fit(step, first, batches, max_epochs=1)[0].params["4.bias"][0])

    def bare() -> float:
        state = first.clone()
        for batch in batches:
            state, _ = step(state, batch)
        return float(state.params["4.bias"][0])

    return by_fit, bare


def two_networks() -> sf.Step:
    def part(name: str) -> sf.Step:
        return step_with(loss_fn=lambda model, batch: mse(model[name], batch), wrt=f"{name}.*")

    return sf.sequence(a=part("a"), b=part("b"))


def against_uncompiled(name: str) -> tuple[Turn, Turn]:
    step, model, batch = CASES[name]()
    return ours(step, model, [batch] * STEPS), ours(step, model, [batch] * STEPS, "eager")


def soft_actor_critic(compiled: bool) -> tuple[Turn, Turn]:
    batches = sac.batches(STEPS)
    return ours(sac.step(), sac.Agent(), batches), sac.plain(batches, compiled)


def races() -> dict[str, tuple[str, int, Callable[[], tuple[Turn, Turn]]]]:
    """By name: the peer, the steps in a turn, and what makes our entrant and that peer."""
    rows = list(zip(*data(), strict=True))
    many = [sf.Microbatches(zip(*data(1000), strict=True))]
    pair = nn.ModuleDict({"a": network(), "b": network()})
    loop, cosine = "the plain loop", sf.optim.cosine(LR, 10**5)
    return {
        "compiled": (loop, STEPS, lambda: (ours(step_with(), network(), rows), plain([network()]))),
        "against JAX": (
            "JAX",
            STEPS,
            lambda: (ours(step_with(), network(), rows), with_jax(False)),
        ),
        "scan": (
            "`jax.lax.scan`",
            STEPS,
            lambda: (ours(sf.scan(step_with()), network(), [data()]), with_jax(True)),
        ),
        "dropout and a schedule": (
            loop,
            STEPS,
            lambda: (ours(step_with(cosine), network(0.1), rows), plain([network(0.1)], True)),
        ),
        "a sequence of two": (
            loop,
            STEPS,
            lambda: (ours(two_networks(), pair, rows), plain([network(), network()])),
        ),
        "uncompiled": (
            loop,
            STEPS,
            lambda: (ours(step_with(), network(), rows, "eager"), plain([network()])),
        ),
        "1,000 microbatches, uncompiled": (
            loop,
            1,
            lambda: (ours(step_with(), network(), many, "eager"), plain([network()], False, 1000)),
        ),
        "fit": ("a bare loop", 20 * STEPS, lambda: fitted(step_with())),
        "SAC": (loop, STEPS, partial(soft_actor_critic, False)),
        "SAC, both compiled": ("`torch.compile`", STEPS, partial(soft_actor_critic, True)),
        **{name: ("uncompiled", STEPS, partial(against_uncompiled, name)) for name in CASES},
    }


def seconds(turn: Turn) -> float:
    start = time.perf_counter()
    turn()
    return time.perf_counter() - start


def main(names: list[str]) -> None:
    if sys.platform == "linux":  # JAX has no other way to be kept to one core.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    print("| Step | µs | Against | µs | Speed |\n|---|---|---|---|---|")
    for name, (peer, steps, make) in races().items():
        if names and name not in names:
            continue
        try:
            own, other = make()
        except ImportError as error:
            print(f"{name} does not run: {error}", file=sys.stderr)
            continue
        # These have other random numbers than their peers, or other roundings.
        tolerance = 0.1 if name.startswith(("dropout", "SAC", "bf16", "function")) else 1e-3
        check_losses({"stepfn": [own()], peer: [other()]}, tolerance)
        times = [(seconds(own), seconds(other)) for _ in range(60 if steps == STEPS else 9)]
        low, ratio, high = statistics.quantiles(b / a for a, b in times)
        a, b = (1e6 * statistics.median(column) / steps for column in zip(*times, strict=True))
        print(f"| {name} | {a:,.0f} | {peer} | {b:,.0f} | {ratio:.2f} ({low:.2f} to {high:.2f}) |")


if __name__ == "__main__":
    main(sys.argv[1:])
