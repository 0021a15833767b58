"""`forward`: running the model that is in a state."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import attrs
import torch
from torch import Tensor

from stepfn.compat import devices
from stepfn.core import Batch, TrainState
from stepfn.core.batch import batch_tensors, map_batch
from stepfn.core.interrupts import shielded
from stepfn.core.state import check_state
from stepfn.errors import StateError, check_flag, check_function
from stepfn.execution.checks import PassChecks
from stepfn.execution.executor import Executor, executor_of
from stepfn.execution.passes import Model, scratch_buffers
from stepfn.execution.stage import Stage, StageKind
from stepfn.printing import call_repr
from stepfn.tensors import prng
from stepfn.tensors.flat import FlatTree, LooseTree
from stepfn.trial.compare import is_running


def forward(fn: Callable[[Any, Batch], Any], training: bool = False) -> "Forward":
    """Run the model that is in a state, to act, to generate or to predict.

    The result is a function `(state, batch) -> fn(model, batch)`, which `compile` takes too. It
    equals calling `fn` on `to_module(state).eval()` under `no_grad`, but copies no weight and
    leaves the state as it is. Random numbers come from the global generator, or from `seeded`.

    Compiled, it is one graph on the CPU. On other devices, or if it cannot be traced whole, it is
    compiled like a loss. If `fn` changes the model's attributes, it is run a few extra times to
    check that no later call depends on them.

    Args:
        fn: `fn(model, batch)`, which may take and return anything.
        training: Run the model in the modes that it trains in, as with dropout.

    Raises:
        ModelError: From a call, if `fn` writes to a parameter, or keeps something in the model
            that a later call would read.

    Examples:
        >>> state = sf.make_step(torch.mul, optim.sgd()).init(torch.tensor(2.0))
        >>> predict = sf.forward(lambda w, x: w * x)
        >>> predict(state, torch.tensor([1.0, 3.0]))
        tensor([2., 6.])
    """
    check_function("forward", "fn", fn)
    check_flag("training", training)
    return Forward(fn, training)


@StageKind.FORWARD
def apply(model: Any, fn: Callable[[Any, Batch], Any], batch: Batch) -> Any:
    return fn(model, batch)


@attrs.frozen(repr=False, eq=False)
class Forward:
    fn: Callable[[Any, Batch], Any]
    training: bool

    def __repr__(self) -> str:
        return call_repr(forward, self)

    def __call__(self, state: TrainState, batch: Batch) -> Any:
        check_state(state)
        if not executor_of(state).concrete:
            return self.on(model_in(state), batch)
        return self.by(Executor(), state, batch)

    def on(
        self, model: Model, batch: Batch, stage: Stage = apply, checks: PassChecks | None = None
    ) -> Any:
        """All that a compiler has to trace."""
        leaves, buffers = [x.detach() for x in model.params.leaves()], scratch_buffers(model)
        with (
            torch.no_grad(),
            model.skeleton.bound(leaves, buffers, self.training) as bound,
            nullcontext() if checks is None else checks.watch(leaves, buffers, stage is not apply),
        ):
            return stage(bound, self.fn, batch)

    def by(self, executor: Executor, state: TrainState, batch: Batch) -> Any:
        def work(given: TrainState, stage: Stage) -> Any:
            own = map_batch(batch, torch.clone) if is_running() else batch
            return self._checked(given, own, stage)

        if state._skeleton.is_live and not self.training:
            raise StateError(
                "Under as_loss() the model stays in its own modes. Pass training=True to forward()."
            )
        with devices.trainable_results(), prng.LOCK:
            return shielded(executor.forward, self, apply, work, state, batch)

    def _checked(self, state: TrainState, batch: Batch, stage: Stage) -> Any:
        model, checks, device = model_in(state), PassChecks.of(self, state), state.device

        def again(_: bool) -> Any:
            with prng.host_generators(0), prng.device_generator(device, 0):
                return batch_tensors(self.on(model, map_batch(batch, torch.clone), apply, checks))

        def apart(x: Tensor) -> Tensor:
            return x.clone() if _is_view(x, model.params) else x

        result = self.on(model, batch, stage, checks)
        if model.skeleton.lost is not None and not is_running():
            model.skeleton.lost.check(self, False, stage is apply, again)
        # A donation would write over a view of a parameter.
        is_shared = any(_is_view(x, model.params) for x in batch_tensors(result))
        return map_batch(result, apart) if is_shared else result


def model_in(state: TrainState) -> Model:
    """A packed state stays so, for its next step. Sharded parameters are gathered."""
    skeleton = state._skeleton
    if state._packed is not None:
        if (found := state._packed.model()) is not None:
            return Model(skeleton, FlatTree(skeleton.layout, found[0]), found[1], None)
        state = state._in(state._scope)
    skeleton.check(state.buffers)
    params = skeleton.shards.gathered(skeleton.layout.params(state._params))
    return Model(skeleton.unsharded or skeleton, params, state.buffers, None)


def _is_view(tensor: Tensor, params: FlatTree) -> bool:
    if isinstance(params, LooseTree) or type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and any(tensor.untyped_storage() is x.untyped_storage() for x in params.buffers)
