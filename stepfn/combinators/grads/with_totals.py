"""`with_totals`: counts over the whole step, before the forward pass."""

import attrs
import torch

from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.compat import torch_private
from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.core.batch import Microbatches, unmark
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.core.loss import CountFn, Totals, count_batch
from stepfn.core.split import count_examples
from stepfn.distributed.reduce_stats import MetricExchange, forms_of, moment
from stepfn.errors import LossError, check_function
from stepfn.metrics.merge import merge_metrics
from stepfn.metrics.rules import (
    Counts,
    MetricValue,
    MetricValues,
    count_metric,
    over_totals,
    terms_in,
)
from stepfn.tensors import ops


def with_totals(grads: GradFn, count_fn: CountFn) -> GradFn:
    """Count the whole step's tokens, sentences or boxes first, for `Terms` and `Context.totals`.

    It equals counting over all microbatches and ranks before the first `backward()`. The counts are
    reported as metrics.

    Args:
        grads: The gradient function, with its `accumulate` and `all_reduce`.
        count_fn: `count_fn(batch)` returns a dict of counts for any part of a batch.

    Raises:
        LossError: From a call, if the microbatches' counts do not add up to the batch's.

    Examples:
        >>> def loss_fn(w, x):
        ...     return sf.Terms({"fit": sf.Term((w * x).sum(), per="nonzero")})
        >>> grads = sf.accumulate(sf.grad(loss_fn), 2)
        >>> grads = sf.with_totals(grads, lambda x: {"nonzero": x.count_nonzero()})
        >>> grads(grads.init(torch.ones(())), torch.tensor([2.0, 0.0, 4.0])).mean()
        tensor(3.)
    """
    check_function("with_totals", "count_fn", count_fn)
    return WithTotals(grads, count_fn)


@attrs.frozen
class WithTotals(GradFn):
    inner: GradFn
    count_fn: CountFn
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    _rules = Rules(
        "with_totals",
        Level.TOTALS,
        once="the inner one would win.\nLet one function count everything.",
        conflicts={
            CachedGrad: "The loss of {inner}() sees the whole step already.\n"
            "Count in it, and leave {outer}() out."
        },
    )

    @property
    def _traits(self) -> Traits:
        return Traits(decides=self.inside.may_drop)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        asked = Totals(self.count_fn, tuple(self._count(state, batch).items()), {})
        grads = self.inner(state._within(totals=asked), batch)
        has_terms = bool(terms_in(grads._metrics))
        if not has_terms and not self.inside.reads_totals:
            return grads
        # What is dropped must leave the denominators, and that is known only afterwards. Under
        # other denominators, more may overflow.
        lost = 0
        while (
            self.inside.may_drop
            and (now := 1 if torch_private.tracing() else _count_lost(grads)) > lost
        ):
            kept = [(name, grads.metrics.get(name, count * 0)) for name, count in asked.items]
            asked, lost = asked._replace(items=tuple(kept)), now
            grads = self.inner(state._within(totals=asked), batch)
        return _checked(grads, dict(asked.items)) if has_terms else grads

    def _count(self, state: TrainState, batch: Batch) -> Counts:
        if (ranks := self.inside.ranks()) is None:
            return {name: part.value for name, part in self._count_here(state, batch).items()}
        with ranks.reporting_failure():
            parts = self._count_here(state, batch)
        forms = ranks.meet(moment(state), forms_of(parts))
        exchange = MetricExchange(forms, ranks.rank, state.device)
        summed = ranks.sum(exchange.offer(parts), member=state.counters.steps)
        return {name: part.value for name, part in exchange.merged(summed).items()}

    def _count_here(self, state: TrainState, batch: Batch) -> MetricValues:
        if isinstance(batch, Microbatches):
            return merge_metrics([self._count_here(state, part) for part in batch.parts])
        if count_examples(batch) == 0:
            return {}
        counts = count_batch(self.count_fn, unmark(batch), state.device)
        return {name: MetricValue("Sum", n, count_metric(n).share) for name, n in counts.items()}


def _count_lost(grads: Grads) -> int:
    lost = sum(grads.metrics.get(name, 0) for name in ("dropped", "oom_dropped"))
    return int(lost * (grads.weight != 0))


def _checked(grads: Grads, totals: Counts) -> Grads:
    """The gradient is right only if the microbatches' own counts add up to the totals."""
    seen = torch.stack([grads.metrics.get(name, n * 0) for name, n in totals.items()])
    agree = torch.isclose(
        seen, torch.stack(list(totals.values())).to(seen.dtype), rtol=1e-4, atol=0
    )
    agree = agree.all() | (grads.weight == 0)

    def fault() -> LossError:
        return LossError(
            f"The counts {list(totals)} are {[n.item() for n in totals.values()]} for the batch, "
            f"but add up to {seen.tolist()} over its microbatches. Each must be a sum over the "
            "examples, and a wrap() that changes the batch must go outside with_totals()."
        )

    ops.require(agree, fault)
    total = torch.where(agree, grads.total, torch.nan)
    return grads._evolve(total=total, metrics=over_totals(grads._metrics, totals))
