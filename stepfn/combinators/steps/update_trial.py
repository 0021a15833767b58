"""One update for a trial, which leaves the state as it was even if the update is in place.

A large state is not copied for that. Only some of its parameters count as used, and only their rows
are saved and put back.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepfn.combinators.steps.update import Summed, Trained
from stepfn.core import Metrics
from stepfn.core.verified import LARGE_BYTES
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, Layout
from stepfn.trial.compare import Attempt
from stepfn.trial.summary import Name, Summary, named

Update = Callable[[Summed, Trained], tuple[Trained, Metrics]]


def tried_update(
    update: Update, summed: Summed, old: Trained, attempt: Attempt, samples: bool
) -> Summary:
    """`samples` says that the optimizer is known to leave alone what is not used."""
    layout, device = old.params.layout, old.params.device
    chosen = _sample(layout) if samples else set(layout.names)

    def flags(own: Layout) -> FlatTree:
        return own.flags(tuple(name in chosen for name in own.names), device, "trial")

    def alias(leaf: Any) -> Any:  # with a version of its own, which tells if a donation has begun
        return ops.map(lambda x: x.data, leaf) if isinstance(leaf, FlatTree) else leaf

    given: Trained = pytree.map_leaves(alias, old)
    saved = [
        (buffer, rows[:, 0], buffer[rows[:, 0]])
        for tree in pytree.leaves(given)
        if isinstance(tree, FlatTree)
        for buffer, rows in zip(tree.buffers, flags(tree.layout).buffers, strict=True)
    ]
    used = ops.map(Tensor.logical_and, summed.used, flags(layout))
    left_out = {f"[{name!r}]" for name in layout.names if name not in chosen}
    try:
        own = summed._replace(raw=attempt.nudged(summed.raw), used=used, owned=False)
        new, metrics = update(own, given)
        after = {n: x.clone() for n, x in _named(new) if n[1] not in left_out}
    finally:
        for buffer, rows, values in saved:
            buffer[rows] = values
    summary = Summary()
    summary.add_changes(after, dict(_named(old)))
    summary.add_tree("metrics", metrics)
    summary.void = not metrics["finite"]
    return summary.of_all_ranks(layout, device).judge("state.params", any_zero=False)


def _named(state: Trained) -> list[tuple[Name, Tensor]]:
    return [x for field, tree in state._asdict().items() for x in named(f"state.{field}", tree)]


def _sample(layout: Layout) -> set[str]:
    """All parameters of a small model. Of a large one, those that fit, and at least one."""
    sizes = dict(zip(layout.names, (x.nbytes for x in pytree.leaves(layout.like)), strict=True))
    room = LARGE_BYTES if layout.bytes <= LARGE_BYTES else max(2**20, layout.bytes // 32)
    chosen = {min(sizes, key=sizes.__getitem__)}
    for name, size in sizes.items():
        if size <= room:
            chosen.add(name)
            room -= size
    return chosen
