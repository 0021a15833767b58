"""Grouping batches, and looking into a loader."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from stepfn.core import Batch
from stepfn.core.batch import Microbatches
from stepfn.errors import check_count


def windows(batches: Iterable[Batch], size: int) -> Iterator[Microbatches]:
    """Several batches at a time, as the `Microbatches` of one step.

    Args:
        batches: Any iterable.
        size: The batches in a window. The last window may be short.

    Examples:
        >>> [len(window.parts) for window in loop.windows([torch.ones(2)] * 5, 2)]
        [2, 2, 1]
    """
    check_count("size", size)
    remaining = iter(batches)
    return map(Microbatches, iter(lambda: list(itertools.islice(remaining, size)), []))


def parts_of(data: object) -> Iterator[Any]:
    """A loader, and the samplers and the dataset inside it, each once."""
    seen, waiting = set(), [data]
    for part in waiting:
        if part is not None and id(part) not in seen and not isinstance(part, Mapping | Tensor):
            seen.add(id(part))
            waiting += [
                getattr(part, name, None) for name in ("batch_sampler", "sampler", "dataset")
            ]
            yield part
