"""`report_norms`: the size of each parameter, its gradient and its update."""

from collections.abc import Callable

import attrs
import torch

from stepfn.combinators.steps.composite import with_guard
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState
from stepfn.core.scope import Guard
from stepfn.metrics.rules import MetricValue
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree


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
