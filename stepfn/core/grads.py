"""What a gradient function returns."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from stepfn.compat import records, torch_private
from stepfn.core.donation import unshare
from stepfn.core.loss import as_dict, as_weight
from stepfn.core.state import TrainState, check_tensors
from stepfn.errors import CONVERT, ArgumentError, CompositionError, StateError
from stepfn.metrics.merge import merge_metrics
from stepfn.metrics.rules import (
    RESERVED_METRICS,
    MetricValues,
    Ratio,
    apart_from_loss,
    metrics_if,
    part_metrics,
    without_void_rows,
)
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

    `mean()` is what a plain loop has in `p.grad`. To change the gradients, return
    `replace(sums=...)`. Writing into `sums` raises an error.

    Attributes:
        total: The summed loss.
        weight: What it sums over.
        buffers: The buffers, as the forward pass left them.
        carry: The carry, as the forward pass left it.
        extras: The slots of the state that a combinator has set.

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
    # saves a pass over memory. `raw` and `used` are `None` under `eval_step`.
    _raw: FlatTree | None
    _factor: Tensor
    _used: FlatTree | None
    _metrics: MetricValues
    _owned: bool  # nobody else holds `raw`, so that it may be written over
    _has_run: bool  # the loss has, on some part of the batch
    _forced: Tensor | None  # whether the sums are to be applied even at a weight of zero
    _guess: Guess | None  # if the loss has given no weight
    _lent: list[tuple[Tree, object]]  # the sums, once asked for, and marks that show an edit

    def __init__(self, **fields: Any) -> None:
        for alias, value in {**_DEFAULTS, "extras": {}, "lent": [], **fields}.items():
            object.__setattr__(self, _STORED[alias], value)

    @property
    def sums(self) -> Tree:
        """The gradient of `total`, shaped like the parameters: fp32 or wider, never scaled."""
        if self._raw is None:
            return {}
        if torch_private.tracing():
            return self._times(self._factor).tree()
        if not self._lent:
            sums = self._times(self._factor).tree()
            self._lent.append((sums, _marks(sums)))
        return self._lent[0][0]

    @property
    def used(self) -> Tree:
        """A bool per parameter: whether the loss reached it. Unused ones are not updated."""
        return {} if self._used is None else ops.clone(self._used).tree()

    @property
    def metrics(self) -> dict[str, Tensor]:
        """The loss's metrics, merged as far as the gradients are."""
        return {name: part.value for name, part in self._metrics.items()}

    def mean(self) -> Tree:
        """The gradient of `total / weight`, and zeros if the weight is zero."""
        if self._raw is None:
            return {}
        return self._times(ops.divide(self._factor, self.weight) * (self.weight != 0)).tree()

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
            part._check_unedited("The caller of merge()")
        raw = self._raw and ops.map(
            torch.add, self._times(self._factor), later._times(later._factor)
        )
        metrics = merge_metrics([self._metrics, later._metrics])
        return self._joined(later, raw)._evolve(metrics=metrics)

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
        if self._raw is not None and sums is not None:
            changes["raw"] = _pack_sums(self._raw.layout, sums, device)
            changes["factor"] = torch.ones_like(self._factor)
        if self._used is not None and used is not None:
            changes["used"] = flags = _pack_used(self._used.layout, used, device)
            raw = changes.get("raw", self._raw)
            changes["raw"] = ops.map(lambda x, flag: torch.where(flag, x, 0), raw, flags)
        elif self._used is not None and sums is not None:
            changes["used"] = _used_or_nonzero(self._used, changes["raw"])
        if "extras" in changes:
            check_tensors("extras", slots := as_dict("extras", changes["extras"]))
            changes["extras"] = {**self.extras, **unshare(slots)}
        if "total" in changes:
            changes["total"] = ops.widen(torch.as_tensor(changes["total"], device=device))
        weight, metrics = changes.pop("weight", None), changes.pop("metrics", None)
        grads = self._evolve(**changes)
        if metrics is not None:
            grads = grads._evolve(metrics=self._parts_for(as_dict("metrics", metrics)))
        if "total" in changes:
            grads = grads._evolve(metrics=apart_from_loss(grads._metrics))
        return grads if weight is None else grads._reweighed(as_weight(weight, self.total))

    def __repr__(self) -> str:
        return f"Grads(total={self.total}, weight={self.weight}, metrics={list(self.metrics)})"

    # The rest is for all of stepfn's own code, as in `TrainState`.

    def _evolve(self, **changes: Any) -> "Grads":
        """Like `replace`, with no checks."""
        if "raw" in changes:
            changes["lent"] = []
        return records.twin(self, Grads, _ALL, {_STORED[k]: x for k, x in changes.items()})

    def _joined(self, later: "Grads", raw: FlatTree | None, one: Tensor | None = None) -> "Grads":
        """`merge`, but for the metrics. `raw` holds the two sums, added up, and `one` is a 1."""
        for part in (self, later):
            if part._guess is not None:
                part._guess.check()
        used, total = self._used, self.total + later.total
        if used is not None and later._used is not None and used is not later._used:
            used = ops.either(used, later._used)
        return later._evolve(
            raw=raw,
            factor=torch.ones_like(total) if one is None else one,
            used=used,
            total=total,
            weight=self.weight + later.weight,
            extras={**self.extras, **later.extras},
            owned=True,
            has_run=self._has_run or later._has_run,
            forced=later._forced if self._forced is None else self._forced,
            guess=None,
        )

    def _left_in(self, state: TrainState) -> TrainState:
        """The state for the next part of the batch."""
        if not (self.buffers or self.extras) and self.carry is state.carry:
            return state
        extras = {**state._extras, **self.extras}
        return state._evolve(buffers=self.buffers, carry=self.carry, extras=extras)

    def _changed_slots(self, state: TrainState) -> dict[str, Tree]:
        """`extras`, in the forms and dtypes of the state's slots."""
        slots = {}
        for name, new in self.extras.items():
            if name not in state._extras:
                raise StateError(
                    f"Grads.replace(extras=...) sets {name!r}, but the state has no such slot. Add "
                    f"it in the combinator's init_slots(), if that does not. {CONVERT}"
                )
            old, new = unpack(state._extras[name]), unpack(new)
            if fault := pytree.mismatch(f"extras[{name!r}]", new, old, dtypes=False):
                raise StateError(
                    f"{fault}: a slot must keep the structure and shapes that init() gave it."
                )
            slots[name] = ops.map(lambda before, after: after.to(before.dtype), old, new)
        return slots

    def _refuse_extras(self, layer: str, harm: str) -> None:
        if self.extras:
            raise CompositionError(
                f"A combinator inside {layer}() changes the slots {list(self.extras)}, {harm}.\n"
                f"Move that combinator outside {layer}()."
            )

    def _to_merge(self) -> "Grads":
        """For a part of a larger whole, in which its weight decides how much it counts."""
        if self._guess is None:
            return self
        self._guess.check()
        return self._evolve(guess=None)

    def _reweighed(self, weight: Tensor) -> "Grads":
        """With another weight, by which the metrics count too, unless they have their own."""
        was_zero = self.weight == 0  # Then nothing is left out that had counted.
        ratio = torch.where(was_zero, 1, ops.divide(weight.to(self.total.dtype), self.weight))
        parts = {
            name: part if part.detail == Ratio() else part._replace(share=part.share * ratio)
            for name, part in self._metrics.items()
        }
        grads = self._evolve(weight=weight, metrics={**parts, **self._counts()}, guess=None)
        return grads._only_if((weight != 0) | was_zero)

    def _only_if(self, kept: Tensor) -> "Grads":
        """These gradients, or nothing, even if they are NaN."""
        grads = self._off_tape_unless(kept)
        parts = without_void_rows(metrics_if(kept, self._metrics))
        return grads._evolve(
            factor=torch.where(kept, grads._factor, 0),
            forced=None if self._forced is None else self._forced & kept,
            used=ops.flags_if(kept, self._used),
            total=torch.where(kept, grads.total, 0),
            weight=torch.where(kept, self.weight, 0),
            metrics={**parts, **self._counts()},
            lent=[],
        )

    def _off_tape_unless(self, kept: Tensor) -> "Grads":
        """A part that is only multiplied away would give 0 * NaN to a meta-gradient."""
        if not ops.needs_grad(self.total, self._raw) or not torch_private.is_surely_false(kept):
            return self
        raw, total, factor = ops.map(Tensor.detach, (self._raw, self.total, self._factor))
        return self._evolve(raw=raw, total=total, factor=factor)

    def _parts_for(self, metrics: dict[str, Any]) -> MetricValues:
        same = {name for name, value in self.metrics.items() if metrics.get(name) is value}
        given = {name: value for name, value in metrics.items() if name not in same}
        parts = part_metrics(given, self.weight)
        for name, value in given.items():
            if name in self._metrics and isinstance(value, Tensor):
                own = self._metrics[name]
                value = parts[name].value if own.rule == "Mean" else value.detach().clone()
                ruled = {name: own._replace(value=value)}
                parts.update(without_void_rows(metrics_if(own.share != 0, ruled)))
        parts = {name: parts.get(name) or self._metrics[name] for name in metrics}
        return {**parts, **self._counts()}

    def _counts(self) -> MetricValues:
        """What stepfn's own layers have counted, which no replacement may lose."""
        return {name: part for name, part in self._metrics.items() if name in RESERVED_METRICS}

    def _check_unedited(self, who: str) -> None:
        if any(_marks(sums) != marks for sums, marks in self._lent):
            raise CompositionError(
                f"{who} wrote to grads.sums, which is a copy and does not change the gradients.\n"
                "Return grads.replace(sums=...)."
            )

    def _due(self) -> Tensor:
        """Whether there is anything to apply."""
        return self.weight != 0 if self._forced is None else (self.weight != 0) | self._forced

    def _to_apply(self) -> FlatTree:
        """The gradient that the optimizer gets."""
        return self._times(ops.divide(self._factor, self.weight) * self._due())

    def _norm(self) -> Tensor:
        """That of the sums."""
        return ops.global_norm(self._raw) * self._factor

    def _summed(self) -> FlatTree:
        """Off the tape, the sums in buffers to write to: those of `raw`, if they will do."""
        raw = self._raw
        assert raw is not None
        if self._owned and all(buffer.dtype == ops.wide(buffer.dtype) for buffer in raw.buffers):
            return ops.weigh_(raw, self._factor)
        return self._times(self._factor)

    def _times(self, factor: Tensor) -> FlatTree:
        """`raw * factor`, in new buffers."""
        packed: FlatTree = ops.map(lambda raw: ops.weigh(raw, factor), self._raw)
        return packed


_STORED = {str(field.alias): field.name for field in attrs.fields(Grads)}
_ALL = tuple(_STORED.values())


def _layout(grads: Grads) -> Layout | None:
    return None if grads._used is None else grads._used.layout


def _marks(tree: Tree) -> object:
    return [(x.data_ptr(), torch_private.version(x)) for x in pytree.tensors(tree)]


def empty_grads(state: TrainState) -> Grads:
    """What a batch without examples gives."""
    layout, device = state._skeleton.layout, state.device
    zero = torch.zeros((), dtype=_REAL.get(layout.dtypes[0], torch.float32), device=device)
    sent = state._scope.backprop is not None and state._scope.backprop.sends_gradients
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
    if False not in [bool(ops.known(flags.all())) for flags in used.buffers]:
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
