"""The step under test, and the variations of it that the laws need."""

import copy
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import attrs
import torch
from torch import nn

from stepfn.combinators.grads.accumulate import Accumulate, TrimPadding
from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.combinators.grads.grad import Grad
from stepfn.combinators.grads.precision import POLICIES, Precision
from stepfn.combinators.grads.privacy import ClipPerExample
from stepfn.combinators.steps.accumulate_calls import AccumulateCalls
from stepfn.combinators.steps.optimize import Optimize, optimize
from stepfn.combinators.steps.repeat import Every
from stepfn.combinators.steps.sequence import Sequence
from stepfn.combinators.steps.skips import SkipNonfinite, skip_nonfinite
from stepfn.combinators.wrap import wrap
from stepfn.compat import torch_private
from stepfn.compiler.compile import Compiled, compile
from stepfn.core import Batch, GradFn, Metrics, Step, TrainState
from stepfn.core.focus import Focus
from stepfn.core.layer import (
    Layer,
    children,
    inner_of,
    is_users,
    layers,
    rebuilt,
    sketch,
    stack_traits,
    with_children,
    wrt_of,
)
from stepfn.debug import trains_one_model
from stepfn.errors import CompositionError, StateError, StepfnWarning
from stepfn.execution.staged import varied
from stepfn.model.structure import copy_module
from stepfn.optim import sgd
from stepfn.tensors import prng, pytree
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree
from stepfn.testing._compare import Broken, Exempt, rounding
from stepfn.trial.compare import Attempt, Verdict, compare
from stepfn.trial.sandbox import Sandbox
from stepfn.trial.summary import Summary

T = TypeVar("T")
Change = Callable[[str, Step, bool], Step]

LOSSES = Grad, CachedGrad


class Case:
    def __init__(self, step: Any, model: Any, carry: Tree, backend: str) -> None:
        if isinstance(step, GradFn):
            step = skip_nonfinite(optimize(step, sgd(0.01)))
        if not trains_one_model(step):
            raise CompositionError(
                "The laws are checked on a training step for one model, but got "
                f"{sketch(step)}.\nPass the step that optimize() or "
                "make_step() gives, with its combinators."
            )
        self.plain: Step = rebuilt(step, without(Compiled))
        self.model, self.carry, self.backend = model, carry, backend
        self.step = self.compiled(self.plain)
        self.first = self.init(model)
        # Where the backend wants it. References run on the model's own device.
        self.start = self.step.placed(self.first)
        self.calls = calls_for_all(step)
        self.traits = stack_traits(step)
        # Of a step that is made of steps, the laws about one loss are tried on each part.
        parts = isolated(self.plain) if self.traits.composite else {}
        self.parts = {name: Case(part, model, carry, backend) for name, part in parts.items()}
        self.seed = 0  # of the calm states
        self.dtypes = set(self.first._skeleton.layout.dtypes)
        self._made: dict[str, Any] = {}

    def compiled(self, step: Step, donate: bool = False) -> Compiled:
        return cast(Compiled, compile(step, self.backend, donate, verify=False))

    def unsplit_grads(self, *dropped: type) -> GradFn:
        """The gradient function in one piece, without combinators of these classes."""
        return cast(GradFn, rebuilt(rebuilt(self.plain.grads, without(*dropped)), unsplit))

    def once(self, key: str, make: Callable[[], T]) -> T:
        """What is made once for all batches, so that it compiles once."""
        if key not in self._made:
            self._made[key] = make()
        return cast(T, self._made[key])

    def init(self, model: Any, seed: int = 0) -> TrainState:
        with warnings.catch_warnings():
            if model is not self.model:
                warnings.simplefilter("ignore", StepfnWarning)  # of the eval mode that `calm` sets
            return self.plain.init(model, seed, self.carry)._fetched()

    def update(self, step: Step, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """As many calls as make one update, each with a copy of the batch."""
        for _ in range(self.calls):
            state, metrics = step(state, own(batch))
        return state, metrics

    def warm(self, batch: Batch) -> TrainState:
        """A state with one update behind it, so that its moments are not zero."""
        return self.update(self.step, self.start.clone(), batch)[0]

    def seen_by(self, cls: Any, batch: Batch) -> Batch:
        """The batch as users' layers hand it to `Optimize`, or in one piece to the `LOSSES`."""
        seen = []

        def note(inner: Any, state: TrainState, given: Batch) -> Any:
            seen.append(given)
            return inner(state, given)

        def change(layer: Any) -> Any:
            if not isinstance(layer, cls):
                return without(ClipPerExample)(unsplit(layer))
            if cls is LOSSES:
                return wrap(layer, note)
            return attrs.evolve(layer, inner=wrap(layer.inner, note))

        if not any(map(is_users, layers(self.plain))):
            return batch
        rebuilt(self.plain, change)(self.first.clone(), own(batch))
        return seen[0] if seen else None

    def each_part(self, batch: Batch) -> list[tuple[str, "Case", Batch]]:
        if not self.parts:
            return []
        seen = batches_of_parts(self.plain, self.first.clone(), own(batch))
        return [(name, part, seen.get(name)) for name, part in self.parts.items()]

    def trained(self, params: Tree) -> Tree:
        """Of a tree like the parameters, the part that the gradient has."""
        if (wrt := wrt_of(self.plain.grads)) is None:
            return params
        named = by_name(params)
        return {name: named[name] for name in Focus(self.first, wrt).state._skeleton.layout.names}

    def learn_dtypes(self, batch: Batch) -> None:
        """A model may compute in a narrower dtype than its parameters have."""
        if self.parts:
            for _, part, own_batch in self.each_part(batch):
                part.learn_dtypes(own_batch)
                self.dtypes |= part.dtypes
            return

        def note(operator: Any, arguments: Any, result: Any) -> None:
            tensors = pytree.tensors(result)
            self.dtypes.update(x.dtype for x in tensors if x.is_floating_point() and x.numel() > 1)

        grads, given = self.unsplit_grads(), own(self.seen_by(Optimize, batch))
        with torch_private.watching_operators(note):
            attempt(grads, self.first.clone(), given)

    def tolerance(self, autocast: bool = True) -> float:
        return rounding(*self._dtypes(autocast))

    def _dtypes(self, autocast: bool) -> set[torch.dtype]:
        low = [POLICIES[x.policy] for x in layers(self.plain) if isinstance(x, Precision)]
        return {*self.dtypes, *[x for x in low if x is not None and autocast]}

    def trial(
        self,
        state: TrainState,
        results: tuple[T, T],
        ways: tuple[Callable[[TrainState], T], Callable[[TrainState], T]],
        summarise: Callable[[TrainState, T], Summary],
        autocast: bool = True,
    ) -> Verdict:
        """The comparison that a step makes of its own shortcuts. The plain way comes first.

        `results` are what the two have given from this state.
        """
        sandbox = Sandbox()
        sandbox.dtypes, sandbox.may_use_tf32 = self._dtypes(autocast), True

        def run(index: int, attempt: Attempt) -> Summary:
            if not attempt.number:
                return summarise(state, results[index])
            given = varied(state, attempt._replace(seed=0))
            return summarise(given, ways[index](given))

        return compare(partial(run, 0), partial(run, 1), sandbox, state.device, reseed=False)

    @property
    def exactness(self) -> float:
        """For two runs of one computation. Kernels on a GPU add in any order."""
        return 0.0 if self.first.device.type == "cpu" else self.tolerance()

    def calm(self, batch_norm: bool) -> Any:
        """A copy of the model without dropout, and with or without statistics of the batch."""
        if not isinstance(self.model, nn.Module):
            return pytree.map_tensors(lambda leaf: leaf.detach().clone(), self.model)
        model = copy_module(torch_private.uncompiled(self.model), [])
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # which has no backward pass in eval mode on a GPU
                module.dropout = 0.0
            elif not (batch_norm and torch_private.mixes_examples(module)):
                module.training = False
        return model

    def calm_state(self, batch_norm: bool) -> TrainState:
        state = self.once(f"calm {batch_norm}", lambda: self.init(self.calm(batch_norm)))
        return state.replace(rng=prng.initial(self.seed))


Law = Callable[[Case, Batch], None]


def for_each_part(law: Law) -> Law:
    """A law that is left out for one part is still tried on the others."""

    def checked(case: Case, batch: Batch) -> None:
        if not case.parts:
            return law(case, batch)
        left_out: list[Exempt] = []
        for name, part, own_batch in case.each_part(batch):
            where = f"in the part {name!r}, " if name else ""
            try:
                law(part, own_batch)
            except Broken as broken:
                raise Broken(where + broken.args[0], broken.args[1]) from None
            except Exempt as exempt:
                left_out.append(type(exempt)(f"{where}{exempt}"))
            except (KeyError, StateError) as error:
                left_out.append(Exempt(f"{where}it cannot run alone ({error})"))
        if left_out:
            raise left_out[0]

    return checked


def own(batch: Batch) -> Batch:
    try:
        return copy.deepcopy(batch)
    except (RuntimeError, TypeError):  # such as for a tensor in the middle of a graph
        return pytree.map_tensors(lambda leaf: leaf.detach().clone(), batch)


def attempt(work: Callable[..., T], *args: Any) -> T | None:
    """For input that a user's wrap or loss need not expect, such as `None` or a NaN."""
    try:
        return work(*args)
    except Exception:
        return None


def without(*classes: type) -> Callable[[Layer[Any]], Any]:
    return lambda layer: inner_of(layer) if isinstance(layer, classes) else layer


def unsplit(layer: Any) -> Any:
    """In one microbatch and without autocast, whose rounding would hide a fault."""
    if isinstance(layer, TrimPadding):
        return Accumulate(layer.inner)
    if isinstance(layer, Accumulate | CachedGrad):
        return attrs.evolve(layer, microbatches=1)
    return attrs.evolve(layer, policy="fp32") if isinstance(layer, Precision) else layer


# Taking a step that is made of steps apart, for the laws about one loss or one update


def isolated(step: Step) -> dict[str, Step]:
    """By its name, each part as a step that makes one update a call, with the guard around it."""
    found = {}

    def note(name: str, part: Step, guarded: bool) -> Step:
        found[name] = skip_nonfinite(part) if guarded else part
        return part

    with_parts(step, note)
    return found


def batches_of_parts(step: Step, state: TrainState, batch: Batch) -> dict[str, Batch]:
    """The first batch that each part gets."""
    seen: dict[str, Batch] = {}

    def noting(name: str, part: Step, guarded: bool) -> Step:
        def note(inner: Step, state: TrainState, given: Batch) -> tuple[TrainState, Metrics]:
            seen.setdefault(name, given)
            return inner(state, given)

        return wrap(part, note)

    def always(layer: Any) -> Any:
        return attrs.evolve(layer, n=1) if isinstance(layer, Every) else layer

    rebuilt(with_parts(step, noting), always)(state, batch)
    return seen


def with_parts(step: Step, change: Change, name: str = "", guarded: bool = False) -> Step:
    """The step with `change(name, part, guarded)` in place of each of its simple steps."""
    if not stack_traits(step).composite:
        return change(name, step, guarded)
    guarded = guarded or isinstance(step, SkipNonfinite)
    changed = {}
    for key, child in children(step).items():
        path = f"{name}/{key}".lstrip("/") if isinstance(step, Sequence) else name
        changed[key] = with_parts(cast(Step, child), change, path, guarded)
    return cast(Step, with_children(step, changed))


def calls_for_all(step: Layer[Any]) -> int:
    """How many calls it takes until each part has made an update."""
    inside = math.lcm(*map(calls_for_all, children(step).values()))
    if isinstance(step, Every):
        return step.n * inside
    return step.calls * inside if isinstance(step, AccumulateCalls) else inside
