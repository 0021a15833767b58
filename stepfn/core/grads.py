"""What a gradient function returns."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core.donation import unshare
from stepfn.core.loss import as_dict, as_weight
from stepfn.core.state import TrainState, check_tensors
from stepfn.errors import ArgumentError, CompositionError, StateError
from stepfn.metrics.merge import merge_metrics
from stepfn.metrics.rules import (
    RESERVED_METRICS,
    MetricValues,
    Ratio,
    metrics_if,
    part_metrics,
    without_void_rows,
)
from stepfn.metrics.term_metrics import apart_from_loss
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, Layout, unpack
from stepfn.tensors.pytree import Tree

_FIELDS = ("sums", "used", "total", "weight", "metrics", "buffers", "carry", "extras")
_DEFAULTS = {"owned": True, "has_run": True, "forced": None, "guess": None}
_REAL = {torch.float64: torch.float64, torch.complex128: torch.float64}


class Guess(Protocol):
    def check(self) -> None:
        """Before a bare loss is merged with another, raise if parts do not give the whole."""

    def within(self, context: Callable[[], AbstractContextManager[None]]) -> "Guess":
        """The same, with a context that the loss has run in."""


@attrs.frozen(init=False, eq=False, repr=False, slots=False)
class Grads:
    """What a gradient function returns: summed gradients, and the loss that they come from.

    `mean()` is what a plain loop has in `p.grad`.

    Attributes:
        total: The summed loss.
        weight: What it sums over.
        buffers: The buffers, as the forward pass left them.
        carry: The carry, as the forward pass left it.
        extras: The slots of the state that a layer has changed.

    Examples:
        >>> grads = sf.grad(lambda w, x: sf.Loss((w * x).sum(), weight=len(x)))
        >>> found = grads(grads.init(torch.ones(())), torch.tensor([2.0, 4.0]))
        >>> found.sums, found.weight, found.mean()
        (tensor(6.), tensor(2), tensor(3.))
    """

    total: Tensor
    weight: Tensor
    buffers: dict[str, Tensor]
    carry: Tree
    extras: dict[str, Tree]

    # These are not public. The sums are `raw * factor`: whoever reads them next multiplies, which
    # saves a pass over memory. `raw` and `flat_used` are `None` under `eval_step`.
    raw: FlatTree | None
    factor: Tensor
    flat_used: FlatTree | None = attrs.field(alias="used")
    metric_values: MetricValues = attrs.field(alias="metrics")
    owned: bool  # nobody else holds `raw`, so that it may be written over
    has_run: bool  # the loss has, on some part of the batch
    forced: Tensor | None  # whether the sums are to be applied even at a weight of zero
    guess: Guess | None  # if the loss has given no weight
    _lent: list[tuple[Tree, object]]  # the sums, once asked for, and marks that show an edit

    def __init__(self, **fields: Any) -> None:
        fields = {**_DEFAULTS, "extras": {}, "lent": [], **fields}
        if torch.compiler.is_compiling():
            for alias, name in _ATTRIBUTES.items():
                object.__setattr__(self, name, fields[alias])
        else:
            vars(self).update({_ATTRIBUTES[alias]: value for alias, value in fields.items()})

    @property
    def sums(self) -> Tree:
        """The gradient of `total`, shaped like the parameters: fp32 or wider, never scaled."""
        if self.raw is None:
            return {}
        if torch_private.tracing():
            return self.times(self.factor).tree()
        if not self._lent:
            sums = self.times(self.factor).tree()
            self._lent.append((sums, _marks(sums)))
        return self._lent[0][0]

    @property
    def used(self) -> Tree:
        """A bool per parameter: whether the loss reached it. Unused ones are not updated."""
        return {} if self.flat_used is None else ops.clone(self.flat_used).tree()

    @property
    def metrics(self) -> dict[str, Tensor]:
        """The loss's metrics, merged as far as the gradients are."""
        return {name: part.value for name, part in self.metric_values.items()}

    def mean(self) -> Tree:
        """The gradient of `total / weight`, and zeros if the weight is zero."""
        return {} if self.raw is None else self.flat_mean().tree()

    def merge(self, later: "Grads") -> "Grads":
        """These gradients and those of a later part of the batch, as one.

        Sums, totals and weights are added, metrics are merged by their rules, and a parameter is
        used if either used it. `buffers` and `carry` are those of `later`, and so is a slot in
        `extras` that both have changed.
        """
        if not isinstance(later, Grads) or _layout(later) is not _layout(self):
            raise ArgumentError(
                "merge() takes the Grads of another part of the batch, for the same parameters and "
                f"in the same mode, not {later!r}."
            )
        for part in (self, later):
            part.check_unedited("The caller of merge()")
        raw = self.raw and ops.map(torch.add, self.times(self.factor), later.times(later.factor))
        metrics = merge_metrics([self.metric_values, later.metric_values])
        return self.joined(later, raw).evolve(metrics=metrics)

    def replace(self, **changes: Any) -> "Grads":
        """These gradients with some fields changed. A metric keeps its rule, unless given one.

        A parameter whose new sum is not zero counts as used. One that is marked as unused loses
        its sum. `extras` sets the slots that it names, which reach the state if the update is
        applied.
        """
        for name in changes:
            if name not in _FIELDS:
                raise ArgumentError(f"Grads has no field {name!r}; it has {', '.join(_FIELDS)}.")
        device = self.total.device
        sums, used = changes.pop("sums", None), changes.pop("used", None)
        if self.raw is not None and sums is not None:
            changes["raw"] = _pack_sums(self.raw.layout, sums, device)
            changes["factor"] = torch.ones_like(self.factor)
        if self.flat_used is not None and used is not None:
            changes["used"] = flags = _pack_used(self.flat_used.layout, used, device)
            raw = changes.get("raw", self.raw)
            changes["raw"] = ops.map(lambda x, flag: torch.where(flag, x, 0), raw, flags)
        elif self.flat_used is not None and sums is not None:
            changes["used"] = _used_or_nonzero(self.flat_used, changes["raw"])
        if "extras" in changes:
            check_tensors("extras", slots := as_dict("extras", changes["extras"]))
            changes["extras"] = {**self.extras, **unshare(slots)}
        if "total" in changes:
            changes["total"] = ops.widen(torch.as_tensor(changes["total"], device=device))
        weight, metrics = changes.pop("weight", None), changes.pop("metrics", None)
        grads = self.evolve(**changes)
        if metrics is not None:
            grads = grads.evolve(metrics=self._parts_for(as_dict("metrics", metrics)))
        if "total" in changes:
            grads = grads.evolve(metrics=apart_from_loss(grads.metric_values))
        return grads if weight is None else grads.reweighed(as_weight(weight, self.total))

    def __repr__(self) -> str:
        return f"Grads(total={self.total}, weight={self.weight}, metrics={list(self.metrics)})"

    # The rest is not public either.

    def evolve(self, **changes: Any) -> "Grads":
        """Like `replace`, with no checks."""
        if "raw" in changes:
            changes["lent"] = []
        if torch.compiler.is_compiling():
            return Grads(**{**{a: getattr(self, n) for a, n in _ATTRIBUTES.items()}, **changes})
        twin = object.__new__(Grads)
        vars(twin).update(vars(self))
        for alias, value in changes.items():
            vars(twin)[_ATTRIBUTES[alias]] = value
        return twin

    def joined(self, later: "Grads", raw: FlatTree | None) -> "Grads":
        """`merge`, but for the metrics. `raw` holds the two sums, added up."""
        for part in (self, later):
            if part.guess is not None:
                part.guess.check()
        used, total = self.flat_used, self.total + later.total
        if used is not later.flat_used:
            used = ops.map(torch.logical_or, used, later.flat_used)
        return later.evolve(
            raw=raw,
            factor=torch.ones_like(total),
            used=used,
            total=total,
            weight=self.weight + later.weight,
            extras={**self.extras, **later.extras},
            owned=True,
            has_run=self.has_run or later.has_run,
            forced=later.forced if self.forced is None else self.forced,
            guess=None,
        )

    def left_in(self, state: TrainState) -> TrainState:
        """The state for the next part of the batch."""
        if not (self.buffers or self.extras) and self.carry is state.carry:
            return state
        extras = {**state.slots, **self.extras}
        return state.evolve(buffers=self.buffers, carry=self.carry, extras=extras)

    def changed_slots(self, state: TrainState) -> dict[str, Tree]:
        """`extras`, in the forms and dtypes of the state's slots."""
        slots = {}
        for name, new in self.extras.items():
            if name not in state.slots:
                raise StateError(
                    f"Grads.replace(extras=...) sets {name!r}, but the state has no such slot. Add "
                    "it in the layer's init_slots(), and make the state with this step's init()."
                )
            old, new = unpack(state.slots[name]), unpack(new)
            if fault := pytree.mismatch(f"extras[{name!r}]", new, old, dtypes=False):
                raise StateError(f"{fault}: a slot keeps the form that init() gave it.")
            slots[name] = ops.map(lambda before, after: after.to(before.dtype), old, new)
        return slots

    def refuse_extras(self, layer: str, harm: str) -> None:
        if self.extras:
            raise CompositionError(
                f"A layer inside {layer}() changes the slots {list(self.extras)}, {harm}.\nMove "
                f"that layer outside {layer}()."
            )

    def to_merge(self) -> "Grads":
        """For a part of a larger whole, in which its weight decides how much it counts."""
        if self.guess is None:
            return self
        self.guess.check()
        return self.evolve(guess=None)

    def reweighed(self, weight: Tensor) -> "Grads":
        """With another weight, by which the metrics count too, unless they have their own."""
        was_zero = self.weight == 0  # Then nothing is left out that had counted.
        ratio = torch.where(was_zero, 1, ops.divide(weight.to(self.total.dtype), self.weight))
        parts = {
            name: part if part.detail == Ratio() else part._replace(share=part.share * ratio)
            for name, part in self.metric_values.items()
        }
        grads = self.evolve(weight=weight, metrics={**parts, **self._counts()}, guess=None)
        return grads.only_if((weight != 0) | was_zero)

    def only_if(self, kept: Tensor) -> "Grads":
        """These gradients, or nothing, even if they are NaN."""
        grads = self.off_tape_unless(kept)
        parts = without_void_rows(metrics_if(kept, self.metric_values))
        return grads.evolve(
            factor=torch.where(kept, grads.factor, 0),
            forced=None if self.forced is None else self.forced & kept,
            used=ops.map(lambda used: used & kept, self.flat_used),
            total=torch.where(kept, grads.total, 0),
            weight=torch.where(kept, self.weight, 0),
            metrics={**parts, **self._counts()},
            lent=[],
        )

    def off_tape_unless(self, kept: Tensor) -> "Grads":
        """A part that is only multiplied away would give 0 * NaN to a meta-gradient."""
        if not ops.needs_grad(self.total, self.raw) or ops.peek(kept) is not False:
            return self
        raw, total, factor = ops.map(Tensor.detach, (self.raw, self.total, self.factor))
        return self.evolve(raw=raw, total=total, factor=factor)

    def _parts_for(self, metrics: dict[str, Any]) -> MetricValues:
        same = {name for name, value in self.metrics.items() if metrics.get(name) is value}
        given = {name: value for name, value in metrics.items() if name not in same}
        parts = part_metrics(given, self.weight)
        for name, value in given.items():
            if name in self.metric_values and isinstance(value, Tensor):
                own = self.metric_values[name]
                value = parts[name].value if own.rule == "Mean" else value.detach().clone()
                ruled = {name: own._replace(value=value)}
                parts.update(without_void_rows(metrics_if(own.share != 0, ruled)))
        parts = {name: parts.get(name) or self.metric_values[name] for name in metrics}
        return {**parts, **self._counts()}

    def _counts(self) -> MetricValues:
        """What stepfn's own layers have counted, which no replacement may lose."""
        return {name: part for name, part in self.metric_values.items() if name in RESERVED_METRICS}

    def check_unedited(self, who: str) -> None:
        if any(_marks(sums) != marks for sums, marks in self._lent):
            raise CompositionError(
                f"{who} wrote to grads.sums, which is a copy and does not change the gradients.\n"
                "Return grads.replace(sums=...)."
            )

    def due(self) -> Tensor:
        """Whether there is anything to apply."""
        return self.weight != 0 if self.forced is None else (self.weight != 0) | self.forced

    def flat_mean(self) -> FlatTree:
        return self.times(ops.divide(self.factor, self.weight) * (self.weight != 0))

    def to_apply(self) -> FlatTree:
        """The gradient that the optimizer gets."""
        return self.times(ops.divide(self.factor, self.weight) * self.due())

    def norm(self) -> Tensor:
        """That of the sums."""
        return ops.global_norm(self.raw) * self.factor

    def summed(self) -> FlatTree:
        """The sums, in buffers to write to: in those of `raw`, if they are owned and will do."""
        raw, factor = self.raw, self.factor
        assert raw is not None
        in_place = self.owned and ops.is_concrete(factor) and not ops.needs_grad(raw, factor)
        if in_place and all(buffer.dtype == ops.wide(buffer.dtype) for buffer in raw.buffers):
            return ops.weigh_(raw, factor)
        return self.times(factor)

    def times(self, factor: Tensor) -> FlatTree:
        """`raw * factor`, in new buffers."""
        packed: FlatTree = ops.map(lambda raw: ops.weigh(raw, factor), self.raw)
        return packed


_ATTRIBUTES = {str(field.alias): field.name for field in attrs.fields(Grads)}


def _layout(grads: Grads) -> Layout | None:
    return None if grads.flat_used is None else grads.flat_used.layout


def _marks(tree: Tree) -> object:
    return [(x.data_ptr(), torch_private.version(x)) for x in pytree.tensors(tree)]


def empty_grads(state: TrainState) -> Grads:
    """What a batch without examples gives."""
    layout, device = state.skeleton.layout, state.device
    zero = torch.zeros((), dtype=_REAL.get(layout.dtypes[0], torch.float32), device=device)
    sent = state.scope.backprop is not None and state.scope.backprop.sends_gradients
    return Grads(
        raw=layout.zeros(device) if state.training and not sent else None,
        factor=zero.clone(),
        used=layout.flags((False,) * len(layout.names), device) if state.training else None,
        total=zero,
        weight=torch.zeros((), dtype=torch.int64, device=device),
        metrics={},
        buffers=state.buffers,
        carry=state.carry,
        has_run=False,
    )


def _pack_sums(layout: Layout, sums: Tree, device: torch.device) -> FlatTree:
    if fault := pytree.mismatch("sums", sums, layout.like, dtypes=False):
        raise ArgumentError(f"{fault}: sums must be shaped like state.params.")
    leaves = zip(layout.flatten(sums), pytree.leaves(layout.like), strict=True)
    return layout.pack([leaf.to(ops.wide(param.dtype)) for leaf, param in leaves], device)


def _used_or_nonzero(used: FlatTree, sums: FlatTree) -> FlatTree:
    if all(ops.readable(flags) and flags.all() for flags in used.buffers):
        return used
    nonzero = torch.stack([leaf.ne(0).any() for leaf in sums.leaves()])
    if sums.layout.shard_spec is not None:
        nonzero = sums.layout.shard_spec.summed(nonzero.long()) > 0
    joined: FlatTree = ops.map(torch.logical_or, used, used.refill(nonzero.unbind()))
    return joined


def _pack_used(layout: Layout, used: Tree, device: torch.device) -> FlatTree:
    def as_flag(x: Any) -> Tensor:  # `as_tensor` of a bool would wait for the device.
        flag = torch.full((), x, device=device) if isinstance(x, bool) else x
        return torch.as_tensor(flag, device=device).bool()

    flags = pytree.map_leaves(as_flag, unpack(used))
    if not layout.matches(flags) or any(flag.ndim for flag in pytree.leaves(flags)):
        raise ArgumentError("used must hold one bool for each leaf of state.params.")
    return layout.pack_scalars(layout.flatten(flags))
