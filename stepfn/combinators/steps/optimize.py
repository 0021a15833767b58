"""`optimize`: from a gradient function to a step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import attrs
import torch

from stepfn.combinators.grads.shard import for_update
from stepfn.combinators.steps import line_search
from stepfn.comm.group import NO_REDUCTION, unreduced
from stepfn.compat import devices, torch_private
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
from stepfn.core.donation import hold_interrupts
from stepfn.core.layer import TRAITS_INSIDE, wrt_of
from stepfn.core.loss_scale import check_scaler, is_fixed
from stepfn.core.slots import LR_SCALE
from stepfn.core.stage_runner import Stage, StageKind
from stepfn.errors import CompositionError, RankError, StateError, check_flag
from stepfn.execution.staged import gathers, verified
from stepfn.execution.update import Summed, Trained, tried_update, update
from stepfn.metrics.merge import loss_metrics
from stepfn.model.skeleton import Skeleton
from stepfn.optim._lbfgs import Lbfgs
from stepfn.optim._master_weights import with_masters
from stepfn.optim._transform import Optimizer, Settings, Transform, as_transform
from stepfn.tensors import ops, prng, pytree, trace
from stepfn.tensors.flat import MISFIT, FlatTree, Layout, pack_like, unpack
from stepfn.tensors.pytree import Tree
from stepfn.trial.compare import Attempt
from stepfn.trial.sandbox import Sandbox
from stepfn.trial.summary import Summary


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
    if (clip := transform.bare_clip()) is not None:
        raise CompositionError(
            f"{clip} alone would add the gradient to the parameters, and so climb the loss.\n"
            f"Put an optimizer after it: chain({clip}, sgd(0.1))."
        )
    if isinstance(transform, Lbfgs):
        return LineSearch(grads, transform)
    return Optimize(grads, transform, master_weights=master_weights)


class OptStates:
    def __init__(self, optimizer: Transform) -> None:
        self.optimizer = optimizer
        self._forms: dict[Layout, Tree] = {}  # on the meta device

    def first(self, skeleton: Skeleton, params: FlatTree) -> Tree:
        """`params` are those that this rank updates."""
        if not torch.compiler.is_compiling():
            self.optimizer.check_names(skeleton.trained_names())
        opt_state = self.optimizer.init_state(params)
        if not torch_private.tracing():
            self._forms[params.layout] = ops.map(
                lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), opt_state
            )
        return opt_state

    def flattened(self, state: TrainState, params: FlatTree) -> Tree:
        """`state.opt_state` as flat as `first` makes it, if it is this optimizer's."""
        form = None if torch.compiler.is_compiling() else self._forms.get(params.layout)
        if form is None:
            form = self.first(state._skeleton, params)
        flat = pack_like(form, state._opt_state)
        if flat is MISFIT:
            fault = pytree.mismatch("state.opt_state", unpack(state._opt_state), unpack(form))
            raise StateError(
                f"{fault or 'state.opt_state has another form'}: the state is not from a step with "
                f"{self.optimizer}. Make one with this step's init(); to keep the weights, "
                "step.init(to_module(state))."
            )
        return flat


class Prepared(NamedTuple):
    """A step that is ready for its gradients."""

    state: TrainState  # checked, and flat
    own: FlatTree  # the parameters that this rank updates
    settings: Settings


@attrs.frozen
class Optimize(Step):
    inner: GradFn
    optimizer: Transform
    master_weights: bool = attrs.field(default=True, kw_only=True)
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)
    _grads: GradFn = attrs.field(init=False)
    _opt_states: tuple[OptStates, OptStates] = attrs.field(init=False)  # for full and half weights

    _rules = Rules(
        "optimize", Level.UPDATE, instead="For several optimizers: optimize(grads, chain(a, b))."
    )

    @_grads.default
    def _inner_for_update(self) -> GradFn:
        return for_update(self.inner) if isinstance(self.inner, GradFn) else self.inner

    @_opt_states.default
    def _new_opt_states(self) -> tuple[OptStates, OptStates]:
        plain = OptStates(self.optimizer)
        return plain, OptStates(with_masters(self.optimizer)) if self.master_weights else plain

    def _for(self, params: FlatTree) -> OptStates:
        return self._opt_states[True in [ops.is_half(dtype) for dtype in params.layout.dtypes]]

    @property
    def _traits(self) -> Traits:
        return Traits(decides=self.optimizer.host_work() is not None)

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
        if own.layout.shard_spec is not None and not self.optimizer.is_shardable():
            raise CompositionError(
                f"{self.optimizer} may need whole parameters, and each rank has only a part.\nUse "
                "all_reduce() on a model that is not sharded, or an optimizer that can be "
                "sharded, such as adamw() or muon()."
            )
        return state._evolve(params=params, opt_state=self._for(own).first(state._skeleton, own))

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
        if state._trained.maker is self and not torch_private.tracing():
            own, taped = skeleton.shards.own(state._params), False
        else:
            params = skeleton.layout.params(state._params)
            own = skeleton.shards.own(params)
            opt_state = self._for(own).flattened(state, own)
            if not _is_same((params, opt_state), (state._params, state._opt_state)):
                state = state._sharing(params=params, opt_state=opt_state)
            taped = ops.needs_grad(params, opt_state)
        settings = self._settings(state, own)
        if taped or ops.needs_grad(settings):  # Then so may be what the loss closes over.
            state = state._within(taped=True)
        return Prepared(state, own, settings)

    def apply(self, ready: Prepared, grads: Grads) -> tuple[TrainState, Metrics]:
        (state, own, settings), scope = ready, ready.state._scope
        optimizer = self._for(own).optimizer
        # All that can fail comes before the update, which may write over the state and the sums.
        summed = Summed.of(grads, state)
        extras = grads._changed_slots(state)
        reports = [guard.report(grads._to_apply) for guard in scope.guards]
        taped = torch_private.tracing() or scope.taped or ops.needs_grad(grads._raw, grads.total)
        in_place = scope.donate and not taped
        if scope.donate and (whole := trace.current()) is not None:
            whole.in_place = True
        old = Trained(own, state._opt_state, state.counters, state.scaler)

        def work(summed: Summed, old: Trained, stage: Stage) -> Any:
            return stage(optimizer, settings, scope.guards, summed, old, in_place)

        with timing.section("optimizer"):
            if taped:
                new, metrics = work(summed, old, update)
            else:
                new, metrics = self._run(work, summed, old, state)
            params = state._skeleton.shards.rejoined(new.params, state._params, in_place)
        opt_state, applied = new.opt_state, metrics["applied"]
        if taped and ops.peek(applied) is False:  # or 0 * NaN would come back
            params, opt_state = ops.clone((state._params, state._opt_state))

        if extras:
            extras = ops.select(applied, extras, {name: state._extras[name] for name in extras})
        state = state._evolve(
            params=params,
            opt_state=opt_state,
            buffers=state.buffers and ops.select(applied, grads.buffers, state.buffers),
            scaler=new.scaler,
            rng=prng.advance(state.rng),
            carry=grads.carry,
            counters=new.counters,
            extras={**state._extras, **extras},
        )
        if not taped:
            state._trained.maker = self
        metrics = {name: x for part in (metrics, *reports) for name, x in part.items()}
        if (lr := optimizer.reported_lr(settings)) is not None:
            metrics["lr"] = lr
            metrics.update({f"lr/{k}": x for k, x in optimizer.group_rates(settings).items()})
        return state._report({**metrics, **loss_metrics(metrics["loss"], grads._metrics)})

    def _run(
        self, work: Callable[..., Any], summed: Summed, old: Trained, state: TrainState
    ) -> Any:
        layout = old.params.layout

        def run(given: TrainState, summed: Summed = summed, old: Trained = old) -> Any:
            return given._scope.runner.run(update, (self, layout), partial(work, summed, old))

        def probe(given: TrainState, attempt: Attempt) -> Summary:
            is_ours = not self.optimizer.user_code()
            return tried_update(partial(run, given), summed, old, attempt, samples=is_ours)

        def sandbox() -> Sandbox:
            sharded = bool(layout.shard_spec) or gathers(state)
            return Sandbox(sharded=sharded, saves=bool(self.optimizer.user_code()))

        hold_interrupts()
        with torch.no_grad():
            if (reason := self.optimizer.host_work()) is None:
                return verified(StageKind.UPDATE, self, state, run, probe, sandbox)
            state._scope.runner.on_host_work(reason)
            return work(summed, old, update)

    def _settings(self, state: TrainState, params: FlatTree) -> Settings:
        optimizer = self._for(params).optimizer
        settings = optimizer.settings(params, state.counters.updates, state._skeleton.ties)
        if LR_SCALE not in state._extras:
            if devices.is_lazy(params.device):  # so that a first scale gives the same graph
                one = ops.number(1, torch.float64, params.device)
                return optimizer.rescale_lr(settings, one)
            return settings
        if not optimizer.has_lr(settings):
            raise StateError(
                f"The state has an lr_scale, but {self.optimizer} lacks a learning rate to scale. "
                "Let each of your own optimizers end in one that has: chain(..., sgd(lr))."
            )
        return optimizer.rescale_lr(settings, state._extras[LR_SCALE])


@attrs.frozen
class LineSearch(Optimize):
    """`optimize` with `lbfgs`. Buffers, carry and metrics are those of the first evaluation."""

    _rules = Optimize._rules._replace(conflicts=line_search.CONFLICTS)  # noqa: SLF001

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        result: tuple[TrainState, Metrics] = torch.compiler.disable(self._in_python)(state, batch)
        return result

    def _in_python(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        assert isinstance(self.optimizer, Lbfgs)
        state, own, settings = self.prepare(state)
        grads, settings = line_search.search(self.optimizer, self._grads, state, settings, batch)
        return self.apply(Prepared(state, own, settings), grads)


def _require_guard(state: TrainState) -> None:
    if state.scaler is None or is_fixed(state.scaler.rule):
        return
    if True not in [guard.rejects_nonfinite for guard in state._scope.guards]:
        raise CompositionError(
            "A dynamic loss scale overflows on purpose, and this step would apply those gradients."
            "\nSkip them: skip_nonfinite(optimize(grads, optimizer))."
        )


def _is_same(new: Tree, old: Tree) -> bool:
    ours, theirs = list(pytree.walk(new)), list(pytree.walk(old))
    return len(ours) == len(theirs) and False not in [
        a[0] == b[0] and a[1] is b[1] for a, b in zip(ours, theirs, strict=True)
    ]
