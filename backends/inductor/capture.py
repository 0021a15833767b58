"""Dynamo as a tracer alone: a function's graph and guards, with no hook on Python's frames.

It uses private parts of torch 2.13. After any error in here, the step runs in stages.
"""

import builtins
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from stepfn._backend_api import CannotCompile, twin_of

from . import dynamo
from .lowering import OPTIONS, REWRITES

Arguments = dict[str, Any]  # a function's arguments, by name


class Guards:
    def __init__(self, manager: Any, values: list[object]) -> None:
        self._manager = manager
        self.hold: Callable[[Arguments], bool] = manager.root.check
        self._values = values  # Some are matched by address, which must not be used again.

    def failure(self, scope: Arguments) -> str | None:
        if self.hold(scope):
            return None
        parts = self._manager.check_verbose(scope).verbose_code_parts or ["a guard failed"]
        return re.sub(r"\s+#.*", "", parts[0].partition("\n")[0])[:300]


class Capture:
    def __init__(
        self,
        function: Callable[..., Any],
        scope: Arguments,
        check: Callable[[fx.GraphModule, Sequence[Any]], None],
    ) -> None:
        """`check` sees the graph and its inputs while Dynamo still knows its side effects."""
        from torch._dynamo import convert_frame
        from torch._dynamo.eval_frame import set_enable_dynamic
        from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
        from torch._guards import CompileContext, compile_context

        def keep(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            check(graph, inputs)
            self.graph = graph
            self._sources = [
                node.meta["grapharg"].source for node in graph.graph.find_nodes(op="placeholder")
            ]
            return lambda *args: self._in_its_place(*args)

        if torch.overrides._get_current_function_mode_stack():
            raise CannotCompile("it runs under a TorchFunctionMode, such as a default device")
        self.graph, self._sources = fx.GraphModule({}, fx.Graph()), []
        self._in_its_place: Callable[..., Any]
        # Dynamo adds to the globals what its bytecode needs.
        self._code, self._globals = twin_of(function).__code__, dict(function.__globals__)
        with (
            dynamo.compiling(),
            set_enable_dynamic(False),
            torch._dynamo.config.patch(specialize_float=True),
            torch_function_mode_stack_state_mgr,
            dynamo.tracing_autograd(),
            compile_context(CompileContext(convert_frame.get_compile_id({}))),
        ):
            trace: Any = convert_frame.compile_frame
            self._output = trace(
                self._code, self._globals, dict(scope), vars(builtins), (), keep, True, set()
            )
        self._function = types.FunctionType(self._output.bytecode, self._globals)
        self._inside: list[bool] = []

    def dry_run(self, scope: Arguments) -> Any:
        """The function's result, with empty tensors in it."""
        count = sum(len(node.args[0]) for node in self.graph.graph.find_nodes(op="output"))
        self._in_its_place = lambda *_: [torch.empty(0) for _ in range(count)]
        return self._function(**scope)

    def outside(self, argument: str) -> Callable[[Arguments], list[Tensor]]:
        """A function that fetches the graph's inputs, but for those in this argument."""
        from torch._dynamo.guards import _get_closure_vars
        from torch._dynamo.source import get_local_source_name

        self._inside = [get_local_source_name(source) == argument for source in self._sources]
        names = [
            x.name for x, inside in zip(self._sources, self._inside, strict=True) if not inside
        ]
        fetch: Callable[[Arguments], list[Tensor]] = eval(
            f"lambda L: [{', '.join(names)}]", {**_get_closure_vars(), "G": self._globals}
        )
        return fetch

    def run(self, scope: Arguments, outside: Sequence[Tensor]) -> Any:
        """The function's result, by its graph, with these for the tensors that `outside` lists."""

        def interpret(*inputs: Tensor) -> Any:
            others = iter(outside)
            pairs = zip(inputs, self._inside, strict=True)
            with fx.traceback.preserve_node_meta():
                return fx.Interpreter(self.graph).run(
                    *[x if own else next(others) for x, own in pairs]
                )

        self._in_its_place = interpret
        return self._function(**scope)

    def guards(self, keep: dynamo.GuardFilter) -> Guards:
        from torch._dynamo.hooks import Hooks

        values: list[object] = []
        wanted = dynamo.guard_filter(self._code.co_varnames[: self._code.co_argcount], keep)

        def holding(entries: Sequence[Any]) -> list[bool]:
            kept = wanted(entries)
            values.extend(x.value for x, is_kept in zip(entries, kept, strict=True) if is_kept)
            return kept

        with dynamo.compiling(), dynamo.tracing_autograd():
            built = self._output.build_guards(self._code, Hooks(guard_filter_fn=holding))
        return Guards(built.guard_manager, [x for x in values if not isinstance(x, Tensor)])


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
