"""`add_noise`: Gaussian noise on the summed gradients."""

import attrs
import torch
from torch import Tensor

from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, GradFn, forbid, require_grad_fn
from stepfn.core.state import TrainState
from stepfn.errors import check_number
from stepfn.tensors import ops, prng
from stepfn.tensors.flat import Layout


def add_noise(grads: GradFn, std: float) -> GradFn:
    """Add noise of this standard deviation to the sums, once per step and alike on all ranks.

    Every parameter gets it, and counts as used. With `clip_per_example(grads, c)` inside and
    `std = noise_multiplier * c`, this is the gradient of DP-SGD. An empty batch gets its noise and
    its update too, as if its weight were 1.
    """
    require_grad_fn(grads, "add_noise", "Move it inside: optimize(add_noise(...), optimizer).")
    forbid(grads, "add_noise", "add_noise() stands twice, and would draw alike.\nKeep one.")
    check_number("std", std)
    return AddNoise(grads, std)


@attrs.frozen(repr=False, eq=False)
class AddNoise(GradFn):
    inner: GradFn
    std: float

    _name = "add_noise"

    def _run(self, state: TrainState, batch: Batch) -> Grads:
        grads = self.inner(state, batch)
        if grads.raw is None:
            return grads
        sums = grads.times(grads.factor)
        with prng.borrow(state, ("noise",)):
            noise = sums.refill([_draw(sums.layout, *pair) for pair in enumerate(sums.leaves())])
        return grads.evolve(
            raw=ops.map(lambda total, draw: total.add(draw, alpha=self.std), sums, noise),
            factor=torch.ones_like(grads.factor),
            used=ops.map(torch.ones_like, grads.flat_used),
        )

    def _arguments(self) -> list[str]:
        return [repr(self.std)]


def _draw(layout: Layout, index: int, part: Tensor) -> Tensor:
    """Each rank draws the whole parameter's noise, so that sharding does not change it."""
    draws = torch.randn(layout.shapes[index], dtype=part.dtype, device=part.device)
    return draws if layout.shard_spec is None else layout.part(index, draws).clone()
