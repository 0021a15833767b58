"""Giving each example the same random numbers in another pass, such as one over its microbatch."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.testing._compare import Inconclusive
from stepfn.trial.sandbox import sampler_name


class _Draw(NamedTuple):
    name: str
    settings: list[object]  # What it was asked for, apart from a shape.
    sample: Tensor


class Noise:
    """What torch's samplers gave in one pass. It is false if none was called."""

    def __init__(self) -> None:
        self._draws: list[_Draw] = []
        self._axes: dict[int, int] = {}  # where a draw has its examples, as a smaller pass shows

    def __bool__(self) -> bool:
        return bool(self._draws)

    @property
    def is_per_example(self) -> bool:
        """Whether replays have shown each draw to have rows for each example."""
        return len(self._axes) == len(self._draws)

    def recording(self) -> AbstractContextManager[None]:
        def note(operator: Any, arguments: Any, result: Any) -> None:
            if draw := _as_draw(operator, arguments, result):
                self._draws.append(draw._replace(sample=result.detach().clone()))

        watch: AbstractContextManager[None] = torch_private.watching_operators(note)
        return watch

    @contextmanager
    def replaying(self, rows: Sequence[int] = (0,), size: int = 1) -> Iterator[None]:
        """For a pass over those `rows` of the `size` examples; by default, over all as they were.

        A draw whose shape does not follow the batch is repeated whole.
        """
        pending, misfits = enumerate(self._draws), []

        def note(operator: Any, arguments: Any, result: Any) -> None:
            if draw := _as_draw(operator, arguments, result):
                index, recorded = next(pending, (0, None))
                fits = recorded is not None and recorded[:2] == draw[:2]
                if fits and (sample := self._rows(index, result.shape, rows, size)) is not None:
                    result.copy_(sample)
                else:
                    misfits.append(draw.name)

        with torch_private.watching_operators(note) if self else nullcontext():
            yield
        if names := misfits or [draw.name for _, draw in pending]:
            raise Inconclusive(f"the random numbers of {names[0]} cannot be fixed for each example")

    def _rows(self, index: int, shape: torch.Size, rows: Sequence[int], size: int) -> Tensor | None:
        """An example may have several adjacent rows, as where its tokens are flattened."""
        sample = self._draws[index].sample
        if len(shape) != sample.ndim:
            return None
        changed = (axis for axis, length in enumerate(shape) if length != sample.shape[axis])
        axis = next(changed, self._axes.get(index))
        if axis is None:
            return sample
        if sample.shape[axis] % size:
            return None
        self._axes[index] = axis
        by_example = sample.unflatten(axis, (size, sample.shape[axis] // size))
        chosen = torch.tensor(rows, dtype=torch.int64, device=sample.device)
        sample = by_example.index_select(axis, chosen).flatten(axis, axis + 1)
        return sample if sample.shape == shape else None


def _as_draw(operator: Any, arguments: Any, result: Any) -> _Draw | None:
    if (name := sampler_name(operator)) is None:
        return None
    args, kwargs = arguments
    numbers = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, int | float)]
    if name == "multinomial":  # which may choose among the examples
        numbers.append(args[0].shape[-1])
    return _Draw(f"{name}()", [result.dtype, *numbers], result)
