"""On the CPU, a whole step as one compiled graph.

It is recorded in the first call, with no rehearsal, so that a run that resumes takes the same
kernels for the same steps and gets the same bits.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch.autograd.graph import increment_version

from stepfn import TrainState
from stepfn._backend_api import LARGE_BYTES, PASS, Batch, CannotCompile, Result, pytree

from ..recording.flat_step import FlatStep, Program, result_of
from ..recording.signature import PackedState
from ..recording.trace import Trace
from ..tracing import dynamo
from ..tracing.capture import Arguments
from . import whole_graph
from .draws import Draws, draws, mark_of
from .lowering import Compiler
from .stage import check_plain

_SMALL_GRAPH = 400  # nodes
_MOST_CELLS = 64  # Each step in time of each layer of an RNN is compiled by itself.


def check_step(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    check_plain(graph, inputs)
    dynamo.replace_inference_mode(graph)
    for node in graph.graph.nodes:  # An earlier update's result is no input of the graph.
        enters = any(mark_of(user, PASS) not in (None, mark_of(node, PASS)) for user in node.users)
        if enters and dynamo.traced_is_written(node):
            raise CannotCompile("it writes in place to a tensor that goes into the loss")
    twice = any(node.kwargs.get("create_graph") for node in dynamo.all_nodes(graph))
    if twice and dynamo.has_custom_function(graph):
        raise CannotCompile("it takes a second derivative, and has a custom autograd.Function")
    if not all(isinstance(x, Tensor) for x in inputs):
        raise CannotCompile("it takes a Python number that changes")
    if sum(map(_cells, dynamo.all_nodes(graph))) > _MOST_CELLS:
        raise CannotCompile("a graph of all the steps of its RNN would take too long to compile")
    calls = [x for x in graph.graph.nodes if dynamo.is_checkpoint(x.target)]
    blocks = [graph.get_submodule(call.args[0].target) for call in calls]
    values = [dynamo.traced_value(node) for block in blocks for node in dynamo.all_nodes(block)]
    if sum(x.nbytes for x in pytree.tensors(values)) > LARGE_BYTES:
        raise CannotCompile("its checkpoints save memory, which one graph would hold")


def _cells(node: fx.Node) -> int:
    if node.target not in dynamo.RNNS:
        return 0
    args: Any = fx.map_arg(node.args, dynamo.traced_value)
    x, _, _, _, layers, dropout, training, both_ways, batch_first = args
    if dropout and training and layers > 1:
        raise CannotCompile("torch would compile its RNN without the dropout between the layers")
    return int(x.shape[batch_first] * layers * (1 + both_ways))


def lowered(compiler: Compiler, graph: fx.GraphModule) -> whole_graph.Run:
    if compiler.name == "inductor":
        return whole_graph.kernels_for(graph, compiler.options)
    return lambda tensors: graph(*[x.data for x in tensors])  # which raises no version


class Kernels(Program):
    def __init__(
        self, compiler: Compiler, trace: Trace, flat: FlatStep, inputs: list[Tensor], batch: Batch
    ) -> None:
        self.outside, self.has_numpy = trace.outside, trace.has_numpy
        outside = self.outside({**trace.scope(trace.form), "batch": batch})
        if any(x.requires_grad for x in outside):  # such as a teacher's weights, under `no_grad`
            self.outside = lambda scope: [
                x.detach() if x.requires_grad else x for x in trace.outside(scope)
            ]
        function = partial(flat, partial(trace.run, batch), trace.ticks, Tensor.clone)
        self.is_inductors = is_real = compiler.name == "inductor"
        graph = whole_graph.functional_graph(
            function, [*inputs, *map(Tensor.detach, outside)], is_real
        )
        super().__init__(flat.plan)
        self.draws = Draws(trace.blocks)
        self.draws.take_from(graph, passes=False)
        if is_real and any(map(draws, graph.graph.nodes)):
            graph = whole_graph.with_inductors_randomness(graph)
        self.draws.take_from(graph, passes=True)
        if len(graph.graph.output_node().args[0]) != flat.outputs:  # type: ignore[arg-type]
            raise CannotCompile("it writes to its inputs")
        self._compiler, is_small = compiler, len(graph.graph.nodes) <= _SMALL_GRAPH
        # A copy for `scan` to unroll, since compiling changes a graph.
        self.small_graph = fx.GraphModule(graph, copy.deepcopy(graph.graph)) if is_small else None
        self._kernels = self.compiled(graph)

    def compiled(self, graph: fx.GraphModule) -> whole_graph.Run:
        return lowered(self._compiler, graph)

    def run(self, packed: PackedState, outside: Sequence[Tensor]) -> list[Tensor] | None:
        """Its inputs and outputs, or `None` if one of the step's own checks has failed."""
        found = [*packed.tensors, *packed.frozen.tensors, *outside]
        found += self._kernels(found + self.draws(packed) if self.draws.samplers else found[:])
        return found if self.plan.sound is None or found[self.plan.sound] else None

    def __call__(self, state: TrainState, packed: PackedState, scope: Arguments) -> Result | None:
        try:
            found = self.run(packed, self.outside(scope))
            return None if found is None else result_of(self.plan, state, packed, found)
        except RuntimeError:  # A kernel's own comes before any write.
            raise
        except BaseException:
            if self.plan.written:
                increment_version(packed.trained())
                state._trained.spend(packed.trained())
            raise
