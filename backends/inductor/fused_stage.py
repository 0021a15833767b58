"""A stage that takes its own gradient, compiled as one graph.

Forward, backward and the packing of gradients then run with no Python and no autograd engine in
between, which is a third of a small step on a CPU. Nothing audits such a pass as it runs, so the
graph must show that there is nothing to audit; otherwise the stage is `Unfit`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from stepfn._backend_api import Stage, fuse_heads, tried_first

from . import dynamo
from .dynamo import Unfit
from .guards import is_tensor_table
from .lowering import Compiler, compile_anew
from .reporter import Reporter


class FusedStage:
    def __init__(self, stage: Stage, compiler: Compiler, report: Reporter) -> None:
        self.graphs = 0
        self._compiler, self._report = compiler, report
        self._compiled = compile_anew(stage, self._compile, fullgraph=True)

    def __call__(self, *args: Any) -> Any:
        with dynamo.tracing_autograd():
            return self._compiled(*args)

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        check_plain(graph, inputs)
        self.graphs += 1
        self._report.compiled(graph)
        fuse_heads(graph)
        return tried_first(self._compiler.lower(graph, inputs))


def check_plain(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """For the graph that Dynamo is compiling, which takes its own gradients."""
    if any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        raise Unfit("it reaches a tensor outside the state that requires grad")
    if dynamo.has_subgraphs(graph):
        raise Unfit("it has a checkpoint or a backward pass of its own")
    if dynamo.writes_to_inputs(graph):
        raise Unfit("it writes to a parameter or to a tensor outside the state")
    if dynamo.traced_python_random():
        raise Unfit("it takes a number from Python's random module")
    marked = [n.args[0] for n in graph.graph.find_nodes(op="call_method", target="requires_grad_")]
    if len(set(marked)) < len(marked):  # Dynamo records switching it off as switching it on.
        raise Unfit("it freezes a parameter as it goes")
    if effect := dynamo.side_effect(but=is_tensor_table):
        raise Unfit(effect)
