"""`optimize`: from a gradient function to a step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import torch

from stepfn.combinators.steps.update import Summed, Updated, update
from stepfn.compat import devices, torch_private
from stepfn.compiler.backend import Stage
from stepfn.core import timing
from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, GradFn, Metrics, Step, contains, require_grad_fn
from stepfn.core.loss_scale import is_fixed
from stepfn.core.scope import Scope
from stepfn.core.slots import LR_SCALE
from stepfn.core.state import TrainState
from stepfn.errors import CompositionError, StateError
from stepfn.metrics.aggregate import with_loss_metrics
from stepfn.model.module import ModuleSkeleton
from stepfn.model.skeleton import Skeleton
from stepfn.optim._decay_mask import ModelNames
from stepfn.optim._transform import Optimizer, Settings, Transform, as_transform
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.flat import FlatTree, Layout, unpack
from stepfn.tensors.forms import MISFIT, pack_like
from stepfn.tensors.pytree import Tree


def optimize(grads: GradFn, optimizer: Optimizer) -> Step:
    """Divide the summed gradients by their weight and apply the optimizer.

    A total weight of zero is a skip, with loss 0. Under `add_noise` the noise is still applied.

    >>> import stepfn as sf
    >>> step = sf.optimize(sf.grad(lambda w, x: (w * x).mean()), sf.optim.sgd(0.5))
    >>> state, metrics = step(step.init(torch.zeros(())), torch.tensor([2.0, 4.0]))
    >>> state.params, metrics["grad_norm"]
    (tensor(-1.5000), tensor(3.))
    """
    require_grad_fn(grads, "optimize", "For several optimizers: optimize(grads, chain(a, b)).")
    transform = as_transform(optimizer)
    if (clip := transform.bare_clip()) is not None:
        raise CompositionError(
            f"{clip} alone would add the gradient to the parameters, and so climb the loss.\n"
            f"Put an optimizer after it: chain({clip}, sgd(0.1))."
        )
    return Optimize(grads, transform)


@attrs.frozen(repr=False, eq=False)
class Optimize(Step):
    inner: GradFn
    optimizer: Transform
    _forms: dict[Layout, Tree] = attrs.field(init=False, factory=dict)  # opt_state, on meta
    _has_no_reader: bool = attrs.field(init=False)
    _adds_noise: bool = attrs.field(init=False)

    _name = "optimize"

    @_has_no_reader.default
    def _no_layer_reads_the_sums(self) -> bool:
        return not (contains(self.inner, "wrap") or contains(self.inner, "add_noise"))

    @_adds_noise.default
    def _a_layer_adds_noise(self) -> bool:
        return contains(self.inner, "add_noise")

    def _arguments(self) -> list[str]:
        return [repr(self.optimizer)]

    def _user_code(self) -> list[Any]:
        return self.optimizer.user_code()

    def _setup(self, state: TrainState) -> TrainState:
        state = self.inner._setup(state)
        _require_guard(state)
        params = state.skeleton.layout.params(state.flat_params)
        own = _own_part(state, params)
        if own.layout.shard_spec is not None and not self.optimizer.is_elementwise():
            raise CompositionError(
                f"{self.optimizer} may need whole parameters, and each rank has only a part.\nUse "
                "all_reduce() on a model that is not cut, or an optimizer that works element by "
                "element, such as adamw()."
            )
        opt_state = self._first_opt_state(state, own)
        self._remember(own.layout, opt_state)
        return state.evolve(params=params, opt_state=opt_state)

    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        ready = self._prepared(state)
        unread = self._has_no_reader and state.scope.observer is None
        grads = self.inner(ready.state.within(unread=True) if unread else ready.state, batch)
        return self._apply(ready, grads, spare=unread)

    def _prepared(self, state: TrainState) -> "Prepared":
        _require_guard(state)
        if state.skeleton.shards is not None and not contains(self, "shard"):
            raise StateError(
                "The state is sharded, but this step has no shard(). Use its own step."
            )
        if state.claim.is_untouched(self, state.flat_params, state.flat_opt_state):
            own, taped = _own_part(state, state.flat_params), False
        else:
            params = state.skeleton.layout.params(state.flat_params)
            own = _own_part(state, params)
            opt_state = self._packed_state(state, own)
            # The claim stays: what is packed already is still shared with the caller's state.
            state = state.evolve(params=params, opt_state=opt_state, claim=state.claim)
            taped = ops.needs_grad(params, opt_state)
        settings, scope = self._settings(state, own), state.scope
        if taped or ops.needs_grad(settings):  # Then so may be what the loss closes over.
            return Prepared(state.within(attached=True), own, settings, scope)
        return Prepared(state, own, settings, scope)

    def _apply(
        self, ready: "Prepared", grads: Grads, spare: bool = False
    ) -> tuple[TrainState, Metrics]:
        state, params, settings, scope = ready
        opt_state, raw, used = state.flat_opt_state, grads.raw, grads.flat_used
        assert raw is not None and used is not None
        if raw.layout is not params.layout:
            raw, used = state.skeleton.shards.part(raw), state.skeleton.shards.flags(used)
        factor, total, weight = (x.view(1) for x in (grads.factor, grads.total, grads.weight))
        overflows = (
            grads.metric_values["overflows"].value.view(1)
            if "overflows" in grads.metric_values
            else None
        )
        noisy = _has_noise(grads).view(1) if self._adds_noise else None
        summed = Summed(raw, used, factor, total, weight, overflows, noisy, spare)
        attached = torch_private.tracing() or state.scope.attached or ops.needs_grad(raw, total)
        in_place = scope.donated and not attached

        def apply(stage: Any) -> Any:
            trained = params, opt_state, state.counters, state.scaler
            return stage(
                self.optimizer, settings, summed, *trained, scope.guarded, scope.limits, in_place
            )

        with timing.section("optimizer"):
            new = apply(update) if attached else self._by_backend(apply, scope, params.layout)
            if params is not state.flat_params:
                out = state.flat_params if in_place else None
                new = new._replace(params=state.skeleton.shards.whole(new.params, out))
        if attached and ops.peek(new.metrics["applied"]) is False:  # or 0 * NaN would come back
            new = new._replace(params=ops.clone(params), opt_state=ops.clone(opt_state))

        if noisy is not None:  # The observer's mean is the one that was applied.
            grads = grads.evolve(weight=grads.weight + (noisy[0] & (grads.weight == 0)))
        metrics = {**new.metrics, **(scope.observer(grads) if scope.observer else {})}
        if (rate := self.optimizer.reported_lr(settings)) is not None:
            metrics["lr"] = rate
        state = state.evolve(
            params=new.params,
            opt_state=new.opt_state,
            buffers=ops.select(metrics["applied"], grads.buffers, state.buffers),
            scaler=new.scaler,
            rng=prng.advance(state.rng),
            carry=grads.carry,
            counters=new.counters,
            scope=scope,
        )
        if not attached:
            state.claim.made = self, new.params, new.opt_state
        return state, with_loss_metrics(metrics, grads.metric_values, scope)

    def _by_backend(
        self, apply: Callable[[Stage], Updated], scope: Scope, layout: Layout
    ) -> Updated:
        backend = scope.backend
        with torch.no_grad():
            if (reason := self.optimizer.host_work()) is None:
                return backend._run(update, (self, layout), apply)
            backend._on_host(reason)
            return apply(update)

    def _settings(self, state: TrainState, params: FlatTree) -> Settings:
        settings = self.optimizer.settings(params, state.counters.updates)
        if LR_SCALE not in state.slots:
            if devices.is_lazy(
                device := params.device
            ):  # so that a first scale gives the same graph
                return self.optimizer.rescale_lr(settings, ops.number(1, torch.float64, device))
            return settings
        if not self.optimizer.has_lr(settings):
            raise StateError(
                f"The state has an lr_scale, but {self.optimizer} lacks a learning rate to scale. "
                "Let each of your own optimizers end in one that has: chain(..., sgd(lr))."
            )
        return self.optimizer.rescale_lr(settings, state.slots[LR_SCALE])

    def _remember(self, layout: Layout, opt_state: Tree) -> Tree:
        if torch_private.tracing():
            return opt_state
        self._forms[layout] = ops.map(
            lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), opt_state
        )
        return self._forms[layout]

    def _first_opt_state(self, state: TrainState, params: FlatTree) -> Tree:
        if not torch.compiler.is_compiling():
            self.optimizer.check_names(_model_names(state.skeleton))
        return self.optimizer.init_state(params)

    def _packed_state(self, state: TrainState, params: FlatTree) -> Tree:
        """`opt_state` packed as `init` packs it, after a check that it is this optimizer's."""
        opt_state = state.flat_opt_state
        form = None if torch.compiler.is_compiling() else self._forms.get(params.layout)
        if form is None:
            form = self._remember(params.layout, self._first_opt_state(state, params))
        packed = pack_like(form, opt_state)
        if packed is MISFIT:
            fault = pytree.mismatch("state.opt_state", unpack(opt_state), unpack(form))
            raise StateError(
                f"{fault or 'state.opt_state has another form'}: the state is not from a step with "
                f"{self.optimizer}. Make one with this step's init(); to keep the weights, "
                "step.init(to_module(state))."
            )
        return packed


class Prepared(NamedTuple):
    """A step that is ready for its gradients."""

    state: TrainState  # checked and packed
    own: FlatTree  # the parameters, or this rank's part of them
    settings: Settings
    scope: Scope


def _own_part(state: TrainState, params: FlatTree) -> FlatTree:
    shards = state.skeleton.shards
    part: FlatTree = shards.part(params) if shards and shards.what == "optimizer" else params
    return part


def _has_noise(grads: Grads) -> torch.Tensor:
    """False if a wrap has set the weight to zero, or data was dropped: that is no empty batch."""
    counts = [
        grads.metric_values[name]
        for name in ("dropped", "oom_dropped")
        if name in grads.metric_values
    ]
    return (grads.factor != 0) & (sum(count.value for count in counts) == 0)


def _model_names(skeleton: Skeleton) -> ModelNames:
    names: dict[str, str | None] = {name: name for name in skeleton.layout.names}
    if isinstance(skeleton, ModuleSkeleton):
        first: dict[int, str] = {}
        for name, param in skeleton.root.named_parameters(remove_duplicate=False):
            names[name] = names.get(first.setdefault(id(param), name))
    return names


def _require_guard(state: TrainState) -> None:
    if state.scaler is None or state.scope.guarded or is_fixed(state.scaler.rule):
        return
    raise CompositionError(
        "A dynamic loss scale overflows on purpose, and this step would apply those gradients.\n"
        "Skip them: skip_nonfinite(optimize(grads, optimizer))."
    )
