"""The laws that compare a step with another way to compute it: eager, and plain PyTorch."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.combinators.grads.grad import Grad
from stepfn.combinators.grads.precision import Precision
from stepfn.combinators.grads.with_totals import WithTotals
from stepfn.combinators.steps.optimize import Optimize
from stepfn.compat import devices
from stepfn.core import Batch, Metrics, TrainState
from stepfn.core.batch import Microbatches, unmark
from stepfn.core.layer import find, layers
from stepfn.core.loss import Context, Loss, Terms, count_batch
from stepfn.core.seeding import borrow_generators
from stepfn.execution.staged import step_summary
from stepfn.tensors import pytree
from stepfn.tensors.pytree import Tree
from stepfn.testing._case import LOSSES, Case, for_each_part, own
from stepfn.testing._compare import Broken, Exempt, compilations, differ, largest, leaves
from stepfn.testing._laws.randomness import DRAWS, Noise, beyond_chance, is_random

_WARM_UP = 3  # calls, after which a CUDA graph is captured


def backends_agree(case: Case, batch: Batch) -> None:
    if case.backend == "eager":
        raise Exempt("no other backend than 'eager' was asked for")
    state = case.start
    for call in range(_WARM_UP + 2):
        with compilations() as compiled:
            for _ in range(case.calls if case.parts else 1):
                state, _ = case.step(state, own(batch))
        if compiled and call >= _WARM_UP:
            raise Broken(
                f"after warm-up, with the same shapes, {compiled[0]}",
                "The loss reads a Python value that changes from step to step. Put it in the batch "
                "as a tensor, or use context.updates.",
            )
    _same_numbers(case, batch)


@for_each_part
@beyond_chance
def _same_numbers(case: Case, batch: Batch) -> None:
    state, inner = case.calm_state(batch_norm=True), case.seen_by(Optimize, batch)
    if is_random(case.plain.grads, state, inner):
        raise Exempt(DRAWS)

    def plain(given: TrainState) -> tuple[TrainState, Metrics]:
        return case.plain(given, own(batch))

    def compiled(given: TrainState) -> tuple[TrainState, Metrics]:
        new, metrics = case.step(case.step.placed(given), own(batch))
        return new._to(given.device), pytree.map_tensors(devices.fetch, metrics)

    for _ in range(_WARM_UP + 2):
        found, wanted = compiled(state), plain(state)
        verdict = case.trial(
            state, (wanted, found), (plain, compiled), lambda old, new: step_summary(old, *new)
        )
        if verdict.differing:
            raise Broken(
                f"on {case.backend!r} against 'eager', {verdict}",
                "The loss asks whether it is compiled, or keeps a value in Python that the "
                "compiler takes for a constant. If not, the fault is the backend's.",
            )
        state = wanted[0]


@for_each_part
@beyond_chance
def faithful(case: Case, batch: Batch) -> None:
    """Two passes, since a model that keeps a value in Python shows it only in the second."""
    others = {type(x) for x in layers(case.plain.grads)} - {*LOSSES, Precision, WithTotals}
    grads = case.unsplit_grads(*others)
    model, state = case.calm(batch_norm=True), case.calm_state(batch_norm=True)
    batch = case.seen_by(LOSSES, batch)
    if isinstance(batch, Microbatches):
        raise Exempt("the batches are split already")
    results = [grads(state, own(batch)) for _ in range(2)]
    once, again = (leaves("", (x.total, x.sums, x.buffers)) for x in results)
    if differ(again, once, case.exactness):
        raise Exempt("the loss has random numbers or other values that the state does not decide")
    for _ in range(2):
        with (noise := Noise()).recording():
            result = grads(state, own(batch))
        if not result.weight or not result.total.isfinite():
            raise Exempt("the loss is not finite, or has no weight")
        # The seed serves Python and NumPy. torch's numbers would follow the layout in memory too.
        with borrow_generators(state), noise.replaying():
            loss, gradients = _plain_pass(case, model, state, unmark(own(batch)))
        gradient = leaves("the gradient of params", result.mean())
        expected = leaves("the gradient of params", case.trained(gradients))
        found = {"the loss": result.total / result.weight}
        wanted = {"the loss": loss}
        if isinstance(model, nn.Module):
            buffers = dict(model.named_buffers())
            wanted |= leaves("state.buffers", buffers)
            found |= leaves("state.buffers", {name: result.buffers[name] for name in buffers})
        tolerance, scale = case.tolerance(autocast=False), max(largest(expected), 1e-4)
        changed = differ(found, wanted, tolerance, 1e-3)
        if changed := changed or differ(gradient, expected, tolerance, scale):
            raise Broken(
                f"against plain PyTorch, {changed}",
                "The model changes an attribute as it runs, which a step undoes. Make it a buffer. "
                "(A checkpointed BatchNorm moves twice in PyTorch: pass exempt=['faithful'].)",
            )
        state = state.replace(buffers=result.buffers, carry=result.carry)


def _plain_pass(case: Case, model: Any, state: TrainState, batch: Batch) -> tuple[Tensor, Tree]:
    params = model
    if isinstance(model, nn.Module):
        params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    for leaf in pytree.tensors(params):
        leaf.requires_grad_().grad = None
    cached = find(case.plain, CachedGrad)
    base = cast(Grad, find(cached.uncached if cached else case.plain, Grad))
    counter = find(case.plain, WithTotals)
    totals = count_batch(counter.count_fn, batch, state.device) if counter else {}
    context = [Context(state.counters.updates, True, own(state.carry), totals)]
    with torch.enable_grad():
        loss = base.loss_fn(model, [batch] if cached else batch, *context[: base.wants_context])
        if isinstance(loss, Terms):
            terms = loss.terms.values()
            loss = sum(t.coefficient * t.total / (totals[t.per].item() or 1) for t in terms)
        elif isinstance(loss, Loss):
            loss = loss.total / loss.weight
        loss.backward()
    found = pytree.map_tensors(lambda x: torch.zeros_like(x) if x.grad is None else x.grad, params)
    return loss.detach().reshape(()), found
