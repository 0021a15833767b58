"""Putting the rows of `Concat` metrics back into the order of the batch."""

import numpy as np
import torch

from stepfn.errors import LossError
from stepfn.metrics.rules import MetricValues


def in_batch_order(
    merged: MetricValues, reports: list[MetricValues], places: list[list[int]]
) -> MetricValues:
    """`reports` are the microbatches' own metrics, and `places` their rows in the batch."""
    everyone = [place for own in places for place in own]
    if everyone == sorted(everyone):
        return merged
    result = dict(merged)
    for name in [name for name, metric in merged.items() if metric.rule == "Concat"]:
        kept = []
        for report, own in zip(reports, places, strict=True):
            rows = len(report[name].value) if name in report else 0
            if rows not in (0, len(own)):
                raise LossError(
                    f"The metric {name!r} has {rows} rows for {len(own)} examples, so "
                    "trim_padding() cannot put them back in order. Give it a row for each example, "
                    "with Concat(rows, pad=...)."
                )
            kept += own[:rows]
        if kept:
            value = merged[name].value
            ordered = torch.stack([value[row] for row in np.argsort(kept).tolist()])
            result[name] = merged[name]._replace(value=ordered)
    return result
