"""The state, `Grads`, batches and the two kinds of layer: what combinators are made of."""

from stepfn.core.batch import Batch
from stepfn.core.grads import Grads
from stepfn.core.layer import GradFn, Step
from stepfn.core.ordering import Level, Rules, Traits
from stepfn.core.state import TrainState
from stepfn.metrics.rules import Metrics

__all__ = ["Batch", "GradFn", "Grads", "Level", "Metrics", "Rules", "Step", "TrainState", "Traits"]
