"""`derive` and `report_norms`: more metrics for a step."""

from collections.abc import Callable, Mapping

import attrs
import torch

from stepfn.combinators.steps.composite import with_guard
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.core.scope import Guard
from stepfn.errors import CompositionError, check_function
from stepfn.metrics.merge import Derive, derived_metric
from stepfn.metrics.rules import RESERVED_METRICS, MetricValue, check_metric_name, metric_tensor
from stepfn.printing import name_of
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree


def derive(step: Step, fn: Derive) -> Step:
    """Add metrics that are computed from the others, such as a perplexity or an F1 score.

    Where steps are merged, as in `evaluate`, they are computed again from the merged metrics.

    Args:
        step: A training or evaluation step.
        fn: `fn(metrics)` returns a dict of new metrics. It is not called for a step without data.

    Examples:
        >>> step = sf.eval_step(sf.grad(torch.mul))
        >>> step = sf.derive(step, lambda metrics: {"square": metrics["loss"] ** 2})
        >>> sf.evaluate(step, step.init(torch.ones(())), list(torch.tensor([1.0, 3.0])))["square"]
        4.0
    """
    check_function("derive", "fn", fn)
    return Derived(step, fn)


@attrs.frozen
class Derived(Step):
    inner: Step
    fn: Derive
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    _rules = Rules("derive")

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        # Not in place, or a fault in `fn` would cost the caller its state.
        new, metrics = self.inner(state._within(donate=False), batch)
        # Whether the loss has run can be told without a look at the device only in these cases.
        idle = (batch is None or self.inside.calls_per_update is not None) and not _has_own(metrics)
        more = self._derive(metrics, idle)
        for name in more.keys() & metrics.keys():
            fix = "Give the new one a name of its own."
            raise self._fault(f"returns {name!r}, which is a metric already", fix)
        derived = {name: derived_metric(self._derive, value) for name, value in more.items()}
        return new._report({**new._recall(metrics), **derived})

    def _derive(self, metrics: Metrics, idle: bool = False) -> Metrics:
        try:
            more = self.fn(dict(metrics))
        except KeyError as error:
            if idle or not metrics["weight"].any():
                return {}
            what = f"reads {error}, but this step's metrics are {list(metrics)}"
            raise self._fault(what, "If some steps lack it, return {} for those.") from error
        if not isinstance(more, Mapping):
            fix = "Return a dict of the new metrics."
            raise self._fault(f"returned {pytree.summary(more)}", fix)
        fresh = {name: value for name, value in more.items() if value is not metrics.get(name)}
        for name in fresh:
            check_metric_name(name)
        device = metrics["weight"].device
        return {name: metric_tensor(name, value, device) for name, value in fresh.items()}

    def _fault(self, what: str, fix: str) -> CompositionError:
        return CompositionError(f"{name_of(self.fn)}(), given to derive(), {what}.\n{fix}")


def _has_own(metrics: Metrics) -> bool:
    return any(name not in RESERVED_METRICS and "_norm/" not in name for name in metrics)


def report_norms(step: Step) -> Step:
    """Add the metrics `grad_norm/<name>`, `param_norm/<name>` and `update_norm/<name>`.

    The gradient's is `p.grad.norm()` before clipping, and the parameter's is taken after the
    update. Where steps are merged, skipped ones are left out.

    Args:
        step: A training step.

    Examples:
        >>> step = sf.report_norms(sf.make_step(lambda p, x: p["w"] * x, optim.sgd(0.5)))
        >>> step(step.init({"w": torch.zeros(())}), torch.tensor(4.0))[1]["update_norm/w"]
        tensor(2.)
    """
    return ReportNorms(step)


@attrs.frozen
class ReportNorms(Step):
    inner: Step

    _rules = Rules("report_norms", Level.UPDATE)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        new, metrics = self.inner(with_guard(state, GradNorms())._within(donate=False), batch)
        before, after = (state._skeleton.layout.params(s._params) for s in (state, new))
        update = ops.map(lambda a, b: ops.widen(a) - ops.widen(b), after, before)
        norms = {name: x for name, x in metrics.items() if name.startswith("grad_norm/")}
        norms.update({**_norms("param_norm", after), **_norms("update_norm", update)})
        share = metrics["applied"].long()
        parts = {name: MetricValue("Mean", norm, share) for name, norm in norms.items()}
        return new._report({**new._recall(metrics), **parts})


class GradNorms(Guard):
    def report(self, gradient: Callable[[], FlatTree]) -> Metrics:
        return _norms("grad_norm", gradient())


def _norms(kind: str, tree: FlatTree) -> Metrics:
    norms = [torch.linalg.vector_norm(ops.widen(leaf.detach())) for leaf in tree.leaves()]
    if (spec := tree.layout.shard_spec) is not None:
        squares = [norm**2 * share for norm, share in zip(norms, spec.shares, strict=True)]
        norms = list(spec.summed(torch.stack(squares)).sqrt())
    return {f"{kind}/{name}": norm for name, norm in zip(tree.layout.names, norms, strict=True)}
