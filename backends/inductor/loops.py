"""`scan` over a step that is one graph: row by row, or for a tiny step several rows in a call."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from stepfn import TrainState
from stepfn._backend_api import Batch, CannotCompile, Result, allow_interrupt, pytree

from ..recording.flat_step import next_packed, returned
from ..recording.signature import PackedState
from ..tracing import dynamo
from . import whole_graph
from .program import Kernels

Row = Sequence[Tensor]  # what the graph reads beside the state
Stretch = tuple[PackedState, list[Tensor]]  # after some rows, with their metrics stacked

_AT_ONCE = 4
_LEAST_ROWS = 32  # in a call, for which a second graph is compiled


def each_row(outside: Row, first: Batch, batches: Batch) -> list[Row]:
    """From what the graph reads for the first."""
    stacked = dict(zip(map(id, pytree.tensors(first)), pytree.tensors(batches), strict=True))
    length = len(next(iter(stacked.values())))
    columns = [stacked[id(x)].unbind() if id(x) in stacked else [x] * length for x in outside]
    return list(zip(*columns, strict=True)) or [()] * length


class Loop:
    def __init__(self, program: Kernels) -> None:
        self._program, self._plan = program, (plan := program.plan)
        self._unrolled: whole_graph.Run | None = None
        if plan.form is not None or any(rule == "Concat" for rule, *_ in plan.rules.values()):
            raise CannotCompile("its state or its metrics change their structure", permanent=False)
        if program.has_numpy:  # `each_row` would repeat the first row's.
            raise CannotCompile("its rows hold NumPy arrays", permanent=False)
        self._wanted = [*{*plan.metrics.values(), *[x[1] for x in plan.rules.values()]}]
        self._moving = [place for place, index in enumerate(plan.tensors) if index != place]
        self._may_unroll = program.small_graph is not None and plan.frozen is None

    def __call__(self, state: TrainState, packed: PackedState, rows: list[Row]) -> Result | None:
        """`None` if a check has failed. It works on a copy, so an error loses nothing."""
        if self._may_unroll and len(rows) >= _LEAST_ROWS:
            self._unroll(packed, rows[:_AT_ONCE])
        end = 0 if self._unrolled is None else len(rows) - len(rows) % _AT_ONCE
        work = [(self._at_once, rows[i : i + _AT_ONCE]) for i in range(0, end, _AT_ONCE)]
        packed, parts = self._own(packed), []
        for run, some in work + [(self._in_turn, rows[end:])] * (end < len(rows)):
            if (stretch := run(packed, some)) is None:
                return None
            packed = stretch[0]
            parts.append(stretch[1])
        columns = map(torch.cat, zip(*parts, strict=True))
        return returned(self._plan, state, packed, dict(zip(self._wanted, columns, strict=True)))

    def _own(self, packed: PackedState) -> PackedState:
        copies = [] if self._plan.keeps_trained else [x.clone() for x in packed.trained()]
        return packed._replace(tensors=[*copies, *packed.tensors[len(copies) :]])

    def _in_turn(self, packed: PackedState, rows: list[Row]) -> Stretch | None:
        metrics = []
        for row in rows:
            allow_interrupt()
            if (found := self._program.run(packed, row)) is None:
                return None
            packed = next_packed(self._plan, packed, found)
            metrics.append([found[index] for index in self._wanted])
        return packed, [torch.stack(column) for column in zip(*metrics, strict=True)]

    def _inputs(self, packed: PackedState, rows: list[Row]) -> list[Tensor]:
        if (draws := self._program.draws).samplers:
            rows = [[*row, *draws(packed, n * self._plan.draws)] for n, row in enumerate(rows)]
        return [*packed.inputs(), *itertools.chain(*rows)]

    def _at_once(self, packed: PackedState, rows: list[Row]) -> Stretch | None:
        assert self._unrolled is not None
        allow_interrupt()
        outputs, tensors = list(self._unrolled(self._inputs(packed, rows))), list(packed.tensors)
        if self._plan.sound is not None and not outputs.pop():
            return None
        for place in self._moving:
            tensors[place] = outputs.pop(0)
        draws = packed.draws + _AT_ONCE * self._plan.draws
        return packed._replace(tensors=tensors, draws=draws), outputs

    def _unroll(self, packed: PackedState, rows: list[Row]) -> None:
        """It spares the calls and most allocations. It is kept only if it gives the same bits."""
        plan, graph, end = self._plan, self._program.small_graph, len(packed.inputs())
        assert graph is not None

        def steps(inputs: Sequence[Tensor]) -> list[Tensor]:
            own, runs, width = inputs[: len(plan.tensors)], [], (len(inputs) - end) // _AT_ONCE
            for start in [end + n * width for n in range(_AT_ONCE)]:
                given = [*own, *inputs[len(own) : end], *inputs[start : start + width]]
                runs.append(found := [*given[: end + len(rows[0])], *graph(*given)])
                own = [found[index] for index in plan.tensors]
            stacked = [torch.stack([found[index] for found in runs]) for index in self._wanted]
            flags = [] if plan.sound is None else [found[plan.sound] for found in runs]
            sound = [torch.stack(flags).all()] if flags else []
            return [*[own[place].clone() for place in self._moving], *stacked, *sound]

        if (wanted := self._in_turn(self._own(packed), rows)) is None:
            return
        self._may_unroll, inputs = False, [x.detach() for x in self._inputs(packed, rows)]
        try:
            with torch.no_grad():
                self._unrolled = self._program.compiled(
                    whole_graph.functional_graph(steps, inputs, self._program.is_inductors)
                )
        except Exception as error:
            if not dynamo.is_compiler_error(error):
                raise
            return
        found = self._at_once(self._own(packed), rows)
        results = [[*x[0].tensors, *x[1]] if x else [] for x in (found, wanted)]
        if not (found and all(map(torch.equal, *results))):
            self._unrolled = None
