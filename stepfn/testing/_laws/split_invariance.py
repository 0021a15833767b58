"""The law that a split changes nothing, whether into microbatches or over ranks."""

import contextlib
import datetime
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist

from stepfn.combinators.grads.accumulate import Accumulate, TrimPadding, accumulate
from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.combinators.grads.grad import Grad
from stepfn.combinators.grads.privacy import AddNoise, ClipPerExample
from stepfn.combinators.grads.ranks import AllReduce
from stepfn.combinators.steps.optimize import Optimize
from stepfn.combinators.wrap import wrap
from stepfn.compat import torch_private
from stepfn.core import Batch, GradFn, Grads, TrainState
from stepfn.core.batch import Microbatches, batch_tensors
from stepfn.core.layer import find, inner_of, is_users, layers, rebuilt, stack_traits, with_children
from stepfn.core.split import count_examples, take
from stepfn.errors import ArgumentError, BatchError, RankError, warn
from stepfn.loop import check_replicas
from stepfn.metrics.rules import RESERVED_METRICS
from stepfn.padding import PaddedBatch
from stepfn.tensors import pytree
from stepfn.testing._case import Case, attempt, for_each_part, own
from stepfn.testing._compare import Broken, Exempt, Inconclusive, Leaves, differ, largest, leaves
from stepfn.testing._laws.randomness import Noise, beyond_chance, is_random
from stepfn.testing._strategies import Needed, split_at
from stepfn.trial.compare import Verdict
from stepfn.trial.summary import Summary

_OR_EXEMPT = " If examples are meant to affect each other, pass exempt=['split_invariant']."


@for_each_part
@beyond_chance
def split_invariant(case: Case, batch: Batch) -> None:
    state = case.calm_state(batch_norm=False)
    grads = case.unsplit_grads(AddNoise)
    batch, noise = case.seen_by(Optimize, batch), Noise()
    with noise.recording():
        whole = grads(state, own(batch))
    if reason := _exemption(state, whole):
        raise Exempt(reason)
    if is_random(grads, state, batch, noise):
        raise Exempt(
            "random numbers from Python, NumPy or a fused kernel cannot be fixed for each example"
        )
    noisy, tolerance = bool(noise), case.tolerance(autocast=False)
    _check_own_split(case, grads, state, batch, whole, noisy)
    if (trimming := find(case.plain.grads, TrimPadding)) is not None and not noisy:
        _check_trimming(case, trimming, grads, state, batch, whole)
    if (size := count_examples(batch)) == 0 or isinstance(batch, Microbatches):
        raise Exempt("the batches are empty, or split already")
    ways = {(1,), (size - 1,), (size // 2,), tuple(range(1, min(size, 8)))} if size > 1 else set()
    for cuts in sorted(ways):
        try:
            parts = split_at(batch, cuts)
        except BatchError as error:
            raise Exempt(f"the batches cannot be split: {error}") from None
        sizes = [count_examples(part) for part in parts.parts]
        splitter = Splitter(cuts, noisy, tolerance)
        try:
            split = splitter(grads, state, batch)
        except Exempt:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            warn(f"The step takes a whole batch, but raises on a part of it ({cause}).{_OR_EXEMPT}")
            continue
        try:
            how, again = f"in microbatches of {sizes}", Splitter(cuts, noisy, tolerance)
            runs = lambda given: grads(given, own(batch)), partial(again, grads, batch=batch)
            verdict = case.trial(state, (whole, split), runs, _summary, autocast=False)
            if verdict.differing:
                raise Broken(f"{how}, {verdict}", _cause(case, state, verdict, whole, size))
            _compare_metrics(split, whole, splitter.parts, how, tolerance)
        except Broken:
            if splitter.shares_noise:  # It may be what mixes the examples, as in mixup.
                raise Inconclusive(
                    "a split changes the result, but some random numbers are the whole batch's"
                ) from None
            raise
    found = attempt(Splitter((0,), noisy, tolerance), grads, state, batch)
    if found and (changed := differ(_results(found), _results(whole), tolerance, _scale(whole))):
        raise Broken(
            f"beside an empty microbatch, {changed}",
            "A wrap divides by a weight of zero, or multiplies a NaN by it. Use torch.where.",
        )


def _exemption(state: TrainState, whole: Grads) -> str | None:
    root = getattr(state._skeleton, "root", None)
    if state.carry is not None:
        return "the state has a carry"
    if root is not None and any(map(torch_private.mixes_examples, root.modules())):
        return "the model normalises by statistics of the batch"
    if differ(leaves("", whole.buffers), leaves("", state.buffers)):
        return "buffers change in eval mode too"
    finite = all(x.isfinite().all() for x in pytree.tensors((whole.total, whole.sums)))
    dropped = whole.metrics.get("dropped")
    if not finite or (dropped is not None and dropped):
        return "the gradient is not finite"
    return None


def _check_own_split(
    case: Case, grads: GradFn, state: TrainState, batch: Batch, found: Grads, noisy: bool
) -> None:
    """A wrap that calls the loss on the parts of a batch must add them up as `accumulate` does."""
    if isinstance(batch, Microbatches) or find(grads, ClipPerExample) is not None:
        return
    calls: list[tuple[Any, int]] = []

    def note(inner: GradFn, given: TrainState, part: Batch) -> Grads:
        calls.append((given._params, count_examples(part)))
        return inner(given, part)

    for depth in [depth for depth, layer in enumerate(layers(grads)) if is_users(layer)]:
        calls.clear()
        _changed_at(depth + 1, grads, lambda inner: wrap(inner, note))(state, own(batch))
        sizes, same = [size for _, size in calls], len({id(params) for params, _ in calls}) == 1
        if not (len(calls) > 1 and same and sum(sizes) == count_examples(batch)):
            continue  # It does not split the batch.
        if noisy:
            raise Inconclusive("random numbers cannot be fixed where a wrap splits the batch")
        whole = _changed_at(depth, grads, inner_of)(state, own(batch))
        tolerance = case.tolerance(autocast=False)
        if changed := differ(_gradient(found), _gradient(whole), tolerance, _scale(whole)):
            raise Broken(
                f"split into {sizes} by a wrap, {changed}",
                "It takes a mean of means. Add up the sums and the weights, as accumulate() does.",
            )


def _check_trimming(
    case: Case, layer: TrimPadding, grads: GradFn, state: TrainState, batch: Batch, whole: Grads
) -> None:
    """Each example without its padding, against each with it, so that the split plays no part."""

    def one_by_one(trim: bool) -> Grads:
        def split(inner: GradFn, state: TrainState, batch: Batch) -> Grads:
            padded = PaddedBatch(batch, layer.masks)
            rows = [[row] for row in range(padded.size)]
            parts = [padded.trimmed(x).batch() if trim else padded.examples(x) for x in rows]
            return inner(state, Microbatches(parts))

        splitting: GradFn = _changed_at(depth, grads, lambda inner: wrap(inner, split))
        return splitting(state, own(batch))

    if isinstance(batch, Microbatches) or not whole.weight:
        return
    outside = [x for x in layers(case.plain.grads) if not isinstance(x, AddNoise)]
    depth = outside.index(layer)
    found, wanted = _results(one_by_one(True)), _results(one_by_one(False))
    if changed := differ(found, wanted, case.tolerance(autocast=False), _scale(whole)):
        raise Broken(
            f"without the padding that trim_padding() drops, {changed}",
            "The model or the loss sees its padding. Pass the mask to the model, and give padding "
            "the label -100.",
        )


def _changed_at(depth: int, grads: Any, change: Callable[[Any], Any]) -> Any:
    if depth == 0:
        return change(grads)
    return with_children(grads, {"inner": _changed_at(depth - 1, inner_of(grads), change)})


def _summary(state: TrainState, grads: Grads) -> Summary:
    summary = Summary(None if grads._raw is None else grads._raw.layout)
    weight = grads.weight.item()
    summary.add_gradient(grads._raw, grads._used, grads._factor)
    summary.divide(weight)
    summary.add_number("the loss", grads.total.item() / (weight or 1), rounding=1)
    summary.add_number("the weight", weight)
    return summary


def _cause(case: Case, state: TrainState, verdict: Verdict, whole: Grads, size: int) -> str:
    root = getattr(state._skeleton, "root", torch.nn.Module())
    has_hooks = any(map(torch_private.module_hooks, root.modules()))
    has_users_code = not state._skeleton.traceable or any(map(is_users, layers(case.plain.grads)))
    penalty = " Multiply a penalty on the parameters by the weight before you add it."
    if "the weight" in verdict.differing:
        cause = (
            "The weight is not a sum over the examples. Return Loss(total, weight) with a count."
        )
    elif "the loss" not in verdict.differing and (has_hooks or has_users_code):
        cause = "A wrap or a hook clips or scales each microbatch. Move it outside accumulate()."
    elif whole.weight == size:
        cause = (
            "The loss is a mean over tokens, or a sum, but is weighted by examples: return "
            f"Loss(total, weight).{penalty}"
        )
    else:
        cause = (
            "Loss.total must be a sum over what the weight counts. For a mean, use "
            "Loss.from_mean(mean, weight) with the count that it divides by. For terms with "
            f"different counts, use Terms and with_totals().{penalty}"
        )
    return cause + _OR_EXEMPT


def _compare_metrics(
    found: Grads, whole: Grads, parts: list[Grads], how: str, tolerance: float
) -> None:
    if not all(part.weight for part in parts):
        return  # A part of weight zero adds nothing, not even to a count of its rows.
    sizes = max(largest(_metrics(result)) for result in (whole, *parts))
    if changed := differ(_metrics(found), _metrics(whole), tolerance, min(sizes, 1.0)):
        raise Broken(
            f"{how}, {changed}",
            "A plain metric is merged as a mean by the loss's weight. Use Sum, Max or Mean(total, "
            "weight), and derive() for ratios." + _OR_EXEMPT,
        )


def _scale(grads: Grads) -> float:
    return max(largest(_gradient(grads)), 1e-4)


def _metrics(grads: Grads) -> Leaves:
    return leaves("metrics", {k: x for k, x in grads.metrics.items() if k not in RESERVED_METRICS})


def _gradient(grads: Grads) -> Leaves:
    return leaves("the gradient of params", grads.mean())


def _results(grads: Grads) -> Leaves:
    return {**_gradient(grads), "the total": grads.total}


class Splitter:
    """Makes a stack cut its batch at chosen places, while each example keeps its random numbers.

    `noisy` says that it calls torch's samplers.
    """

    def __init__(self, cuts: tuple[int, ...], noisy: bool, tolerance: float) -> None:
        self._cuts, self._noisy, self._tolerance = cuts, noisy, tolerance
        self.parts: list[Grads] = []
        self.shares_noise = False  # whether all parts were given some of the same random numbers

    def __call__(self, grads: GradFn, state: TrainState, batch: Batch) -> Grads:
        """It cuts where the stack can split a batch; or else, next to the loss."""
        place: Any = next(x for x in (CachedGrad, Accumulate, AllReduce, Grad) if find(grads, x))

        def change(layer: Any) -> Any:
            if not isinstance(layer, place):
                return layer
            if place is CachedGrad:
                return wrap(layer, self._cut_for_cache)
            if place is Grad:
                return layer if find(grads, ClipPerExample) else wrap(layer, self._cut)
            inner = wrap(layer.inner, self._cut)
            return inner if place is Accumulate else attrs.evolve(layer, inner=inner)

        cutting: GradFn = rebuilt(grads, change)
        return cutting(state, own(batch))

    def _cut_for_cache(self, inner: GradFn, state: TrainState, batch: Batch) -> Grads:
        if self._noisy:
            raise Inconclusive("random numbers cannot be fixed for each example in cached_grad()")
        return inner(state, split_at(batch, self._cuts))

    def _cut(self, inner: GradFn, state: TrainState, batch: Batch) -> Grads:
        noise, size, done = Noise(), count_examples(batch), 0
        if self._noisy:
            with noise.recording():
                whole = inner(state, own(batch))

        def on_part(inner: GradFn, state: TrainState, part: Batch) -> Grads:
            nonlocal done
            rows = range(done, done := done + count_examples(part))
            with (noise if rows else Noise()).replaying(rows, size):
                self.parts.append(inner(state, part))
            return self.parts[-1]

        result = accumulate(wrap(inner, on_part))(state, split_at(own(batch), self._cuts))
        if noise and any(0 < cut < size for cut in self._cuts):
            self._require_any_order(lambda given: inner(state, given), batch, noise, whole)
            self.shares_noise |= not noise.is_per_example
        return result

    def _require_any_order(
        self, run: Callable[[Batch], Grads], batch: Batch, noise: Noise, whole: Grads
    ) -> None:
        """A row of noise is an example's own only if the two can be moved together.

        That is not so for stratified timesteps, or for a shuffle by `rand(n).argsort()`.
        """
        size = count_examples(batch)
        moved = take(batch, order := [*range(1, size), 0])
        if not differ(leaves("", batch_tensors(moved)), leaves("", batch_tensors(batch))):
            raise Exempt("the loss has random numbers, and the examples are all alike")
        with noise.replaying(order, size):
            again = run(own(moved))
        found, wanted = (leaves("", (x.total, x.sums)) for x in (again, whole))
        if differ(found, wanted, self._tolerance / 10, largest(leaves("", whole.sums))):
            raise Inconclusive("an example's random numbers depend on its place in the batch")


# On real processes, which meet in a file and talk over loopback

cloudpickle = Needed("cloudpickle")

_TIMEOUT = 120
_RANK = f"import sys; from {__name__} import main; main(*sys.argv[1:])"


def on_ranks(case: Case, batches: list[Batch], size: int, compare: bool) -> None:
    """The processes are new ones: autograd refuses to run in a fork where there is a GPU."""
    if not stack_traits(case.plain).reduces:
        raise ArgumentError(f"ranks={size} needs a step with all_reduce() or shard().")
    if dist.is_initialized() or case.first.device.type != "cpu":
        raise ArgumentError("ranks needs a model on the CPU, and no process group yet.")
    pickled = cloudpickle.dumps  # outside the `try`, so that a missing extra is told as such
    try:
        task = pickled((case.plain, case.model, case.carry, batches, compare))
    except Exception as error:
        raise ArgumentError(
            f"ranks sends the step and the model to other processes, but cannot: {error}"
        ) from error
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task").write_bytes(task)
        command, ranks = [sys.executable, "-c", _RANK, folder, str(size)], []
        try:
            for rank in range(size):
                ranks.append(subprocess.Popen([*command, str(rank)], env=env))
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in ranks:
                    process.wait(2 * _TIMEOUT)
        finally:
            for process in ranks:
                process.kill()
        codes = [process.wait() for process in ranks]
        if errors := sorted(Path(folder).glob("*.error")):
            raise cloudpickle.loads(errors[0].read_bytes())
    if any(codes):
        raise RankError(f"The ranks ended with the codes {codes}.")


def main(where: str, count: str, index: str) -> None:
    folder, size, rank = Path(where), int(count), int(index)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    try:
        step, model, carry, batches, compare = cloudpickle.loads((folder / "task").read_bytes())
        case = Case(step, model, carry, "eager")
        trials = [(case, batch) for batch in batches]
        trials += [(part, given) for x in batches for _, part, given in case.each_part(x)]
        expected = [_alone(*trial) if compare else None for trial in trials]
        timeout = datetime.timedelta(seconds=_TIMEOUT)
        dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, size, rank)
        for trial, gradient in zip(trials, expected, strict=True):
            _together(*trial, gradient, rank, size)
    except Exception as error:
        if not isinstance(error, Broken):
            error = RankError(f"On rank {rank}: {traceback.format_exc()}")
        (folder / f"{rank}.error").write_bytes(cloudpickle.dumps(error))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _alone(case: Case, batch: Batch) -> Any:
    """The gradient that the ranks must come to, if one process can tell it."""
    if case.parts or differ(leaves("", case.seen_by(Optimize, batch)), leaves("", batch)):
        return None
    grads, state = case.unsplit_grads(AddNoise), case.init(case.calm(batch_norm=False))
    whole = grads(state, own(batch))
    exempt = _exemption(state, whole) or is_random(grads, state, batch)
    return None if exempt else _gradient(whole)


def _together(case: Case, batch: Batch, expected: Any, rank: int, size: int) -> None:
    count = count_examples(batch)
    part = split_at(batch, [count * (r + 1) // (size + 1) for r in range(size - 1)]).parts[rank]
    part = batch if case.carry is not None else part
    if expected is not None:
        found = case.unsplit_grads(AddNoise)(case.init(case.calm(batch_norm=False)), own(part))
        tolerance, scale = 10 * case.tolerance(autocast=False), max(largest(expected), 1e-3)
        if changed := differ(_gradient(found), expected, tolerance, scale):
            raise Broken(
                f"on {size} ranks, {changed}", "A wrap inside the reduction is not linear."
            )
    # BatchNorm may refuse a part of one example.
    state, _ = case.update(case.plain, case.init(case.model), batch if expected is None else part)
    try:
        check_replicas(state)
    except RankError as error:
        raise Broken("the ranks' states differ after a step", str(error)) from None
