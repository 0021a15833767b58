"""What the ranks of a run must have in common."""

from typing import Any

import attrs

from stepfn.comm.group import NO_REDUCTION, RankGroup
from stepfn.comm.protocol import Purpose, SharedError
from stepfn.core import Metrics, Step, TrainState
from stepfn.core.data import parts_of
from stepfn.core.layer import stack_traits
from stepfn.core.slots import LR_SCALE
from stepfn.core.state import check_state
from stepfn.errors import RankError
from stepfn.loop._identity import describe, digests
from stepfn.loop._options import Options
from stepfn.loop._sampler import Sampler
from stepfn.metrics.steps import prefixes

_OPTIONS = ("max_updates", "max_epochs", "window", "max_skips", "checkpoint_dir", "save_first_skip")
_CHECKPOINT_OPTIONS = ("checkpoint_every", "keep", "background", "save_frozen")


def check_reduction(step: Step, state: TrainState, data: Any) -> None:
    """Only a sampler for one rank shows that the data is not divided."""
    whole = any(isinstance(x, Sampler) and x.rank_and_ranks()[1] == 1 for x in parts_of(data))
    if RankGroup().size > replicas_of(state) and not (stack_traits(step).reduces or whole):
        raise RankError(NO_REDUCTION)


def replicas_of(state: TrainState) -> int:
    """How many ranks work on each batch: those of a model axis."""
    sharding = (state.skeleton.unsharded or state.skeleton).layout.shard_spec
    return int(sharding.mesh.size()) if sharding else 1


def check_settings(group: RankGroup, step: Step, state: TrainState, options: Options) -> None:
    """Refuse what would let the replicas drift apart, or leave a rank waiting."""
    if group.size == 1:
        return
    settings = {name: getattr(options, name) for name in _OPTIONS}
    if options.checkpoint_dir is not None:
        settings.update({name: getattr(options, name) for name in _CHECKPOINT_OPTIONS})
    settings["validation"] = None
    if (validation := options.validation) is not None:
        settings["validation"] = "a function" if validation.is_function else "batches"
        for name, value in attrs.asdict(validation, recurse=False).items():
            if name != "data":
                settings[f"validation.{name}"] = (
                    describe(value) if isinstance(value, Step) else value
                )
    scale = state.slots.get(LR_SCALE)
    settings["the step"] = describe(step)
    settings["the loss scale"] = state.scaler and repr(state.scaler.rule)
    settings["lr_scale"] = None if scale is None else scale.tolist()
    settings["counters.updates"] = state.counters.updates.tolist()
    _require_equal(group, settings)


def check_first_rate(group: RankGroup, metrics: Metrics) -> None:
    """A schedule of the user's own shows only its name in the step's description."""
    if group.size > 1:
        names = [f"{prefix}lr" for prefix in prefixes(metrics) if f"{prefix}lr" in metrics]
        rates = [rate for name in names for rate in metrics[name].flatten().tolist()]
        _require_equal(group, {"the learning rate": ", ".join(f"{rate:.6g}" for rate in rates)})


def _require_equal(group: RankGroup, settings: dict[str, Any]) -> None:
    first, *others = group.gather(settings, Purpose.START)
    for name, value in first.items():
        for rank, other in enumerate(others, start=1):
            if other.get(name) != value:
                raise SharedError(
                    f"The ranks differ in {name}: rank 0 has {value}, and rank {rank} has "
                    f"{other.get(name)}. Give fit() the same on every rank."
                )


def check_replicas(state: TrainState, metrics: object = None) -> None:
    """Make sure that the ranks agree, bit for bit, on all that several of them hold.

    All ranks call it. It copies the state to the host.

    Args:
        state: This rank's state.
        metrics: Not used. It lets this function be a hook.

    Raises:
        RankError: With the name of a tensor that differs.

    Examples:
        >>> hook = loop.every(1000, loop.check_replicas)
    """
    check_state(state)
    group = RankGroup()
    first: dict[tuple[object, ...], tuple[int, bytes]] = {}
    for rank, own in enumerate(group.gather(digests(state, group.rank), Purpose.REPLICAS)):
        for key, digest in own.items():
            if (other := first.setdefault(key, (rank, digest)))[1] != digest:
                raise SharedError(
                    f"Ranks {other[0]} and {rank} have drifted apart in {key[0]!r}. Look for a "
                    "wrap outside the reduction that reads its batch, or that uses random numbers "
                    "outside seeded()."
                )
