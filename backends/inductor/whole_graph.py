"""From a function of tensors to one C++ call, by AOTAutograd and inductor.

It uses private parts of torch. After any error in here, the step runs in stages.
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from stepfn._backend_api import CannotCompile

from ..tracing import dynamo
from .lowering import OPTIONS, REWRITES

_SMALL_PRODUCT = 2**17  # multiplications

Run = Callable[[list[Tensor]], Sequence[Tensor]]


class _Traced(Exception):
    """Ends AOTAutograd's work where its compiler would begin."""


def _for_small_steps(usual: Mapping[Any, Any]) -> dict[Any, Any]:
    """Rewrites that are as exact as torch's kernels but for rounding, and cheaper at this size."""
    aten = torch.ops.aten

    def stored(x: Tensor) -> Any:
        """Or what computes it, such as dropout, would be repeated inside the loop."""
        is_dense = x.is_contiguous() or x.T.is_contiguous()
        return torch.ops.prims.inductor_force_stride_order(x, x.stride()) if is_dense else x

    def mm(a: Tensor, b: Tensor) -> Any:
        """A call of BLAS costs more than a loop, if that can go along the rows of `b`."""
        is_small = b.shape[1] >= 16 and 0 < a.numel() * b.shape[1] <= _SMALL_PRODUCT
        if is_small and b.stride(1) == 1 and a.dtype == torch.float32:
            return (stored(a)[:, :, None] * stored(b)).sum(1)
        return usual[aten.mm.default](a, b)

    def tanh(x: Tensor) -> Any:
        """By an exponential, and by its series where that would cancel digits."""
        if x.dtype != torch.float32:
            return NotImplemented
        s = x * x
        series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
        size = 1 - 2 / ((2 * x.abs()).exp() + 1)
        return torch.where(s < 0.09, series, torch.where(x < 0, -size, size))

    return {aten.mm.default: mm, aten.tanh.default: tanh}


def functional_graph(
    function: Callable[[Sequence[Tensor]], list[Tensor]], inputs: Sequence[Tensor], inductor: bool
) -> fx.GraphModule:
    """In ATen's operators. Its only writes are those to the inputs, at the end."""
    from torch._functorch.aot_autograd import aot_function

    def stop(gm: fx.GraphModule, example_inputs: object) -> Any:
        raise _Traced(gm)

    try:
        with dynamo.decompositions(REWRITES) as table, fx.traceback.preserve_node_meta():
            aot_function(
                lambda *tensors: function(tensors),
                stop,
                decompositions={**table, **_for_small_steps(table)} if inductor else None,
                keep_inference_input_mutations=True,
            )(*inputs)
    except _Traced as traced:
        graph: fx.GraphModule = traced.args[0]
    if len(_fakes(graph)) != len(inputs):
        raise CannotCompile("it has an operator with side effects")
    return graph


def with_inductors_randomness(graph: fx.GraphModule) -> fx.GraphModule:
    """By the passes that inductor makes first. They are slow to load, and needed only for this."""
    compile_fx, virtualized, _ = _inductor()
    with virtualized.V.set_fake_mode(_fakes(graph)[0].fake_mode):
        rewritten: fx.GraphModule = compile_fx._recursive_joint_graph_passes(graph)
    return rewritten


def torchs_randomness() -> Any:
    """A context in which a graph is made to draw as plain code does, from the global generator."""
    return _inductor()[0].config.patch(fallback_random=True)


def _inductor() -> tuple[Any, Any, Any]:
    from torch._inductor import compile_fx, cpu_vec_isa, virtualized

    return compile_fx, virtualized, cpu_vec_isa


@functools.cache
def probing_the_processor() -> threading.Thread:
    """Inductor tries out its instruction sets in other processes, which can run beside a trace."""
    thread = threading.Thread(target=_inductor()[2].pick_vec_isa, name="stepfn-probe", daemon=True)
    thread.start()
    return thread


def _fakes(graph: fx.GraphModule) -> list[Any]:
    return [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]


def kernels_for(graph: fx.GraphModule, options: Mapping[str, Any]) -> Run:
    """It empties the list that it is given."""
    from torch._guards import TracingContext, tracing
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    compile_fx, virtualized, _ = _inductor()
    probing_the_processor().join()
    fakes, output = _fakes(graph), graph.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
    mode = fakes[0].fake_mode
    mode.shape_env = mode.shape_env or ShapeEnv()  # without which inductor's cache is not used
    settings = {**OPTIONS, "cpp_wrapper": True, **options}
    with (
        dynamo.compiling(),
        compile_fx.config.patch(settings),
        virtualized.V.set_fake_mode(mode),
        tracing(TracingContext(mode)),
        torch.no_grad(),
    ):
        compiled: Any = compile_fx.compile_fx_inner(
            graph, fakes, cpp_wrapper=settings["cpp_wrapper"], is_inference=True
        )
    kernels: Run = compiled.current_callable
    return kernels
