"""One recording, run on each row of a batch with as little Python between the rows as can be."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stepfn import TrainState
from stepfn._backend_api import Batch, Metrics, pytree

from ..recording import NoForm, PackedState, Plan, next_packed, returned
from .recording import Recording


def each_row(outside: Sequence[Tensor], first: Batch, batches: Batch) -> Iterable[Sequence[Tensor]]:
    """For each row, what the graph reads beside the state, given what it reads for the first."""
    stacked = dict(zip(map(id, pytree.tensors(first)), pytree.tensors(batches), strict=True))
    length = len(next(iter(stacked.values())))
    return zip(
        *[
            stacked[id(x)].unbind() if id(x) in stacked else itertools.repeat(x, length)
            for x in outside
        ],
        strict=True,
    )


def run_rows(
    recording: Recording,
    plan: Plan,
    state: TrainState,
    packed: PackedState,
    rows: Iterable[Sequence[Tensor]],
) -> tuple[TrainState, Metrics] | None:
    """`None` if a check has failed. The state is never written over, so an error loses nothing."""
    if plan.form is not packed.form or any(rule == "Concat" for rule, *_ in plan.rules.values()):
        raise NoForm("its state or its metrics change their form")
    copies = [] if plan.keeps_trained else [buffer.clone() for buffer in packed.trained()]
    packed = packed._replace(tensors=[*copies, *packed.tensors[len(copies) :]])
    wanted = {*plan.metrics.values(), *[share for _, share, _ in plan.rules.values()]}
    columns: dict[int, list[Tensor]] = {index: [] for index in wanted}
    for outside in rows:
        if (found := recording.run(packed, outside)) is None:
            return None
        packed = next_packed(plan, packed, found)
        for index, column in columns.items():
            column.append(found[index])
    stacked = {index: torch.stack(column) for index, column in columns.items()}
    return returned(plan, state, packed, stacked)
