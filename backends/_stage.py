"""One stage under `torch.compile`, with the faults of graph breaks caught.

A graph break cuts a function into pieces, each a single node to autograd. That is wrong in two
cases, and in silence: a piece cannot be differentiated twice (a gradient penalty), and it passes
zeros back from an output that the loss ignores, so that unused parameters seem used and decay.
In both the stage raises `Unfit`, and is run uncompiled instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, fx

from stepfn import _pytree, _torch
from stepfn._backend import Stage
from stepfn._backward import graph_nodes

from ._lower import compile_anew, lower
from ._writes import compile_without_writes

# Operations that turn a gradient of zero into zero, whatever their input holds.
_SUMMARIES = {"mean", "sum", "abs", "float", "view", "reshape", "flatten", "squeeze"}

_OWN_ARGUMENTS = (
    r"L\['(model|question|state)'\](?!\[0\]|\.loss_fn)"  # whose changes end with the call
)


class Unfit(Exception):
    """The compiled pieces would not give the gradient that the plain function gives."""


class _Piece(NamedTuple):
    """One run of a piece: its differentiable outputs, and the others that each was made from."""

    edges: dict[int, tuple[Any, int]]
    sources: dict[int, set[int]]


class CompiledStage:
    def __init__(self, stage: Stage, compiler: str, tell: Callable[[fx.GraphModule], None]) -> None:
        self.graphs = 0
        self.raised = False
        self.left_over: str | None = None  # what the last call did in Python, if anything
        self._compiler, self._tell = compiler, tell
        self._pieces: list[_Piece] | None = None
        self._compiled = compile_anew(stage, self._compile_piece)
        self._name = self._compiled.__name__

    def __call__(self, *args: Any) -> Any:
        self.left_over, self.raised = "Dynamo did not compile it", True
        pieces: list[_Piece] = []
        self._pieces = pieces
        try:
            result = self._compiled(*args)
        finally:
            self._pieces = None
        if pieces:
            _check_outputs_are_used(pieces, result)
        self.raised = False
        return result

    def _compile_piece(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        self._tell(graph)
        whole = _torch.is_whole(graph, self._name)
        left_over = _torch.side_effect(but=_OWN_ARGUMENTS) if whole else "it has a graph break"
        sources = {} if whole else _sources(graph)
        compiled = compile_without_writes(partial(lower, self._compiler), graph, inputs)

        def run(*args: Any) -> Any:
            outputs = compiled(*args)
            self.left_over = left_over
            if not whole:
                self._follow(outputs, sources)
            return outputs

        return run

    def _follow(self, outputs: Sequence[Any], sources: dict[int, set[int]]) -> None:
        edges = {
            index: (output.grad_fn, output.output_nr)
            for index, output in enumerate(outputs)
            if isinstance(output, Tensor) and output.grad_fn is not None
        }
        if self._pieces is not None and edges:
            self._pieces.append(_Piece(edges, sources))
            for node in {node for node, _ in edges.values()}:
                node.register_prehook(self._refuse_inner_backward)

    def _refuse_inner_backward(self, _: object) -> None:
        if self._pieces is not None:
            raise Unfit("a gradient is taken inside it")


def _sources(graph: fx.GraphModule) -> dict[int, set[int]]:
    """For each output, the outputs that may go unused, with no harm, if this one is used.

    They are those that its gradient flows through, and plain summaries of such values.
    """
    outputs: Any = graph.graph.output_node().args[0]
    through: dict[fx.Node, set[int]] = {node: set() for node in graph.graph.nodes}
    for index, node in enumerate(outputs):
        while isinstance(node, fx.Node):
            through[node].add(index)
            plain = getattr(node.target, "__name__", node.target) in _SUMMARIES
            node = node.all_input_nodes[0] if plain and len(node.all_input_nodes) == 1 else None
    for node in graph.graph.nodes:
        if _torch.traced_needs_grad(node):
            through[node].update(*(through[parent] for parent in node.all_input_nodes))
    return {index: through.get(output, set()) for index, output in enumerate(outputs)}


def _check_outputs_are_used(pieces: list[_Piece], result: Any) -> None:
    roots = [tensor for tensor in _pytree.tensors(result) if tensor.grad_fn is not None]
    reached = {(root.grad_fn, root.output_nr) for root in roots}
    reached.update(
        edge for root in roots for node in graph_nodes(root) for edge in node.next_functions
    )
    for edges, sources in pieces:
        live = [index for index, edge in edges.items() if edge in reached]
        if live and set(edges) - set().union(*(sources[index] for index in live)):
            raise Unfit("a value that it never uses crosses a graph break")
