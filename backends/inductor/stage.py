"""One stage under `torch.compile`, as one graph or in pieces.

Once a piece has run, so has the Python around it, and to start again uncompiled would repeat its
side effects. So a piece that cannot be compiled runs as it was traced, and the others stay as they
are.
"""

import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from stepfn._backend_api import (
    CannotCompile,
    Stage,
    StageKind,
    fuse_heads,
    graph_nodes,
    handing_on_denominators,
    heads_in,
    heads_traced_if,
    is_weight,
    kind_of,
    tried_first,
    twin_of,
)

from ..tracing import dynamo
from ..tracing.guards import ends_with_call, is_tensor_table, needs_guard
from .graph_trial import tried_alone
from .input_mutation import Compile, Run, compile_without_writes
from .lowering import Compiler, Reporter, first_line
from .pieces import Piece


class CompiledStage:
    """A `fused` one takes its own gradient, and is one graph or none.

    Forward, backward and the packing of gradients then run with no Python and no autograd engine in
    between, which is a third of a small step on a CPU.
    """

    def __init__(
        self, stage: Stage, compiler: Compiler, report: Reporter, bucket_bytes: int, fused: bool
    ) -> None:
        self._bucket_bytes = bucket_bytes
        self.graphs = 0
        self.raised = False
        self.left_over: str | None = None  # what the last call did in Python, if anything
        self._compiler, self._report = compiler, report
        self._first_break: str | None = None
        self._is_loss = kind_of(stage) is StageKind.LOSS
        self._is_block = kind_of(stage) is StageKind.BLOCK
        self._tracing = dynamo.tracing_autograd if fused else dynamo.tracing_faithfully
        backend = self._compile_fused if fused else self._compile
        self._compiled = dynamo.compile_with_guards(twin_of(stage), backend, fused, needs_guard)
        self._name = self._compiled.__name__

    def __call__(self, *args: Any) -> Any:
        self.left_over, self.raised = "Dynamo did not compile it", True
        limits_hit = dynamo.recompile_limits_hit()
        with self._tracing(), heads_traced_if(self._may_hold_all_of_the_loss):
            result = self._compiled(*args)
        if dynamo.recompile_limits_hit() > limits_hit:
            self._report.slower(
                "has reached torch's limit on recompilations, and runs uncompiled where no graph "
                "fits. compile_report(step) lists the causes. If a Python number keeps changing, "
                "make it a tensor"
            )
        self.raised = False
        return result

    def _may_hold_all_of_the_loss(self) -> bool:
        return not self._is_block and dynamo.began_in(self._name)

    def had_begun(self, error: Exception) -> bool:
        """Whether some of the stage's Python had run when the error came."""
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_code.co_name == self._name for frame, _ in frames)

    def _compile_fused(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Run:
        check_plain(graph, inputs)
        dynamo.replace_inference_mode(graph)
        if dynamo.has_subgraphs(graph):  # Only a backward graph of its own recomputes.
            raise CannotCompile("it has a checkpoint or a backward pass of its own")
        self.graphs += 1
        self._report.compiled(graph)
        fuse_heads(graph)
        return tried_first(self._compiler.lower(graph, inputs))

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Run:
        if dynamo.traced_python_random():
            raise CannotCompile("it takes a number from Python's random module")
        if _writes_to_weight(graph, inputs):  # which the uncompiled pass then refuses
            raise CannotCompile("it writes to a parameter")
        if self._is_block and any(isinstance(x, Tensor) and x.is_meta for x in inputs):
            raise CannotCompile("it has begun to read a weight that is gathered in half precision")
        self.graphs += 1
        self._report.compiled(graph)
        dynamo.replace_inference_mode(graph)
        fuse_heads(graph)
        if dynamo.is_whole(graph, self._name):
            left_over = dynamo.side_effect(but=ends_with_call)
            # Around a block, the loss runs as it is written.
            is_pure = not (left_over or self._is_block)
            compiled = self._compile_whole(graph, inputs, is_pure)
        else:
            is_pure = False
            self._first_break = self._first_break or dynamo.last_graph_break()
            left_over = f"it has a graph break at {self._first_break}"
            piece = partial(self._compile_piece, graph, inputs)
            compiled = handing_on_denominators(graph, piece) if self._is_loss else piece()

        def run(*args: Any) -> Any:
            outputs = compiled(*args)
            self.left_over = left_over
            return outputs

        return tried_first(run) if is_pure else run

    def _compile_whole(self, graph: fx.GraphModule, inputs: Sequence[Any], is_pure: bool) -> Run:
        if len(outputs := _differentiable_outputs(graph)) > 1:
            if not self._is_loss:
                return self._uncompiled(graph, "it has several outputs, which may go unused")
            # The objective is computed last. The others are stored, and must get no gradient.
            _detach_outputs(graph, outputs[:-1])
        lower: Compile = self._compiler.lower if is_pure else self._lower_tried
        if self._bucket_bytes and outputs and not _has_weights_after_head(graph, inputs):
            lower = partial(compile_in_buckets, lower, self._bucket_bytes)
        return compile_without_writes(lower, graph, inputs)

    def _compile_piece(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Run:
        if _writes_to_activation(graph, inputs):
            return self._uncompiled(graph, "it changes a result in place after a graph break")
        if _differentiable_outputs(graph) and not self._is_loss:
            # A `Piece` would hold on to a sharded block's gathered parameters.
            return self._uncompiled(graph, "it has a graph break")
        return compile_without_writes(self._lower_piece, graph, inputs)

    def _lower_piece(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Run:
        differentiable = bool(_differentiable_outputs(graph))
        try:
            compiled = self._lower_tried(graph, inputs, repeatable=differentiable)
        except Exception as error:
            if self._report.strict or dynamo.is_request_to_retrace(error):
                raise
            self._report.slower(f"has a part that runs uncompiled ({first_line(error)})")
            return graph.forward
        return Piece(graph, compiled, self._report) if differentiable else compiled

    def _lower_tried(
        self, graph: fx.GraphModule, inputs: Sequence[Any], repeatable: bool = False
    ) -> Run:
        return tried_alone(graph, self._compiler.lower(graph, inputs, repeatable), repeatable)

    def _uncompiled(self, graph: fx.GraphModule, reason: str) -> Run:
        self._report.slower(f"has a graph that runs uncompiled, as {reason}", warn=False)
        return graph.forward


def _differentiable_outputs(graph: fx.GraphModule) -> list[fx.Node]:
    """In the order in which they are computed."""
    return sorted(filter(dynamo.carries_gradient, graph.graph.output_node().all_input_nodes))


def _detach_outputs(graph: fx.GraphModule, nodes: list[fx.Node]) -> None:
    output = graph.graph.output_node()
    with graph.graph.inserting_before(output):
        for node in nodes:
            output.replace_input_with(node, graph.graph.call_method("detach", (node,)))
    graph.recompile()


def _writes_to_weight(graph: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    nodes = zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
    written = dynamo.inputs_changed_in_place(graph)
    return any(node in written and is_weight(x) for node, x in nodes)


def _writes_to_activation(graph: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    return any(
        isinstance(x, Tensor) and not x.is_leaf and dynamo.traced_is_written(node)
        for node, x in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
    )


def check_plain(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """For the graph that Dynamo is compiling, which takes its own gradients.

    Nothing audits such a pass as it runs, so the graph must show that there is nothing to audit.
    """
    live = filter(dynamo.carries_gradient, graph.graph.find_nodes(op="placeholder"))
    if any(map(dynamo.reaches_a_gradient, live)):
        raise CannotCompile("it reaches a tensor outside the state that requires grad")
    if dynamo.writes_to_inputs(graph):
        raise CannotCompile("it writes to a parameter or to a tensor outside the state")
    if dynamo.traced_python_random():
        raise CannotCompile("it takes a number from Python's random module")
    marked = [n.args[0] for n in graph.graph.find_nodes(op="call_method", target="requires_grad_")]
    if len(set(marked)) < len(marked):  # Dynamo records switching it off as switching it on.
        raise CannotCompile("it freezes a parameter while it runs")
    if effect := dynamo.side_effect(but=is_tensor_table):
        raise CannotCompile(effect)


# One compiled graph is one node to autograd, which gives all its gradients at once.


def compile_in_buckets(
    compile: Compile, least_bytes: int, graph: fx.GraphModule, inputs: Sequence[Any]
) -> Run:
    _detach_dead_ends(graph)
    return dynamo.split_by_parameters(graph, inputs, least_bytes, compile)


def _has_weights_after_head(graph: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """A part might then end there, and lazy logits cannot pass from one to the next."""
    heads, nodes = heads_in(graph.graph), graph.graph.find_nodes(op="placeholder")
    weights = [node for node, x in zip(nodes, inputs, strict=True) if is_weight(x)]
    return bool(heads) and any(user > heads[0] for node in weights for user in node.users)


def _detach_dead_ends(graph: fx.GraphModule) -> None:
    """A part would pass zeros back from an output that the loss ignores, as if it were used."""
    outputs = map(dynamo.traced_value, graph.graph.output_node().all_input_nodes)
    reached = set(graph_nodes(*[x for x in outputs if isinstance(x, Tensor)]))
    for node in list(graph.graph.nodes):
        value = dynamo.traced_value(node)
        is_computed = node.op != "placeholder" and isinstance(value, Tensor) and value.grad_fn
        if is_computed and value.grad_fn not in reached and not dynamo.traced_is_written(node):
            with graph.graph.inserting_after(node):
                detached = graph.graph.call_method("detach", (node,))
            detached.meta.update(node.meta, example_value=value.detach())
            node.replace_all_uses_with(detached, lambda user, own=detached: user is not own)
    graph.recompile()
