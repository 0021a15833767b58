"""A function of tensors as one call into C++, with no layer of torch's in between.

This uses private parts of torch 2.13, as `capture` does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from stepfn._backend_api import CannotCompile

from . import dynamo
from .lowering import OPTIONS, REWRITES

Kernels = Callable[[list[Tensor]], Sequence[Tensor]]


class _Traced(Exception):
    """Ends AOTAutograd's work where its compiler would begin."""


def functional_graph(
    function: Callable[[Sequence[Tensor]], list[Tensor]], inputs: Sequence[Tensor], inductor: bool
) -> fx.GraphModule:
    """In ATen's operators. Its only writes are those to the inputs, at the end."""
    from torch._functorch.aot_autograd import aot_function
    from torch._inductor.compile_fx import _recursive_joint_graph_passes

    def stop(gm: fx.GraphModule, example_inputs: object) -> Any:
        if inductor:
            with torch._inductor.virtualized.V.set_fake_mode(_fakes(gm)[0].fake_mode):
                gm = _recursive_joint_graph_passes(gm)
        raise _Traced(gm)

    try:
        with dynamo.decompositions(REWRITES) as table, fx.traceback.preserve_node_meta():
            aot_function(
                lambda *tensors: function(tensors),
                stop,
                decompositions=table if inductor else None,
                keep_inference_input_mutations=True,
            )(*inputs)
    except _Traced as traced:
        graph: fx.GraphModule = traced.args[0]
    if len(_fakes(graph)) != len(inputs):
        raise CannotCompile("it has an operator with side effects")
    return graph


def _fakes(graph: fx.GraphModule) -> list[Any]:
    return [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]


def kernels_for(graph: fx.GraphModule, options: Mapping[str, Any]) -> Kernels:
    """It empties the list that it is given."""
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.virtualized import V

    fakes, output = _fakes(graph), graph.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
    mode = fakes[0].fake_mode
    with (
        dynamo.compiling(),
        config.patch({**OPTIONS, **options, "cpp_wrapper": True}),
        V.set_fake_mode(mode),
        tracing(TracingContext(mode)),
        torch.no_grad(),
    ):
        compiled: Any = compile_fx_inner(graph, fakes, cpp_wrapper=True, is_inference=True)
    kernels: Kernels = compiled.current_callable
    return kernels


def seed_lookups(graph: fx.GraphModule) -> list[fx.Node]:
    """The nodes at which inductor's random operators take their seeds, in order."""
    from torch._inductor import inductor_prims

    return list(graph.graph.find_nodes(op="call_function", target=inductor_prims.lookup_seed))


def take_seeds_as_input(graph: fx.GraphModule) -> None:
    """Have the graph take inductor's seeds as one more input, and not draw them."""
    from torch._inductor import inductor_prims

    (drawn,) = graph.graph.find_nodes(op="call_function", target=inductor_prims.seeds)
    with graph.graph.inserting_after(list(graph.graph.find_nodes(op="placeholder"))[-1]):
        given = graph.graph.placeholder("seeds")
    given.meta["val"] = drawn.meta["val"]
    drawn.replace_all_uses_with(given)
    graph.graph.erase_node(drawn)
    graph.recompile()


def draws_by_generator(graph: fx.GraphModule) -> bool:
    """Whether an operator of the graph takes numbers from torch's global generator."""
    return any(
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        and getattr(node.target, "namespace", "") == "aten"
        and not _is_attention_without_dropout(node)
        for node in graph.graph.nodes
    )


def _is_attention_without_dropout(node: fx.Node) -> bool:
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    return "dropout_p" in names and not given.get("dropout_p")
