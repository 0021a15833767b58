"""What the ranks of one `fit` must have in common, and what they must not."""

import os
import re
from typing import Any

import attrs

from stepfn.combinators.grads.all_reduce import AllReduce
from stepfn.combinators.steps.derive import Derived
from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose, SharedError
from stepfn.compiler.compile import Compiled
from stepfn.core import Batch, Metrics, Step, TrainState
from stepfn.core.layer import Layer, children, rules_of, stack_traits
from stepfn.core.slots import LR_SCALE
from stepfn.errors import warn
from stepfn.loop import _checksums
from stepfn.loop._data import parts_of
from stepfn.loop._options import Options
from stepfn.loop._sampler import Sampler
from stepfn.metrics.steps import prefixes
from stepfn.printing import field_arguments

_OPTIONS = ("max_updates", "max_epochs", "window", "max_skips")
_CHECKPOINT_OPTIONS = ("checkpoint_every", "keep", "background")


def group_of(step: Step, state: TrainState) -> RankGroup:
    if replicas_of(state) > 1:
        return RankGroup()
    traits = stack_traits(step)
    if not traits.reduces and (size := RankGroup().size) > 1:
        warn(
            f"This is one of {size} ranks, but the step has no all_reduce() or shard(), so each "
            "rank trains a model of its own. If that is meant, give all_reduce() a group of this "
            "rank alone, and each rank its own checkpoint_dir."
        )
    return traits.ranks() or RankGroup(alone=True)


def replicas_of(state: TrainState) -> int:
    """How many ranks work on each batch: those of a model axis."""
    sharding = (state.skeleton.unsharded or state.skeleton).layout.shard_spec
    return int(sharding.mesh.size()) if sharding else 1


def check_settings(
    group: RankGroup, step: Step, state: TrainState, data: Any, options: Options
) -> None:
    """Refuse what would let the replicas drift apart, or leave a rank waiting."""
    if group.size == 1:
        return
    settings = {name: getattr(options, name) for name in _OPTIONS}
    for name in ("checkpoint_dir", "save_first_skip"):
        path = getattr(options, name)
        settings[name] = None if path is None else os.path.abspath(path)
    if options.checkpoint_dir is not None:
        settings.update({name: getattr(options, name) for name in _CHECKPOINT_OPTIONS})
    settings["validation"] = None
    if (validation := options.validation) is not None:
        settings["validation"] = "a function" if validation.is_function else "batches"
        for name, value in attrs.asdict(validation, recurse=False).items():
            if name != "data":
                settings[f"validation.{name}"] = _describe(value) if name == "step" else value
    scale = state.slots.get(LR_SCALE)
    settings["the step"] = _describe(step)
    settings["the loss scale"] = state.scaler and repr(state.scaler.rule)
    settings["lr_scale"] = None if scale is None else scale.tolist()
    settings["counters.updates"] = state.counters.updates.tolist()
    _require_equal(group, settings)
    _check_samplers(group, data)


def check_first_batches(group: RankGroup, batches: list[Batch], replicas: int) -> None:
    if group.size <= replicas:
        return
    sums = group.gather(_checksums.of_contents(batches), Purpose.START)
    if any(checksum and sums.count(checksum) > replicas for checksum in sums):
        warn(
            "Several ranks got the same first batch, so an epoch would train on each example more "
            "than once. Give each rank its share, with DataLoader(dataset, "
            "batch_sampler=loop.Sampler(dataset, batch_size))."
        )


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


def _check_samplers(group: RankGroup, data: Any) -> None:
    own = [
        f"{part.examples} examples, batch_size={part.batch_size}, seed={part.seed}, "
        f"shuffle={part.shuffle}"
        for part in parts_of(data)
        if isinstance(part, Sampler) and part.rank_and_ranks()[1] > 1
    ]
    if len(kinds := {x for found in group.gather(own[:1], Purpose.START) for x in found}) > 1:
        warn(
            f"The ranks' samplers differ ({'; '.join(sorted(kinds))}), so their shares overlap or "
            "leave examples out. Build the same loop.Sampler on every rank."
        )


def _describe(step: Step | None) -> str | None:
    """The layers down to the reduction. Those inside it only make this rank's gradient."""
    if step is None:
        return None

    def outline(layer: Layer[Any]) -> str:
        inside = {} if isinstance(layer, AllReduce) else children(layer)
        parts = [outline(child) for child in inside.values()]
        if isinstance(layer, Compiled | Derived):
            return parts[0]
        return f"{rules_of(layer).name}({', '.join(parts + field_arguments(layer, 'inner'))})"

    # Addresses, devices and the order of a set differ from one process to the next.
    text = re.sub(r" at 0x\w+|, device='[^']*'", "", outline(step))
    return re.sub(r"(?<=\{)'[^{}]*'(?=\})", lambda m: ", ".join(sorted(m[0].split(", "))), text)
