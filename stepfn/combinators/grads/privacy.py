"""`clip_per_example` and `add_noise`: the two halves of DP-SGD."""

from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.combinators.grads.recovery import SplitOnOom
from stepfn.compat import torch_private
from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.core.batch import Microbatches
from stepfn.core.split import count_examples, split_evenly
from stepfn.errors import BatchError, CompositionError, check_flag, check_number
from stepfn.execution.accumulation import GradSum
from stepfn.execution.executor import executor_of
from stepfn.execution.functional import vmap_tree
from stepfn.metrics.merge import merge_stacked
from stepfn.metrics.rules import MetricValue, terms_in
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import Layout


def clip_per_example(grads: GradFn, max_norm: float, *, vectorize: bool = True) -> GradFn:
    """Clip the gradient of each example's loss, and add them up.

    It equals `backward()` and `clip_grad_norm_` on one example at a time, so the loss sees batches
    of one.

    Args:
        grads: The gradient function.
        max_norm: The largest norm of the gradient of one example's `total`.
        vectorize: Run the examples side by side, under `torch.func.vmap`. Otherwise they run in
            turn, which takes any model and less memory.

    Raises:
        CompositionError: If the examples are coupled, as by a carry.

    Examples:
        >>> grads = sf.clip_per_example(sf.grad(lambda w, x: (w * x).mean()), max_norm=1.0)
        >>> grads(grads.init(torch.zeros(())), torch.tensor([0.5, 30.0])).sums
        tensor(1.5000)
    """
    check_number("max_norm", max_norm, above=0)
    check_flag("vectorize", vectorize)
    return ClipPerExample(grads, max_norm, vectorize=vectorize)


@attrs.frozen
class ClipPerExample(GradFn):
    inner: GradFn
    max_norm: float
    vectorize: bool = attrs.field(default=True, kw_only=True)

    _rules = Rules(
        "clip_per_example",
        Level.MICROBATCH,
        harm="run it once per example",
        conflicts={SplitOnOom: "One example cannot be split.\nSwap them: {inner}({outer}(grads))."},
    )
    _traits = Traits(reads_grads=True, reads_params=True)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        position = state._scope.position
        size = count_examples(batch) if position.examples is None else position.examples
        if size == 0 or not state.training or isinstance(batch, Microbatches):
            return self.inner(state, batch)
        if self.vectorize:
            executor = executor_of(state, state._trees(), batch)
            executor.in_python(lambda: _check_rows(batch, size))
            raw, used, total, weight, parts = executor.mapped(
                self, self._summed, state, batch, instead="pass vectorize=False"
            )
            return Grads(
                raw=raw,
                factor=torch.ones_like(total),
                used=used,
                total=total,
                weight=weight,
                metrics={name: _merged(part) for name, part in parts.items()},
                buffers=state.buffers,
                carry=None,
            )
        running = GradSum(state)
        for index, (example, _) in enumerate(split_evenly(batch, size)):
            given = state._at(microbatch=(*position.microbatch, index))
            running.add(self._clipped(given, example)._evolve(buffers=state.buffers))
        return running.result()

    def _clipped(self, state: TrainState, example: Batch) -> Grads:
        grads = self.inner(state._at(examples=1, alone=True), example)
        grads._refuse_extras("clip_per_example", "which would couple the examples")
        if terms_in(grads._metrics):
            raise CompositionError(
                "Terms are divided by counts of the whole batch, so an example has no loss of its "
                "own to clip.\nReturn a Loss, with each example's terms combined in its total."
            )
        norm = torch.where(grads._factor == 0, 0, grads._norm())
        # An infinite norm must not shrink its gradient to nothing, but make the step a skip.
        shrink = torch.where(norm.isfinite(), self.max_norm / norm.clamp(min=self.max_norm), 1)
        return grads._evolve(factor=grads._factor * shrink, lent=[])

    def _summed(self, state: TrainState, batch: Batch) -> tuple[Any, ...]:
        def one(example: Batch) -> tuple[Any, ...]:
            grads = self._clipped(state, example)
            sums = grads._times(grads._factor)
            return sums, grads._used, grads.total, grads.weight, grads._metrics

        raw, used, total, weight, parts = vmap_tree(one, pytree.map_tensors(_singly, batch))
        raw, used = ops.map(lambda x: x.sum(0), raw), ops.map(lambda x: x.any(0), used)
        return raw, used, total.sum(), weight.sum(), parts

    def init_slots(self, state: TrainState) -> TrainState:
        root = getattr(state._skeleton, "root", torch.nn.Module())
        mixing = [
            name for name, module in root.named_modules() if torch_private.mixes_examples(module)
        ]
        if mixing or state.carry is not None:
            what = f"The BatchNorm {mixing[0]!r}" if mixing else "A carry"
            raise CompositionError(
                f"{what} couples the examples, so none has a gradient of its own to clip.\n"
                + ("Use GroupNorm or LayerNorm." if mixing else "Leave the carry out.")
            )
        return state


def _singly(rows: Tensor) -> Tensor:
    """Each row as a batch of one."""
    return rows[:, None] if rows.ndim else rows


def _check_rows(batch: Batch, size: int) -> None:
    def shapes(tree: Batch) -> list[Any]:
        leaves = pytree.leaves(tree)
        return [x.shape[1:] if isinstance(x, Tensor) else id(x) for x in leaves]

    if shapes(split_evenly(batch, 2)[0][0]) != shapes(batch):
        raise BatchError(
            f"The batch holds a list or an array with an entry for each of its {size} examples, "
            "which cannot be vectorized. Use clip_per_example(..., vectorize=False)."
        )


def _merged(each: MetricValue) -> MetricValue:
    if each.rule != "Concat":
        return merge_stacked(each)
    rows = each.value if torch_private.tracing() else each.value[each.share != 0]
    return each._replace(value=rows.flatten(0, 1), share=each.share.sum())


_TAG = ("noise",)


def add_noise(grads: GradFn, std: float) -> GradFn:
    """Add Gaussian noise to the summed gradients, once per step and alike on all ranks.

    It equals `p.grad += std * torch.randn_like(p)` before the division by the weight. With
    `clip_per_example(grads, c)` inside and `std = noise_multiplier * c`, this is the gradient of
    DP-SGD. An empty batch gets its noise and its update too, as if its weight were 1.

    Whoever knows the state's seed can subtract the noise. Keep it and the checkpoints secret.

    The step is still skipped if its weight is 0 because microbatches were dropped, or because a
    `wrap` around `add_noise` set it to 0.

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
