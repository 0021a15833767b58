"""On the CPU, a whole step as one compiled graph.

It is recorded in the first call, with no rehearsal, so that a run that resumes takes the same
kernels for the same steps and gets the same bits.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, fx

from stepfn import Step, TrainState
from stepfn._backend_api import LATER, Batch, Schedule, Unrecordable, prng

from ..recording import FlatStep, PackedState, Plan, Result
from . import program
from .lowering import Compiler
from .whole_step import Pass, WholeStep, pass_of

_SEEDS = torch.iinfo(torch.int64)  # the range from which inductor draws its own


class Seeds:
    """Those that the passes would draw in stages, so that both ways have the same dropout."""

    def __init__(self, graph: fx.GraphModule, passes: Sequence[Pass]) -> None:
        numbers = [pass_of(node) for node in program.seed_lookups(graph)]
        if None in numbers or program.draws_by_generator(graph):
            raise Unrecordable("it takes random numbers from torch's own generator")
        self.draws = [(passes[n or 0], len(list(run))) for n, run in itertools.groupby(numbers)]
        self._generator = torch.Generator()
        if self.draws:
            program.take_seeds_as_input(graph)

    def __call__(self, state: PackedState) -> Tensor:
        parts = []
        with prng.LOCK:
            for (later, stream), size in self.draws:
                self._generator.manual_seed(prng.derive(state.rng_values(later), stream))
                parts.append(
                    torch.randint(_SEEDS.min, _SEEDS.max, (size,), generator=self._generator)
                )
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class Recording:
    plan: Plan

    def __init__(
        self, compiler: Compiler, step: Step, state: TrainState, packed: PackedState, batch: Batch
    ) -> None:
        self.schedule = Schedule([LATER])  # of its trials
        # Each its own object, or the graph would serve only states whose tensors are the same too.
        inputs = [tensor.detach() for tensor in packed.inputs()]
        flat = FlatStep(state, packed, apart=Tensor.clone)
        self.whole = whole = WholeStep(step, flat.unpacked(inputs)[0], batch)
        inputs += map(Tensor.detach, whole.outside({**whole.scope(packed.form), "batch": batch}))

        def run(state: TrainState, outside: Sequence[Tensor]) -> Result:
            return whole.run(state, batch, outside)

        graph = program.functional_graph(partial(flat, run), inputs, compiler.name == "inductor")
        whole.forget_trace()
        self.plan, self._seeds = flat.plan, Seeds(graph, whole.passes)
        if len(graph.graph.output_node().args[0]) != flat.outputs:  # type: ignore[arg-type]
            raise Unrecordable("it writes to its inputs")
        self._kernels: program.Kernels = (
            program.kernels_for(graph, compiler.options)
            if compiler.name == "inductor"
            else lambda tensors: graph(*[x.data for x in tensors])  # which raises no version
        )

    def run(self, packed: PackedState, outside: Sequence[Tensor]) -> list[Tensor] | None:
        """Its inputs and outputs, or `None` if one of the step's own checks has failed."""
        found = [*packed.tensors, *packed.frozen.tensors, *outside]
        found += self._kernels([*found, self._seeds(packed)] if self._seeds.draws else found[:])
        return found if self.plan.sound is None or found[self.plan.sound] else None
