"""One forward and backward pass over parameters that a `ParamGatherer` gathers.

A compiler cannot trace such gathering. So the loss runs as written, and each block is a stage.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from stepfn.compat import torch_private
from stepfn.core import TrainState, timing
from stepfn.core.seeding import borrow_generators
from stepfn.distributed.buckets import blocks_of
from stepfn.distributed.gatherer import ParamGatherer
from stepfn.errors import ModelError
from stepfn.execution.accumulation import Sink
from stepfn.execution.backward import differentiate
from stepfn.execution.checks import PassChecks, reaches_nothing
from stepfn.execution.executor import executor_of
from stepfn.execution.forward import LossInputs, LossOutputs, forward
from stepfn.execution.passes import (
    Model,
    PassResult,
    backward_pass,
    check_lost_state,
    moved_buffers,
    pass_autocast,
    scratch_buffers,
    taped_if_need_be,
)
from stepfn.execution.stage import Stage, StageKind
from stepfn.execution.staged import Staged
from stepfn.model.skeleton import Buffers
from stepfn.tensors import pytree

Run = Callable[..., Any]


class ShardedBackprop(NamedTuple):
    gatherer: ParamGatherer
    sink: Sink | None = None  # which takes the gradients in place of the other ranks

    @property
    def sends_gradients(self) -> bool:
        return self.gatherer.scatter is not None

    def run(self, owner: object, inputs: LossInputs, state: TrainState) -> PassResult:
        work = functools.partial(_run, self, owner, inputs)
        return executor_of(state).blocks(work, (owner, state.training), state)

    def into(self, sink: Sink) -> "ShardedBackprop":
        return self._replace(sink=sink)


def _run(
    backprop: ShardedBackprop, owner: object, inputs: LossInputs, state: TrainState, in_stages: bool
) -> PassResult:
    model = Model(state._skeleton, state._params, state.buffers, state._scope.autocast)
    one, checks = _Pass(backprop.gatherer, inputs, model), PassChecks.of(owner, state)
    forwards: dict[str, Run] = {}
    if in_stages and hasattr(state._skeleton, "root"):
        known = state._skeleton.fit_blocks.setdefault(owner, {})
        if (mode := (state.training, model.autocast)) not in known:
            known[mode] = one.blocks_fit_to_compile(state)
        stage = functools.partial(_as_stage, owner, state)
        forwards = {name: functools.partial(stage, m) for name, m in known[mode].items()}
    backprop.gatherer.careful = checks.is_first
    with borrow_generators(state):
        if state.training:
            result = one.train(backprop.sink, checks, forwards)
        else:
            result = taped_if_need_be(checks, inputs, functools.partial(one.evaluate, forwards))
    checks.is_first = False

    def again(model: Model) -> PassResult:
        buffers, taped = scratch_buffers(model), state.training or checks.differentiates_in_eval
        other = one._replace(model=model)
        with other.bound(buffers, state.training, taped, {}) as bound:
            outputs = other.forward(bound)
            return PassResult(outputs, moved_buffers(model, buffers, outputs, False))

    check_lost_state(owner, state, model, result, again)
    return result


class _Pass(NamedTuple):
    """One microbatch. `forwards` stand in for the `forward` of the blocks that they name."""

    gatherer: ParamGatherer
    inputs: LossInputs
    model: Model

    def train(self, sink: Sink | None, checks: PassChecks, forwards: dict[str, Run]) -> PassResult:
        gatherer = self.gatherer
        layout, buffers = self.model.skeleton.layout, scratch_buffers(self.model)
        gradients: list[Tensor | None] = [None] * len(layout.names)
        used, like = [False] * len(layout.names), pytree.leaves(layout.like)

        def receive(index: int, gradient: Tensor) -> None:
            used[index] = True
            if gatherer.scatter is not None:
                (sink or gatherer.scatter).take(index, gradient, outputs.factor, False)
            else:
                earlier, gradient = gradients[index], gradient.to(like[index].dtype)
                gradients[index] = gradient if earlier is None else earlier + gradient

        with self.bound(buffers, True, True, forwards) as bound:
            with timing.section("forward"):
                outputs = self.forward(bound)
            checks.check_graph(outputs.objective, ())
            gatherer.receive = receive
            with backward_pass(self.model, buffers, outputs, False) as moved:
                differentiate(outputs.objective, [gatherer.anchor], False, reentrant=True)
        if not any(used) and outputs.weight != 0:
            raise reaches_nothing()
        raw = layout.pack(gradients, gatherer.device) if gatherer.scatter is None else None
        return PassResult(outputs, moved, raw, layout.flags(tuple(used), gatherer.device))

    def evaluate(self, forwards: dict[str, Run], taped: bool) -> PassResult:
        with self.bound(scratch_buffers(self.model), False, taped, forwards) as bound:
            return PassResult(self.forward(bound), self.model.buffers)

    def forward(self, bound: Any) -> LossOutputs:
        try:
            with pass_autocast(self.model):
                return forward(bound, self.inputs.private_copy())
        except RuntimeError as error:
            if "functorch" in str(error) or "torch.func" in str(error):
                raise ModelError(
                    "The loss uses torch.func, which cannot reach parameters that shard(grads, "
                    "'params') gathers as they are read. Use shard(grads, 'optimizer')."
                ) from error
            if "requires_grad flags of leaf" not in str(error):
                raise
            raise ModelError(
                "The loss sets requires_grad on a parameter, but under shard(grads, 'params') it "
                "sees only a temporary copy. Use detach() or torch.no_grad(), or shard(grads, "
                "'optimizer')."
            ) from error

    @contextmanager
    def bound(
        self, buffers: Buffers, training: bool, taped: bool, forwards: dict[str, Run]
    ) -> Iterator[Any]:
        skeleton: Any = self.model.skeleton
        forwards, precision = dict(forwards), self.model.autocast
        for name, index in skeleton.cast_weights().items() if precision else ():
            if "forward" not in vars(layer := skeleton.root.get_submodule(name)):
                weight = functools.partial(self.gatherer.fetch_cast, index)
                # A method, since of another callable Dynamo would guard the identity.
                forwards[name] = _CastLayer(layer, precision, weight).forward
        fetch = functools.partial(self.gatherer.fetch, prepare=skeleton.hook if taped else None)
        with (
            torch.set_grad_enabled(taped),
            self.gatherer.one_pass(taped, precision),
            skeleton.lent(fetch, buffers, training, forwards) as bound,
        ):
            yield bound

    def blocks_fit_to_compile(self, state: TrainState) -> dict[str, nn.Module]:
        """Try a forward pass. A compiled block is one node to autograd, which cannot be
        differentiated twice, and would pass zeros back from an output that the loss ignores.
        The pass also shows which weights a block reads outside their layers.
        """
        root: nn.Module = vars(self.model.skeleton)["root"]
        blocks = {
            name: module
            for name, module in blocks_of(root).items()
            if next(module.children(), None) is not None and "forward" not in vars(module)
        }

        def watched(name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = type(module).forward(module, *args, **kwargs)
            if sum(tensor.requires_grad for tensor in pytree.tensors(result)) > 1:
                blocks.pop(name, None)
            return result

        forwards: dict[str, Run] = {n: functools.partial(watched, n, m) for n, m in blocks.items()}
        buffers = scratch_buffers(self.model)
        with borrow_generators(state), self.bound(buffers, state.training, True, forwards) as bound:
            self.forward(bound)
        return {} if self.gatherer.read_back else blocks


class _CastLayer:
    """A layer whose weight may be gathered in half precision."""

    def __init__(
        self, layer: nn.Module, precision: torch.dtype | None, weight: Callable[[], Tensor | None]
    ) -> None:
        self.layer, self._precision, self._weight = layer, precision, weight
        self.ready: nn.Module | None = None  # for a compiled block, which cannot fetch

    def forward(self, input: Tensor) -> Any:
        kind, layer = input.device.type, self.layer
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == self._precision:
            layer = self.with_cast_weight() if self.ready is None else self.ready
        return type(layer).forward(layer, input)

    def with_cast_weight(self) -> nn.Module:
        """A twin, so that other code which reads the layer's weight gets all its digits."""
        if (weight := self._weight()) is None:
            return self.layer
        twin = copy.copy(self.layer)
        torch_private.set_own_parameters(twin, {"weight": weight, "bias": self.layer.bias})
        return twin


@contextmanager
def _fetched(module: nn.Module) -> Iterator[None]:
    """Where a twin has the weight, the layer has a placeholder, which no graph can compute with."""
    table = torch_private.own_parameters(module)
    owner = getattr(vars(module).get("forward"), "__self__", None)
    layer = owner if isinstance(owner, _CastLayer) else None
    if layer is not None:
        layer.ready = layer.with_cast_weight()
    has_twin = layer is not None and layer.ready is not module
    found = {k: dict.get(table, k) if has_twin and k == "weight" else table[k] for k in table}
    torch_private.set_own_parameters(module, found)
    try:
        yield
    finally:
        torch_private.set_own_parameters(module, table)
        if layer is not None:
            layer.ready = None


def _as_stage(
    owner: object, state: TrainState, model: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Blocks of one class and size share their compiled code."""

    def work(stage: Stage) -> Any:
        with ExitStack() as fetched:
            for module in () if stage is block else model.modules():
                fetched.enter_context(_fetched(module))
            return stage(model, args, kwargs)

    tables = map(torch_private.own_parameters, model.modules())
    sizes = tuple(x.shape for table in tables for x in dict.values(table) if x is not None)
    key: Any = owner, type(model), state.training, sizes
    shapes = [tensor.shape for tensor in pytree.tensors((args, kwargs))]
    return cast(Staged, executor_of(state)).run(block, key, work, shapes)


@StageKind.BLOCK
def block(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(model).forward(model, *args, **kwargs)
