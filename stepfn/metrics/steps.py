"""The metrics of steps that are made of steps: by part, merged over repeats, or stacked."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfn.metrics.merge import (
    Derive,
    Reported,
    derived_metric,
    final_values,
    merge_metrics,
    values_of,
)
from stepfn.metrics.rules import Metrics, MetricValue, MetricValues, metrics_if, without_void_rows

FLAGS = ("applied", "skipped", "finite")


def is_setting(name: str) -> bool:
    """Whether a step's metric is one of which only the last value counts."""
    return name in ("lr", "loss_scale") or name.startswith("lr/")


def prefixes(metrics: Mapping[str, Any]) -> list[str]:
    """`""` for a training step itself, and `"name/"` for each of its parts, the deepest first."""
    found = [name[: -len("applied")] for name in metrics if name.split("/")[-1] == "applied"]
    found = [prefix for prefix in found if prefix + "skipped" in metrics]
    return sorted(found, key=lambda prefix: -prefix.count("/"))


def innermost(parts: Sequence[str]) -> list[str]:
    """Of such prefixes, those with no parts of their own."""
    return [p for p in parts if not any(other != p and other.startswith(p) for other in parts)]


def owner(name: str, parts: Sequence[str]) -> str:
    return next((prefix for prefix in parts if name.startswith(prefix)), "")


def of_part(metrics: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name[len(prefix) :]: x for name, x in metrics.items() if name.startswith(prefix)}


def prefixed(prefix: str, values: MetricValues) -> MetricValues:
    def moved(x: MetricValue) -> MetricValue:
        return x._replace(detail=_InPart(prefix, x.detail)) if x.rule == "derived" else x

    return {prefix + name: moved(value) for name, value in values.items()}


class _InPart:
    """A derivation, for metrics whose names have a prefix."""

    def __init__(self, prefix: str, derive: Derive) -> None:
        self.prefix, self.derive = prefix, derive

    def __call__(self, metrics: Metrics) -> dict[str, Any]:
        derived = self.derive(of_part(metrics, self.prefix))
        return {self.prefix + name: value for name, value in derived.items()}


def joined_flags(steps: Sequence[Mapping[str, MetricValue]]) -> Metrics:
    """Applied if any is, and skipped only if none is. Finite if all that has been applied is."""
    applied, skipped, finite = (torch.stack([x[flag].value for x in steps]) for flag in FLAGS)
    some = applied.any(0)
    return {
        "applied": some,
        "skipped": skipped.any(0) & ~some,
        "finite": (finite | (some & ~applied)).all(0),
    }


def merge_updates(steps: Sequence[MetricValues]) -> dict[str, MetricValue | Tensor]:
    """Each part's metrics, merged over its applied updates, or over all if none is applied."""
    parts = prefixes({name: None for step in steps for name in step})
    apart: dict[str, MetricValue | Tensor] = {}
    counted: list[MetricValues] = [{} for _ in steps]
    for prefix in parts:
        own = [{n: x for n, x in step.items() if owner(n, parts) == prefix} for step in steps]
        flags = joined_flags([of_part(x, prefix) for x in own if prefix + "applied" in x])
        apart.update({prefix + name: flag for name, flag in flags.items()})
        for values, kept in zip(own, counted, strict=True):
            for name, x in values.items():
                if is_setting(name[len(prefix) :]):
                    apart[name] = x.value
                elif name[len(prefix) :] == "spike":
                    apart[name] = apart[name] | x.value if name in apart else x.value  # type: ignore[operator]
                elif name not in apart:
                    counts = values[prefix + "applied"].value | ~flags["applied"]
                    kept.update(without_void_rows(metrics_if(counts, {name: x})))
    merged = merge_metrics(counted)
    for name, value in final_values(merged).items():
        if merged[name].rule == "derived":
            merged[name] = derived_metric(merged[name].detail, value)
    return {**merged, **apart}


def only_if_run(ran: Tensor, values: MetricValues) -> MetricValues:
    """A step's metrics, or those of one that is neither applied nor skipped."""
    parts, found = prefixes(values), without_void_rows(metrics_if(ran, values))
    for name, x in values.items():
        short = name[len(owner(name, parts)) :]
        if x.value.dtype == torch.bool:
            flag = x.value | ~ran if short == "finite" else x.value & ran
            found[name] = found[name]._replace(value=flag)
        elif is_setting(short):
            found[name] = x
    return found


def stack_steps(steps: Sequence[MetricValues]) -> MetricValues:
    """With a leading axis of steps, and zeros where a step lacks one. Rows are concatenated."""
    stacked = {}
    for name in {name: None for step in steps for name in step}:
        found = [step[name] for step in steps if name in step]
        if found[0].rule == "Concat":
            stacked[name] = merge_metrics([{name: x} for x in found])[name]
            continue
        like = next((x for x in found if x.rule == "derived"), found[-1])
        blank = torch.full_like(like.value, name.split("/")[-1] == "finite")
        value = torch.stack([step[name].value if name in step else blank for step in steps])
        if like.rule == "derived":
            stacked[name] = derived_metric(like.detail, value)
        else:
            none = torch.zeros_like(like.share)
            share = torch.stack([step[name].share if name in step else none for step in steps])
            stacked[name] = like._replace(value=value, share=share)
    return stacked


def unstack_steps(metrics: Reported) -> list[Reported]:
    """What `stack_steps` was given, with its rules. The last step gets all of a Concat's rows."""
    steps: list[dict[str, Any]] = [{} for _ in range(len(values_of(metrics)["weight"]))]
    for name, x in metrics.items():
        if isinstance(x, MetricValue) and x.rule != "Concat":
            for step, value, share in zip(steps, x.value, x.share, strict=True):
                step[name] = x._replace(value=value, share=share)
        elif isinstance(x, Tensor) and x.shape[:1] == (len(steps),):
            for step, value in zip(steps, x, strict=True):
                step[name] = value
        else:
            steps[-1][name] = x
    return list(steps)
