"""On the CPU, the function of `forward` as one graph, without `torch.compile`'s overhead."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfn import TrainState
from stepfn._backend_api import (
    LARGE_BYTES,
    LATER,
    Attempt,
    Batch,
    Buffers,
    Cache,
    CannotCompile,
    CompileLog,
    FlatTree,
    Forward,
    Model,
    Sandbox,
    Schedule,
    Skeleton,
    Summary,
    Verdict,
    compare,
    mismatch,
    model_in,
    prng,
    torch_private,
)

from ..recording.cache import no_collection
from ..recording.signature import batch_form
from ..tracing import dynamo, guards
from ..tracing.capture import Arguments, Capture
from . import whole_graph
from .draws import draws
from .lowering import Compiler
from .program import check_step, lowered

_MOST_GRAPHS, _MOST_MODELS = 4, 16


def _whole(
    step: Forward, skeleton: Skeleton, params: Sequence[Tensor], buffers: Buffers, batch: Batch
) -> Any:
    return step.on(Model(skeleton, FlatTree(skeleton.layout, params), buffers, None), batch)


class _Graph:
    def __init__(self, compiler: Compiler, scope: Arguments) -> None:
        capture = Capture(_whole, scope, check_step)
        self.skeleton = scope["skeleton"]  # which its id must go on standing for
        self.guards = capture.guards(guards.may_differ_by_call)
        self.hooks = torch_private.global_hook_counts()
        self.schedule = Schedule([LATER])
        self.inputs, self.plain = capture.fetcher(lambda _: True), capture.interpreted()

        def function(inputs: Sequence[Tensor]) -> list[Tensor]:
            return [x.clone() for x in self.plain(*inputs)]  # so that none is a view of the state

        is_real, inputs = compiler.name == "inductor", [x.detach() for x in self.inputs(scope)]
        with whole_graph.torchs_randomness():
            graph = whole_graph.functional_graph(function, inputs, is_real)
            # C++ calls most samplers by a detour, and warns.
            if any(map(draws, graph.graph.nodes)):
                compiler = compiler._replace(options={**compiler.options, "cpp_wrapper": False})
            self.kernels = lowered(compiler, graph)
        self.call = capture.running(lambda *inputs: self.kernels([*inputs]))

    def trial(self, scope: Arguments) -> Verdict:
        sandbox = Sandbox()

        def summary(run: Any, attempt: Attempt) -> Summary:
            params = attempt.nudged(FlatTree(self.skeleton.layout, scope["params"])).buffers
            found = Summary()
            with torch.autocast("cpu", *autocast), torch.no_grad():
                found.add_tree("results", [*run(self.inputs({**scope, "params": params}))])
            return found.judge("results", any_zero=False)

        def plain(attempt: Attempt) -> Summary:
            with sandbox.watching():
                return summary(lambda inputs: self.plain(*inputs), attempt)

        autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        return compare(plain, lambda x: summary(self.kernels, x), sandbox, torch.device("cpu"))


class RecordedForward:
    def __init__(self, log: CompileLog) -> None:
        self._log, self._refused = log, False
        self._graphs = Cache[list[_Graph]](_MOST_MODELS)  # by the id of the skeleton

    def call(
        self, step: Forward, state: TrainState, batch: Batch, compiler: Compiler, verify: bool
    ) -> tuple[Any] | None:
        """The result, or `None` if it is to run as a stage."""
        skeleton = state._skeleton
        if self._refused or skeleton.is_distributed:
            return None
        if state._packed is None or (model := state._packed.model()) is None:
            found = model_in(state)
            model = found.params.buffers, found.buffers
        params, buffers = model
        scope = dict(step=step, skeleton=skeleton, params=params, buffers=buffers, batch=batch)  # noqa: C408
        with prng.LOCK:  # Another thread's pass has other generators, and changes the skeleton.
            hooks = torch_private.global_hook_counts()
            for graph in self._graphs.get(id(skeleton), ()):
                if graph.guards.hold(scope) and graph.hooks == hooks:
                    break
            else:
                if (new := self._new_graph(scope, compiler)) is None:
                    return None
                graph = new
            if verify and graph.schedule.is_due(offset := state._rng_offset()):
                if (verdict := graph.trial(scope)).differing:
                    self._log.mismatch(mismatch("The function", verdict))
                    self._refused = True
                    return None
                graph.schedule.note(offset, verdict)
            return (graph.call(**scope),)

    def _new_graph(self, scope: Arguments, compiler: Compiler) -> _Graph | None:
        skeleton = scope["skeleton"]
        graphs = self._graphs.get(id(skeleton), [])
        try:
            if len(graphs) == _MOST_GRAPHS:
                raise CannotCompile(f"it has been traced {_MOST_GRAPHS} times", permanent=False)
            if skeleton.layout.bytes > LARGE_BYTES:
                raise CannotCompile("its model is so large that one graph would gain little")
            batch_form(scope["batch"], torch.device("cpu"))
            with no_collection(), prng.host_generators(0):
                graph = _Graph(compiler, scope)
        except Exception as error:
            self._refused = getattr(error, "permanent", True)
            calls = "The function runs" if self._refused else "Some calls run"
            self._log.note("staged", f"{calls} as a stage, as {dynamo.why_not_traced(error)}")
            return None
        if graphs:
            cause = graphs[-1].guards.failure(scope) or "a hook for all modules was added"
            self._log.note("recompilation", f"The function was compiled again: {cause}")
        else:
            self._log.note("graph", "The function was compiled as one graph")
        self._graphs.use(id(skeleton), list).append(graph)
        return graph
