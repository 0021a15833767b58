"""The cheapest way to cut examples of known lengths into microbatches."""

import numpy as np
import torch

from stepfn.padding.masks import Lengths

# What one more pass costs, in tokens: reading all weights, and launching all kernels.
_PASS_ON_CPU, _PASS_ELSEWHERE = 64, 2048


def cheapest(
    lengths: Lengths, max_tokens: int | None, device: torch.device, sort: bool
) -> list[list[int]]:
    """The rows of each microbatch. One costs its tokens, padded to its longest, and a pass."""
    count = len(lengths)
    order = np.argsort(-lengths.sum(1), kind="stable") if sort else np.arange(count)
    lengths, overhead = lengths[order], _PASS_ON_CPU if device.type == "cpu" else _PASS_ELSEWHERE
    # The least cost of the first n examples, and the size of the last microbatch at that cost.
    costs, sizes = np.zeros(count + 1), [0]
    for end in range(1, count + 1):
        tokens = np.maximum.accumulate(lengths[:end][::-1]).sum(1) * np.arange(1, end + 1)
        totals = costs[:end][::-1] + tokens + overhead
        best = int(totals[tokens <= (max_tokens or np.inf)].argmin())
        costs[end] = totals[best]
        sizes.append(best + 1)
    parts, end = [], count
    while end:
        parts.append(sorted(order[end - sizes[end] : end].tolist()))
        end -= sizes[end]
    return parts[::-1]
