"""`report_norms`: the size of each parameter, its gradient and its update."""

import attrs
import torch

from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, Metrics, Step, require_update
from stepfn.core.state import TrainState
from stepfn.metrics.aggregate import publish
from stepfn.metrics.rules import MetricValue
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree


def report_norms(step: Step) -> Step:
    """Add the metrics `grad_norm/<name>`, `param_norm/<name>` and `update_norm/<name>`.

    The gradient's is taken before clipping, and the parameter's after the update. Where steps are
    merged, skipped ones are left out.
    """
    require_update(step, "report_norms")
    return ReportNorms(step)


@attrs.frozen(repr=False, eq=False)
class ReportNorms(Step):
    inner: Step

    _name = "report_norms"

    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        new, metrics = self.inner(state.within(observer=_gradient_norms, donated=False), batch)
        before, after = (state.skeleton.layout.params(s.flat_params) for s in (state, new))
        update = ops.map(lambda a, b: ops.widen(a) - ops.widen(b), after, before)
        norms = {name: x for name, x in metrics.items() if name.startswith("grad_norm/")}
        norms.update({**_norms("param_norm", after), **_norms("update_norm", update)})
        share = metrics["applied"].long()
        parts = {name: MetricValue("Mean", norm, share) for name, norm in norms.items()}
        return new.evolve(scope=state.scope), {**metrics, **publish(parts, state.scope)}


def _gradient_norms(grads: Grads) -> Metrics:
    return _norms("grad_norm", grads.flat_mean())


def _norms(kind: str, tree: FlatTree) -> Metrics:
    norms = [torch.linalg.vector_norm(ops.widen(leaf.detach())) for leaf in tree.leaves()]
    if (spec := tree.layout.shard_spec) is not None:
        squares = [norm**2 * share for norm, share in zip(norms, spec.shares, strict=True)]
        norms = list(spec.summed(torch.stack(squares)).sqrt())
    return {f"{kind}/{name}": norm for name, norm in zip(tree.layout.names, norms, strict=True)}
