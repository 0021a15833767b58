"""The most memory that a process has held, and that any rank has."""

import sys
from collections.abc import Sequence

import torch

from stepfn.compat.devices import device_ops

_FIELDS = ("peak_host_bytes", "peak_device_bytes")


def peaks(device: torch.device) -> tuple[int, int]:
    """This process's bytes on the host and on the device. What nothing reports is zero."""
    return _host_peak(), device_ops(device).peak_bytes(device) or 0


def as_fields(figures: Sequence[int], suffix: str = "") -> dict[str, int]:
    return {name + suffix: x for name, x in zip(_FIELDS, figures, strict=True) if x}


def of_any_rank(each_ranks_peaks: Sequence[Sequence[int]]) -> dict[str, int]:
    return as_fields([max(column) for column in zip(*each_ranks_peaks, strict=True)], "_any_rank")


def _host_peak() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
