"""Dynamo as a tracer alone: a function's graph and guards, with no hook on Python's frames.

It uses private parts of torch. After any error in here, the step runs in stages.
"""

import builtins
import types
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import config, convert_frame, hooks, source
from torch._guards import CompileContext, compile_context

from stepfn._backend_api import twin_of

from . import dynamo

Arguments = dict[str, Any]  # a function's arguments, by name

_ALL_STATIC = {
    "automatic_dynamic_shapes": False,
    "assume_static_by_default": True,
    "specialize_float": True,
    "specialize_int": True,
}


class Guards:
    def __init__(self, manager: Any, values: list[object]) -> None:
        self._manager = manager
        self.hold: Callable[[Arguments], bool] = manager.root.check
        self._values = values  # Some are matched by address, which must not be used again.

    def failure(self, scope: Arguments) -> str | None:
        if self.hold(scope):
            return None
        parts = self._manager.check_verbose(scope).verbose_code_parts or ["a guard failed"]
        return dynamo.readable_cause(parts[0])


class _Inlining(fx.Interpreter):
    """A checkpointed block runs once, so that its backward pass has the same dropout."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """A graph has `with` blocks as plain calls, so an error in one would leave it entered."""
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            try:
                return super().run(*args, **kwargs)
            except BaseException:
                for entered in [x for x in self.env.values() if hasattr(x, "__exit__")][::-1]:
                    entered.__exit__(None, None, None)
                raise

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if dynamo.is_checkpoint(target):
            return _Inlining(args[0]).run(*args[1:])
        if target is torch.lstm and torch.is_grad_enabled() and not args[0].requires_grad:
            # Or torch takes it for inference, and picks a kernel that keeps nothing for a gradient.
            args = args[0].detach().requires_grad_(), *args[1:]
        return super().call_function(target, args, kwargs)


class Capture:
    def __init__(
        self,
        function: Callable[..., Any],
        scope: Arguments,
        check: Callable[[fx.GraphModule, Sequence[Any]], None],
    ) -> None:
        """`check` sees the graph and its inputs while Dynamo still knows its side effects."""

        def keep(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            check(graph, inputs)
            self.graph = graph
            self._sources = [
                node.meta["grapharg"].source for node in graph.graph.find_nodes(op="placeholder")
            ]
            self._sizes = {i for i, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
            return lambda *args: self._in_its_place(*args)

        # `torch.compile` does the same, since these checks read values.
        torch.distributions.Distribution.set_default_validate_args(False)
        self.graph, self._sources = fx.GraphModule({}, fx.Graph()), []
        self._sizes = set[int]()  # the inputs that stand for sizes which may vary
        self._in_its_place: Callable[..., Any]
        # Dynamo adds to the globals what its bytecode needs.
        self._code, self._globals = twin_of(function).__code__, dict(function.__globals__)
        modes = vars(convert_frame)["torch_function_mode_stack_state_mgr"]
        with (
            dynamo.compiling(),
            config.patch({**_ALL_STATIC, "record_runtime_overhead": False}),
            modes if torch.__version__ >= "2.13" else nullcontext(),  # Older ones enter it too.
            dynamo.tracing_autograd(whole=True),
            compile_context(CompileContext(convert_frame.get_compile_id({}))),
        ):
            trace: Any = convert_frame.compile_frame
            self._output = trace(
                self._code, self._globals, dict(scope), vars(builtins), (), keep, True, set()
            )
        self._function = types.FunctionType(self._output.bytecode, self._globals)
        self._arguments = [source.get_local_source_name(x) for x in self._sources]

    def dry_run(self, scope: Arguments) -> Any:
        """The function's result, with empty tensors in it."""
        count = sum(len(node.args[0]) for node in self.graph.graph.find_nodes(op="output"))
        self._in_its_place = lambda *_: [torch.empty(0) for _ in range(count)]
        return self._function(**scope)

    def fetcher(self, wanted: Callable[[str | None], bool]) -> Callable[[Arguments], list[Tensor]]:
        """A function that gives some inputs of the graph, by the argument that holds each."""
        chosen = [i for i, x in enumerate(self._arguments) if wanted(x) and i not in self._sizes]
        names = [dynamo.source_name(self._sources[index]) for index in chosen]
        fetch: Callable[[Arguments], list[Tensor]] = eval(
            f"lambda L: [{', '.join(names)}]", dynamo.source_scope(self._globals)
        )
        return fetch

    def run(self, scope: Arguments, kept: str, others: Sequence[Tensor]) -> Any:
        """The function's result, by its graph, with `others` for inputs from other arguments."""

        def interpret(*inputs: Tensor) -> Any:
            rest, pairs = iter(others), zip(inputs, self._arguments, strict=True)
            with fx.traceback.preserve_node_meta():
                return _Inlining(self.graph).run(
                    *[x if y == kept else next(rest) for x, y in pairs]
                )

        self._in_its_place = interpret
        return self._function(**scope)

    def interpreted(self) -> Callable[..., Sequence[Tensor]]:
        return _Inlining(self.graph).run

    def running(self, graph: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
        """The function, with this in place of its graph."""
        self._in_its_place = graph
        return self._function

    def guards(self, keep: dynamo.GuardFilter) -> Guards:
        values: list[object] = []
        wanted = dynamo.guard_filter(self._code.co_varnames[: self._code.co_argcount], keep)

        def holding(entries: Sequence[Any]) -> list[bool]:
            kept = wanted(entries)
            values.extend(x.value for x, is_kept in zip(entries, kept, strict=True) if is_kept)
            return kept

        filtering = hooks.Hooks(guard_filter_fn=holding)
        with dynamo.compiling(), dynamo.tracing_autograd(whole=True):
            built = self._output.build_guards(self._code, filtering)
        return Guards(built.guard_manager, [x for x in values if not isinstance(x, Tensor)])
