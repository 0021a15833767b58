"""`optimize`: from a gradient function to a step."""

from typing import Any, NamedTuple

import attrs
import torch

from stepfn.combinators.grads.privacy import AddNoise
from stepfn.combinators.grads.ranks import Shard, for_update
from stepfn.comm.group import NO_REDUCTION, unreduced
from stepfn.core import (
    Batch,
    GradFn,
    Grads,
    Level,
    Metrics,
    Rules,
    Step,
    TrainState,
    Traits,
    timing,
)
from stepfn.core.layer import TRAITS_INSIDE, wrt_of
from stepfn.core.loss_scale import check_scaler, is_fixed
from stepfn.core.slots import LR_SCALE
from stepfn.errors import CONVERT, CompositionError, RankError, StateError, check_flag
from stepfn.execution.executor import executor_of
from stepfn.execution.update import Summed, Trained, Update
from stepfn.metrics.merge import loss_metrics
from stepfn.optim._lbfgs import Evaluation, Lbfgs, Outcome
from stepfn.optim._master_weights import with_masters
from stepfn.optim._transform import Optimizer, Settings, Transform, as_transform
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.flat import MISFIT, FlatTree, Layout, constant, pack_like, remembered, unpack
from stepfn.tensors.pytree import Tree


def optimize(grads: GradFn, optimizer: Optimizer, *, master_weights: bool = True) -> Step:
    """Make a step of a gradient function: divide the gradients by their weight, and update.

    It equals `optimizer.step()`. A parameter that the loss does not reach is not updated. A total
    weight of zero is a skip, with a loss of 0.

    Args:
        grads: The gradient function.
        optimizer: One of `stepfn.optim`, or any object with `init` and `update`.
        master_weights: If some parameters are bf16 or fp16, update an fp32 copy and round that into
            them, as `optim.master_weights` does. Without one, small updates are rounded away.

    Raises:
        CompositionError: If `grads` is no gradient function, or the optimizer only clips.
        StateError: From a call, if the state is from a step with another optimizer.

    Examples:
        >>> step = sf.optimize(sf.grad(lambda w, x: (w * x).mean()), optim.sgd(0.5))
        >>> state, metrics = step(step.init(torch.zeros(())), torch.tensor([2.0, 4.0]))
        >>> state.params, metrics["grad_norm"]
        (tensor(-1.5000), tensor(3.))
    """
    check_flag("master_weights", master_weights)
    transform = as_transform(optimizer)
    if (clip := transform.facts.bare_clip) is not None:
        raise CompositionError(
            f"{clip} alone would add the gradient to the parameters, and so increase the loss.\n"
            f"Put an optimizer after it: chain({clip}, sgd(0.1))."
        )
    if isinstance(transform, Lbfgs):
        return LineSearch(grads, transform)
    return Optimize(grads, transform, master_weights=master_weights)


class Prepared(NamedTuple):
    """A step that is ready for its gradients."""

    state: TrainState  # checked, and flat
    settings: Settings


@attrs.frozen
class Optimize(Step):
    inner: GradFn
    optimizer: Transform
    master_weights: bool = attrs.field(default=True, kw_only=True)
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)
    _grads: GradFn = attrs.field(init=False)
    _for_halves: Transform = attrs.field(init=False)  # the optimizer for weights in bf16 or fp16
    _forms: dict[Layout, Tree] = attrs.field(init=False, factory=dict)  # of its states

    _rules = Rules(
        "optimize", Level.UPDATE, instead="For several optimizers: optimize(grads, chain(a, b))."
    )

    @_grads.default
    def _inner_for_update(self) -> GradFn:
        return for_update(self.inner) if isinstance(self.inner, GradFn) else self.inner

    @_for_halves.default
    def _with_masters(self) -> Transform:
        return with_masters(self.optimizer) if self.master_weights else self.optimizer

    @property
    def _traits(self) -> Traits:
        return Traits(decides=self.optimizer.facts.host_work is not None)

    @property
    def _wrt(self) -> tuple[str, ...] | None:
        return wrt_of(self.inner)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        ready = self.prepare(state)
        return self.apply(ready, self._grads(ready.state, batch))

    def init_slots(self, state: TrainState) -> TrainState:
        _require_guard(state)
        params = state._skeleton.layout.params(state._params)
        own = state._skeleton.shards.own(params)
        if own.layout.shard_spec is not None and not self.optimizer.facts.shardable:
            raise CompositionError(
                f"{self.optimizer} may need whole parameters, and each rank has only a part.\nUse "
                "all_reduce() on a model that is not sharded, or an optimizer that can be "
                "sharded, such as adamw() or muon()."
            )
        opt_state = self._first_opt_state(state, own)
        remembered(self._forms, own.layout, lambda: _on_meta(opt_state))
        state._skeleton.group_names.update(self.optimizer.spelled_keys())
        return state._evolve(params=params, opt_state=opt_state)

    def prepare(self, state: TrainState) -> Prepared:
        check_scaler(state.scaler, self.inside.loss_scale)
        _require_guard(state)
        if unreduced and self.inside.ranks() is None:
            raise RankError(NO_REDUCTION)
        skeleton = state._skeleton
        if skeleton.shards.what is not None and not self.inside.shards:
            raise StateError(
                "The state is sharded, but this step has no shard(). Use its own step."
            )
        if state._trained.maker is not self:
            state = self._flat(state)
        settings = self._settings(state, skeleton.shards.outline(state._params))
        # The update of a state that this step has made off the tape needs no look.
        trained = () if state._trained.maker is self else (state._params, state._opt_state)
        if ops.needs_grad(trained, settings):  # Then so may be what the loss closes over.
            state = state._within(differentiated=True)
        return Prepared(state, settings)

    def apply(self, ready: Prepared, grads: Grads) -> tuple[TrainState, Metrics]:
        (state, settings), scope = ready, ready.state._scope
        own = state._skeleton.shards.own(state._params)  # A copy, and so made after the passes.
        optimizer = self._optimizer_for(own)
        # All that can fail comes before the update, which may write over the state and the sums.
        summed, extras = Summed.of(grads, state), grads._changed_slots(state)
        reports = [guard.report(grads._to_apply) for guard in scope.guards]
        old = Trained(own, state._opt_state, state.counters, state.scaler)
        job = Update(optimizer, settings, scope.guards, summed, old, scope.donate)
        with timing.section("optimizer"):
            new, metrics = executor_of(state, grads._raw, grads.total).update(self, job, state)
        applied = metrics["applied"]
        if extras:
            extras = ops.select(applied, extras, {name: state._extras[name] for name in extras})
        new = new._evolve(
            buffers=state.buffers and ops.select(applied, grads.buffers, state.buffers),
            rng=prng.advance(state.rng),
            carry=grads.carry,
            extras={**state._extras, **extras},
        )
        for report in reports:
            metrics.update(report)
        if (lr := optimizer.reported_lr(settings)) is not None:
            metrics["lr"] = lr
            metrics.update({f"lr/{k}": x for k, x in optimizer.group_rates(settings).items()})
        return new._report({**metrics, **loss_metrics(metrics["loss"], grads._metrics)})

    def _optimizer_for(self, params: FlatTree) -> Transform:
        has_halves = True in [ops.is_half(dtype) for dtype in params.layout.dtypes]
        return self._for_halves if has_halves else self.optimizer

    def _first_opt_state(self, state: TrainState, own: FlatTree) -> Tree:
        names = state._skeleton.trained_names
        executor_of(state).in_python(lambda: self.optimizer.check_names(names()))
        return self._optimizer_for(own).init_state(own)

    def _flat(self, state: TrainState) -> TrainState:
        """A state that a user may have had in hand, checked and as flat as `init` makes it."""
        params = state._skeleton.layout.params(state._params)
        own = state._skeleton.shards.own(params)
        optimizer = self._optimizer_for(own)
        form = constant(
            self._forms, own.layout, lambda: _on_meta(self._first_opt_state(state, own))
        )
        if (opt_state := pack_like(form, state._opt_state)) is MISFIT:
            fault = pytree.mismatch("state.opt_state", unpack(state._opt_state), unpack(form))
            raise StateError(
                f"{fault or 'state.opt_state has another form'}: the state is not from a step with "
                f"{optimizer}. {CONVERT}"
            )
        if params is state._params and opt_state is state._opt_state:
            return state
        return state._sharing(params=params, opt_state=opt_state)

    def _settings(self, state: TrainState, params: FlatTree) -> Settings:
        optimizer = self._optimizer_for(params)
        settings = optimizer.settings(params, state.counters.updates, state._skeleton.ties)
        if LR_SCALE not in state._extras:
            return executor_of(state).unscaled(optimizer, settings, params.device)
        if not optimizer.has_lr(settings):
            raise StateError(
                f"The state has an lr_scale, but {self.optimizer} lacks a learning rate to scale. "
                "Chain each of your own optimizers with one that has a learning rate: chain(..., "
                "sgd(lr))."
            )
        return optimizer.rescale_lr(settings, state._extras[LR_SCALE])


_CONFLICTS: dict[type, str] = {
    Shard: "lbfgs() needs all parameters and its whole history on each rank.\nUse all_reduce() in "
    "place of shard().",
    AddNoise: "lbfgs() would get the same noise on each of its many gradients, where it hides "
    "nothing.\nWith add_noise(), use another optimizer, such as adam().",
}


_BRANCHES = (
    "lbfgs() branches on the values of the loss, so its step cannot be differentiated or "
    "vmapped.\nUse another optimizer, or detach the batch and the state. For a derivative "
    "by an input, call requires_grad_() on it inside the loss."
)


@attrs.frozen
class LineSearch(Optimize):
    """`optimize` with `lbfgs`. Buffers, carry and metrics are those of the first evaluation."""

    _rules = Optimize._rules._replace(conflicts=_CONFLICTS)  # noqa: SLF001

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        result: tuple[TrainState, Metrics] = torch.compiler.disable(self._in_python)(state, batch)
        return result

    def _in_python(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        assert isinstance(self.optimizer, Lbfgs)
        state, settings = self.prepare(state)
        grads, settings = _search(self.optimizer, self._grads, state, settings, batch)
        return self.apply(Prepared(state, settings), grads)


def _require_guard(state: TrainState) -> None:
    if state.scaler is None or is_fixed(state.scaler.rule):
        return
    if True not in [guard.rejects_nonfinite for guard in state._scope.guards]:
        raise CompositionError(
            "A dynamic loss scale overflows on purpose, and this step would apply those gradients."
            "\nSkip them: skip_nonfinite(optimize(grads, optimizer))."
        )


def _on_meta(tree: Tree) -> Tree:
    return ops.map(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), tree)


def _search(
    optimizer: Lbfgs, grad_fn: GradFn, state: TrainState, settings: Settings, batch: Batch
) -> tuple[Grads, Settings]:
    """The first evaluation, and the settings with which the update ends where the search did."""
    executor_of(state).refuse_gradients(state, CompositionError, _BRANCHES)
    executor_of(state).on_host(str(optimizer.facts.host_work))
    objective = Objective(grad_fn, state, batch)
    grads, params, opt_state = objective.first, state._params, state._opt_state
    executor_of(state, grads._raw, grads.total).refuse_gradients(state, CompositionError, _BRANCHES)
    if not grads.weight:  # which is a skip
        return grads, settings

    if (first := _evaluation(grads)).is_finite():
        outcome = optimizer.search(objective, first, params, opt_state, settings["lr"].item())
        if not outcome.finite:  # The guards and the loss scale learn it from the norm.
            grads = grads._evolve(factor=grads._factor * torch.nan)
    else:
        outcome = Outcome.failed(params, opt_state)
    # As in torch, the history may move a parameter that the loss has not used this time.
    grads = grads._evolve(used=ops.map(torch.ones_like, grads._used))
    return grads, {**settings, "outcome": outcome}


class Objective:
    """The loss as a function of the parameters alone: on the same data and random numbers."""

    def __init__(self, grads: GradFn, state: TrainState, batch: Batch) -> None:
        self._grads, self._state, self._batch = grads, state, batch
        self._grad_mode = torch.is_grad_enabled()  # which torch's optimizer changes
        self._spares: list[list[Any]] = []  # what `fit` gave in place of dropped microbatches
        self._redraw = state._scope.position.redraw
        self.first = grads(state._at(redraw=self._redraw and self._kept_redraw), batch)

    def __call__(self, params: FlatTree) -> Evaluation:
        spares = iter(self._spares)
        state = self._state._at(redraw=self._redraw and (lambda: next(spares, [])))
        with torch.set_grad_enabled(self._grad_mode):
            grads = self._grads(state._evolve(params=params), self._batch)
        loss, gradient = _evaluation(grads)
        if not grads.weight or _dropped(grads) > _dropped(self.first):
            # Losing the data on which it does worst must not look like progress.
            nans = ops.map(lambda x: x * torch.nan, gradient)
            return Evaluation(torch.full_like(loss, torch.inf), nans)
        return Evaluation(loss, gradient)

    def _kept_redraw(self) -> list[Any]:
        assert self._redraw is not None
        self._spares.append(self._redraw())
        return self._spares[-1]


def _evaluation(grads: Grads) -> Evaluation:
    with torch.no_grad():
        return Evaluation(ops.divide(grads.total, grads.weight), grads._to_apply())


def _dropped(grads: Grads) -> int:
    return sum(int(grads.metrics.get(name, 0)) for name in ("dropped", "oom_dropped"))
