"""Runs of parameters that travel in one collective."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from stepfn.tensors.flat import ROW, Layout, Slot


class Bucket(NamedTuple):
    """Whole rows of one of a layout's buffers."""

    buffer: int
    rows: slice
    slots: dict[int, tuple[int, Slot]]  # by parameter, where its elements start among these rows


def buckets_of(layout: Layout, least_bytes: float, keys: Sequence[Hashable] = ()) -> list[Bucket]:
    """Each has at least so many bytes, unless it is the first of its buffer.

    They fill from the end, where a backward pass begins. Neighbours with one key stay together.
    """
    found = []
    for buffer, slots in enumerate(layout.groups):
        row_bytes, stop = ROW * layout.dtypes[buffer].itemsize, sum(slot.rows for slot in slots)
        runs = itertools.groupby(slots[::-1], lambda slot: keys[slot.leaf] if keys else slot.leaf)
        taken: list[Slot] = []
        for _, run in runs:
            taken += run
            rows = sum(slot.rows for slot in taken)
            if rows * row_bytes >= least_bytes or rows == stop:
                starts = itertools.accumulate([0] + [slot.rows * ROW for slot in taken[::-1]])
                places = {
                    slot.leaf: (at, slot) for slot, at in zip(taken[::-1], starts, strict=False)
                }
                found.append(Bucket(buffer, slice(stop - rows, stop), places))
                taken, stop = [], stop - rows
    return sorted(found, key=lambda bucket: -min(bucket.slots))
