"""`as_loss`: a gradient function inside a loop that is not ours.

The gradient is computed at once, on a state that is a view of the live module. The loss that comes
back holds it, and its backward pass only hands it over.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from stepfn.comm.group import RankGroup
from stepfn.compat import devices, torch_private
from stepfn.compiler.backend import Cache
from stepfn.core import Batch, GradFn, Grads, Metrics, Rules, TrainState
from stepfn.core.batch import batch_tensors
from stepfn.core.focus import Focus
from stepfn.core.layer import require_grad_fn, set_up, stack_traits, wrt_of
from stepfn.core.loss_scale import DynamicScale, is_fixed, new_scaler
from stepfn.core.scope import Live
from stepfn.core.state import live_state
from stepfn.errors import ArgumentError, BatchError, CompositionError, LossError, RankError
from stepfn.execution.checks import LiveChecks
from stepfn.metrics.merge import Reported, attach_rules, loss_metrics, values_of
from stepfn.model import frozen
from stepfn.model.live import LiveSkeleton
from stepfn.model.validate import check_live_module
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, Layout

_RULES = Rules("as_loss", instead="Give it the step's gradient function: as_loss(step.grads).")
_MOST_SETUPS = 8  # of one model
_GROWTH_CALLS, _LARGEST_SCALE = 1000, 2.0**24


def as_loss(grads: GradFn) -> "AsLoss":
    """Use a gradient function in your own loop, in Lightning, in Accelerate or in the `Trainer`.

    The result is a function `(model, batch) -> (loss, metrics)`, and the one name in stepfn that is
    not pure. It runs `grads` on the module as it is now, and moves its buffers. `loss` is the mean,
    as an ordinary tensor whose backward pass adds to `.grad`. Under `no_grad` it only evaluates.
    Its method `attach(trainer)` makes it the training loss of a transformers `Trainer`.

    Under `no_grad` the module keeps its own modes. If a combinator reads gradients, as
    `cached_grad` or your own may, each call draws one seed from the global generator. In fp16, your
    `GradScaler` skips an update only if every loss scale overflows.

    Args:
        grads: A gradient function, such as `trim_padding(fuse_head(grad(loss_fn), ...), ...)`.

    Raises:
        ModelError: From a call, if the parameters are sharded, as under FSDP.
        CompositionError: For `shard`, and from a call for `all_reduce` inside DDP.
        LossError: From a call, if the loss depends on a trained tensor outside the model.

    Examples:
        >>> loss_fn = sf.as_loss(sf.accumulate(sf.grad(lambda model, x: model(x).mean()), 2))
        >>> model = nn.Linear(1, 1)
        >>> loss, metrics = loss_fn(model, torch.tensor([[1.0], [2.0], [6.0]]))
        >>> loss.backward()
        >>> model.weight.grad, metrics["weight"]
        (tensor([[3.]]), tensor(3))
    """
    require_grad_fn(grads, _RULES)
    if stack_traits(grads).shards:
        raise CompositionError(
            "shard() keeps its shards in a state, and as_loss() has none.\nUse all_reduce() or "
            "DistributedDataParallel, or train with stepfn's own step."
        )
    return AsLoss(grads)


class _Known:
    """What earlier calls have found out about a model, with the same modes and trained names."""

    def __init__(self) -> None:
        self.calls = 0
        self.audited: WeakKeyDictionary[object, dict[Any, Any]] = WeakKeyDictionary()
        self.trials: WeakKeyDictionary[object, dict[Any, Any]] = WeakKeyDictionary()
        self.scale: float | None = None  # of the loss, if the model computes in fp16
        self.ranks_agree = False


_known: Any = WeakIdKeyDictionary()  # by model. Not in an `AsLoss`, which a host may pickle.


@attrs.frozen(repr=False, eq=False)
class AsLoss:
    grads: GradFn

    def __repr__(self) -> str:
        return f"as_loss({self.grads!r})"

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Metrics]:
        run = torch.compiler.disable(self._run) if torch_private.is_compiling() else self._run
        result: tuple[Tensor, Metrics] = run(model, batch)
        return result

    def attach(self, trainer: Any) -> None:
        """Make this the training loss of a transformers `Trainer`. Evaluation keeps its own."""
        _refuse_own_objective(trainer)
        trainer.compute_loss = _TrainerLoss(self, trainer, trainer.compute_loss)

    def _run(self, model: Any, batch: Batch) -> Any:
        if type(model).__name__ == "_FabricModule":  # which has no public way to its DDP
            precision, inner = model._strategy.precision, model._forward_module  # noqa: SLF001
            with precision.forward_context():
                return self._run(inner, precision.convert_input(batch))
        model = torch_private.uncompiled(model) if isinstance(model, nn.Module) else model
        if not isinstance(model, DistributedDataParallel):
            return self._on_module(model, batch)
        # DDP's own forward pass must run, once, for it to reduce in the backward pass.
        vars(model)["module"] = _StandIn(model.module, self._run)
        try:
            return model(batch)
        finally:
            del vars(model)["module"]

    def _on_module(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Metrics]:
        check_live_module(model)
        training, traits = torch.is_grad_enabled(), stack_traits(self.grads)
        if training and any(x.requires_grad for x in batch_tensors(batch)):
            raise BatchError(
                "A tensor of the batch requires grad, but as_loss() differentiates only the "
                "model's parameters. Compute it inside the loss function, or detach it. For a "
                "derivative by an input, call requires_grad_() on it there."
            )
        with devices.trainable_results():
            skeleton = LiveSkeleton(model)
            state = live_state(skeleton, seeded=traits.reads_grads)
        kind = state.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        setup = skeleton.layout, tuple(part.training for part in model.modules()), autocast
        known: _Known = _known.setdefault(model, Cache(_MOST_SETUPS)).use(setup, _Known)
        skeleton.audited, skeleton.trials = known.audited, known.trials
        if (ranks := traits.ranks()) is not None:
            _check_ranks(ranks, skeleton, known)
        # A combinator that reads gradients may run a pass twice, and needs the same numbers then.
        live = Live(known.calls, seeded=traits.reads_grads)
        state = self._with_slots(state._within(live=live, training=training, autocast=autocast))
        with devices.no_autocast(state.device):
            found = self._scaled(state, batch, known) if training else self.grads(state, batch)
        known.calls += 1
        skeleton.keep_buffers(found.buffers)
        loss = ops.divide(found.total.detach(), found.weight)
        reported: Reported = {
            "loss": loss,
            "weight": found.weight,
            **loss_metrics(loss, found._metrics),
        }
        attach_rules(reported)
        return _with_gradient(loss, found, skeleton) if training else loss, values_of(reported)

    def _with_slots(self, state: TrainState) -> TrainState:
        if (wrt := wrt_of(self.grads)) is not None:
            state = Focus(state, wrt).state
        if (state := set_up(self.grads, state))._extras:
            raise CompositionError(
                f"A combinator keeps the slots {list(state._extras)}, but as_loss() keeps no state "
                "between calls.\n"
                "Keep those values in buffers of the model."
            )
        return state

    def _scaled(self, state: TrainState, batch: Batch, known: _Known) -> Grads:
        """In fp16 the loss needs a scale of ours, since the host's comes after the backward pass.

        The host's scaler could not lower it, so a call that overflows is repeated with less.
        """
        rule = DynamicScale() if state.scaler is None else state.scaler.rule
        if is_fixed(rule):
            return self.grads(state, batch)
        if known.scale is None:
            if state.scaler is None and state._scope.autocast is not torch.float16:
                found = self.grads(state, batch)
                # Accelerate enters its autocast inside the model's forward().
                if not LiveChecks.have_seen_fp16(state._skeleton):
                    return found
                del found
                known.trials.clear()
            known.scale = rule.init_scale
        elif known.calls % _GROWTH_CALLS == 0:
            known.scale = min(2 * known.scale, _LARGEST_SCALE)
        scale, scaler = known.scale, new_scaler(rule, state.device)
        while True:
            scaler.scale.fill_(scale)
            found = self.grads(state._evolve(scaler=scaler), batch)
            # `drop_nonfinite` counts an overflow, and hides it.
            if found._norm().isfinite() and not found.metrics.get("overflows"):
                known.scale = scale
                return found
            if scale <= rule.min_scale or not found.total.isfinite():
                return found  # The fault is the batch's own.
            del found
            scale = max(scale / 4, rule.min_scale)


def _refuse_own_objective(trainer: Any) -> None:
    """Raise if the trainer is set to change the model's loss, since `attach` would undo that."""
    is_dft = getattr(trainer.args, "loss_type", None) == "dft"  # an option of TRL's SFTTrainer
    if is_dft or trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        raise ArgumentError(
            'The Trainer has label smoothing, a compute_loss_func or loss_type="dft", which this '
            "loss would replace. Leave that out, and do it in the loss function that you give to "
            "grad()."
        )
    if getattr(trainer, "aux_loss_enabled", False):  # TRL's default for a mixture of experts
        config = trainer.model.config.get_text_config()
        models_own = getattr(config, "router_aux_loss_coef", 0) * config.output_router_logits
        if getattr(trainer, "router_aux_loss_coef", models_own) != models_own:
            raise ArgumentError(
                "The Trainer adds a load-balancing loss, which this loss would replace. Load the "
                "model with output_router_logits=True and the same router_aux_loss_coef, so that "
                "its own loss has that term. Or set router_aux_loss_coef=0 in the Trainer's "
                "arguments, if your loss function adds the term or you do not want it."
            )


@attrs.define(eq=False)
class _TrainerLoss:
    """A `compute_loss` that keeps `.grad` the weighted mean of the update's batches so far.

    The `Trainer`'s count of labels is not used, since it need not be the loss's weight.
    """

    loss_fn: AsLoss
    trainer: Any
    its_own: Callable[..., Any]
    run: Any = None  # the Trainer's state, which each `train()` makes anew
    update: int = 0
    weight: float = 0.0
    mean: float = 0.0

    def __call__(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        trainer = self.trainer
        if return_outputs or not torch.is_grad_enabled():
            return self.its_own(
                model, inputs, return_outputs, num_items_in_batch=num_items_in_batch
            )
        if self.run is not trainer.state or self.update != trainer.state.global_step:
            self.run, self.update = trainer.state, trainer.state.global_step
            self.weight = self.mean = 0.0
        loss, metrics = self.loss_fn(model, inputs)
        weight = added = metrics["weight"].float()
        if trainer.args.average_tokens_across_devices:
            added = trainer.accelerator.reduce(weight, "mean")  # as DDP averages the ranks
        total = self.weight + added.item()
        kept = self.weight / total if total else 0.0
        for param in model.parameters():
            if param.grad is not None:
                param.grad.mul_(kept)
        # The Trainer logs the sum of what it gets, so it gets the change in the mean.
        change = loss * (weight.item() / (total or 1)) - (1 - kept) * self.mean
        self.weight, self.mean = total, self.mean + change.item()
        is_share = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_share is None:
            is_share = num_items_in_batch is not None
        return change if is_share else change * trainer.current_gradient_accumulation_steps


@attrs.frozen
class _StandIn:
    """For the module inside DDP: all the same, but for what a call does."""

    _module: nn.Module
    _run: Callable[[nn.Module, Batch], Any]

    def __call__(self, batch: Batch) -> Any:
        return self._run(self._module, batch)

    def __getattr__(self, name: str) -> Any:
        return self if name == "forward" else getattr(self._module, name)


def _check_ranks(ranks: RankGroup, skeleton: LiveSkeleton, known: _Known) -> None:
    if torch_private.inside_ddp():
        raise CompositionError(
            "all_reduce() inside DistributedDataParallel would reduce each gradient twice.\nLeave "
            "all_reduce() out, or do not wrap the model."
        )
    if not known.ranks_agree:
        sums = ranks.gather({name: frozen.checksum(x) for name, x in skeleton.params.items()})
        if differing := [name for own in sums for name in own if own[name] != sums[0].get(name)]:
            raise RankError(
                f"The parameter {differing[0]!r} differs between the ranks, and as_loss() does not "
                "synchronize parameters. Use the same seed on all ranks before you make the model, "
                "or broadcast it."
            )
        known.ranks_agree = True


def _with_gradient(loss: Tensor, found: Grads, skeleton: LiveSkeleton) -> Tensor:
    assert found._used is not None
    sums, used = found._summed(), torch.stack(found._used.leaves()).tolist()
    # Of a batch with nothing to learn from, all get zeros, or DDP would wait for them for ever.
    names = list(compress(sums.layout.names, used)) or sums.layout.names
    params = [skeleton.params[name] for name in names]
    receivers = _Receivers(sums.layout, names, skeleton.sparse)
    result: Tensor = _HandOver.apply(loss, (*sums.buffers, found.weight), receivers, *params)  # type: ignore[no-untyped-call]
    return result


class _Receivers(NamedTuple):
    layout: Layout
    names: list[str]  # of the parameters that get a gradient
    sparse: set[str]


class _HandOver(torch.autograd.Function):
    """A loss whose gradient is `known` already: the buffers of its sums, and their weight."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, known: tuple[Tensor, ...], receivers: _Receivers, *params: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*known)
        ctx.receivers = receivers
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise LossError(
                "The loss of as_loss() has no second derivative. Leave create_graph out, or take "
                "that gradient inside the loss function."
            )
        (*buffers, weight), (layout, names, sparse) = ctx.saved_tensors, ctx.receivers
        sums = FlatTree(layout, buffers)
        # Unless they are needed again, their memory becomes that of `.grad`.
        sums = ops.clone(sums) if torch_private.retains_graph() else sums
        ops.scale_(sums, ops.divide(upstream, weight))
        leaves = dict(zip(layout.names, sums.leaves(), strict=True))
        gradients = [leaves[x].to_sparse(1) if x in sparse else leaves[x].detach() for x in names]
        return None, None, None, *gradients
