"""The trial, once for each model and loss, that trimming and splitting leave the loss as it is."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import torch

from stepfn.compat import torch_private
from stepfn.core import GradFn, Grads, TrainState
from stepfn.core.layer import stack_traits
from stepfn.core.stage_runner import StageRunner
from stepfn.errors import BatchError, LossError, warn
from stepfn.padding.masks import PaddedBatch
from stepfn.tensors import pytree

_MOST_EXAMPLES = 4
# Of the loss: what rounding explains in fp32, in half precision, and in none.
_FULL, _HALF, _NEVER = 1e-4, 1e-2, 5e-2
_TRIED, _UNSORTED = "trimming was tried", "examples must keep their order"

_CAUSES = (
    "Either the model or the loss sees the padding (pass the mask to the model, and give padding "
    "the label -100), or the examples affect each other, or the loss's weight is not what it "
    "divides by (return Loss.from_mean(mean, count of labels))."
)


class _Padding(NamedTuple):
    key: str
    value: int


class Result(NamedTuple):
    loss: float
    weight: float


def allows_sorting(
    owner: object, grads: GradFn, state: TrainState, batch: PaddedBatch, max_tokens: int | None
) -> bool:
    """Raise if the trial fails.

    It is made on the first batch that can tell, and again if the padding then holds a new value,
    which may be a real label. A tensor that has passed with several values is not watched further.
    """
    known = state.skeleton.audited.setdefault(owner, set())
    counts = Counter(seen.key for seen in known if isinstance(seen, _Padding))
    found = {_Padding(key, value): row for key, value, row in batch.paddings() if counts[key] < 2}
    new = [row for padding, row in found.items() if padding not in known]
    if new or (_TRIED not in known and batch.lengths.sum(1).min() < batch.width):
        rows = _sample(batch, max_tokens, new if _TRIED in known else [])
        if _try(grads, state, batch, rows, known):
            known.update([_TRIED, *found])
    return _UNSORTED not in known


def _sample(batch: PaddedBatch, max_tokens: int | None, first: list[int]) -> list[int]:
    """After the `first`, from the shortest example to the longest, as many as fit."""
    fitting = _MOST_EXAMPLES if max_tokens is None else max(max_tokens // batch.width, 1)
    count, order = min(_MOST_EXAMPLES, fitting, batch.size), batch.lengths.sum(1).argsort().tolist()
    spread = [order[index * (batch.size - 1) // max(count - 1, 1)] for index in range(count)]
    return sorted(list(dict.fromkeys(first + spread))[:count])


def _try(
    grads: GradFn, state: TrainState, batch: PaddedBatch, rows: list[int], known: set[Hashable]
) -> bool:
    """Whether these rows could tell."""
    given = state.within(training=False, runner=StageRunner()).at(examples=None, last=False)
    with torch.no_grad():
        whole = grads(given, batch.examples(rows))
        again = grads(given.fold_in("again"), batch.examples(rows))
        try:
            parts = [grads(given, batch.trimmed([row])) for row in rows]
        except (RuntimeError, ValueError, IndexError) as error:
            if not (unlisted := batch.unlisted()):
                raise
            raise BatchError(
                f"The loss fails on trimmed examples ({error}). {unlisted} are shaped like a mask "
                "but are not trimmed with it. List them for trim_padding() too."
            ) from error
    for part, size in [(whole, len(rows)), *[(part, 1) for part in parts]]:
        counts = [len(x.value) for x in part.metric_values.values() if x.rule == "Concat"]
        if part.weight != 0 and any(count != size for count in counts):
            known.add(_UNSORTED)
    before, after = _result([whole]), _result(parts)
    if not (math.isfinite(before.loss) and (before.weight or after.weight)):
        return False
    rounding = _HALF if _has_half_precision(grads, state) else _FULL
    change = (
        f"On {len(rows)} examples, trim_padding() changes the loss from {before.loss:.6g} to "
        f"{after.loss:.6g}, and its weight from {before.weight:g} to {after.weight:g}."
    )
    if not _agree(before, _result([again]), rounding):
        warn(
            "The loss is random in eval mode too, so trim_padding() cannot make sure that it is "
            "the same without padding. Check that the model and the loss use the mask."
        )
    elif not _agree(before, after, _NEVER):
        raise LossError(f"{change} {_CAUSES}")
    elif not _agree(before, after, rounding):
        warn(f"{change} That may be more than rounding. {_CAUSES}")
    elif _normalises_by_batch(state):
        warn(
            "The model normalises by statistics of the batch, and trim_padding() changes them. "
            "Put those layers in eval mode, or use accumulate()."
        )
    return True


def _result(parts: list[Grads]) -> Result:
    weight = sum(part.weight.item() for part in parts)
    return Result(sum(part.total.item() for part in parts) / (weight or 1), weight)


def _agree(one: Result, other: Result, tolerance: float) -> bool:
    same_weight = math.isclose(one.weight, other.weight, rel_tol=_FULL)
    return same_weight and math.isclose(
        one.loss, other.loss, rel_tol=tolerance, abs_tol=tolerance / 10
    )


def _has_half_precision(grads: GradFn, state: TrainState) -> bool:
    like = pytree.tensors((state.skeleton.layout.like, state.skeleton.buffers_like))
    return (
        state.scope.autocast is not None
        or stack_traits(grads).autocasts
        or (state.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32")
        or any(x.dtype in (torch.bfloat16, torch.float16) for x in like)
    )


def _normalises_by_batch(state: TrainState) -> bool:
    root = getattr(state.skeleton, "root", None)
    return root is not None and any(map(torch_private.mixes_examples, root.modules()))
