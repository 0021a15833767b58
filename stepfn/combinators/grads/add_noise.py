"""`add_noise`: Gaussian noise on the summed gradients."""

from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.errors import check_number
from stepfn.execution.executor import executor_of
from stepfn.tensors import ops
from stepfn.tensors.flat import Layout

_TAG = ("noise",)


def add_noise(grads: GradFn, std: float) -> GradFn:
    """Add Gaussian noise to the summed gradients, once per step and alike on all ranks.

    It equals `p.grad += std * torch.randn_like(p)` before the division by the weight. With
    `clip_per_example(grads, c)` inside and `std = noise_multiplier * c`, this is the gradient of
    DP-SGD. An empty batch gets its noise and its update too, as if its weight were 1.

    Whoever knows the state's seed can subtract the noise. Keep it and the checkpoints secret.

    Args:
        grads: The gradient function, with its `accumulate` and `all_reduce`.
        std: The standard deviation. Every parameter gets noise, and so counts as used.

    Examples:
        >>> grads = sf.add_noise(sf.grad(lambda w, x: (w * x).mean()), std=2.0)
        >>> round(grads(grads.init(torch.zeros(9999)), torch.zeros(1)).sums.std().item())
        2
    """
    check_number("std", std)
    return AddNoise(grads, std)


@attrs.frozen
class AddNoise(GradFn):
    inner: GradFn
    std: float

    _rules = Rules("add_noise", Level.TOTALS, once="both would add the same noise.\nKeep one.")
    _traits = Traits(reads_grads=True)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        grads = self.inner(state, batch)
        if grads._raw is None:
            return grads
        sums = grads._times(grads._factor)
        with executor_of(state).generator(state, _TAG) as own:
            noise = sums.refill([_draw(sums.layout, *x, own) for x in enumerate(sums.leaves())])
        return grads._evolve(
            raw=ops.map(lambda total, draw: total.add(draw, alpha=self.std), sums, noise),
            factor=torch.ones_like(grads._factor),
            used=ops.map(torch.ones_like, grads._used),
            owned=True,
            forced=_nothing_was_dropped(grads),
        )


def _nothing_was_dropped(grads: Grads) -> Tensor:
    """A batch that was dropped is not an empty one, and gets no update."""
    kept = torch.ones_like(grads.weight, dtype=torch.bool)
    for name in ("dropped", "oom_dropped"):
        kept = kept & (grads.metrics.get(name, 0) == 0)
    return kept


def _draw(layout: Layout, index: int, part: Tensor, generator: torch.Generator | None) -> Tensor:
    """Each rank makes the whole parameter's noise, so that sharding does not change it."""
    given: dict[str, Any] = {} if generator is None else {"generator": generator}
    draws = torch.randn(layout.shapes[index], dtype=part.dtype, device=part.device, **given)
    return draws if layout.shard_spec is None else layout.part(index, draws).clone()
