"""`explain`: why a step is skipped."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import attrs
import torch
from torch import Tensor, UntypedStorage, nn

from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.combinators.grads.grad import Grad
from stepfn.combinators.grads.privacy import ClipPerExample
from stepfn.combinators.steps.optimize import Optimize
from stepfn.combinators.steps.repeat import each_step
from stepfn.combinators.steps.sequence import Sequence
from stepfn.combinators.steps.vmap import Vmap
from stepfn.compat import devices, torch_private
from stepfn.compiler.compile import Compiled
from stepfn.core import Batch, GradFn, Grads, Metrics, Step, TrainState
from stepfn.core.batch import map_batch, unmark
from stepfn.core.layer import find, rebuilt, sketch, stack_traits
from stepfn.core.loss import Loss, Terms
from stepfn.core.state import check_state
from stepfn.errors import CompositionError
from stepfn.metrics.merge import values_of
from stepfn.metrics.steps import innermost, of_part, prefixes
from stepfn.tensors import pytree
from stepfn.tensors.sharding import local_tensor


@attrs.frozen(repr=False)
class Explanation:
    """`cause` is `"input"`, `"state"`, `"forward"`, `"backward"`, `"loss_scale"`, `"spike"`,
    `"predicate"`, `"empty"`, `"elsewhere"`, or `None` if nothing is wrong. It prints as a sentence.

    `module` is a name from `named_modules()`, and `None` for the loss function's own code. `part`
    is that of a `sequence`.
    """

    cause: str | None
    message: str
    microbatch: int | None = None
    module: str | None = None
    part: str | None = None

    def __repr__(self) -> str:
        return self.message


def explain(step: Step, state: TrainState, batch: Batch) -> Explanation:
    """Replay a step, uncompiled, and find where its first NaN or infinity arises.

    It is like `torch.autograd.detect_anomaly` for one step, and covers the forward pass too. The
    result prints as a sentence, and has the fields `cause`, `microbatch`, `module` and `part`. With
    several ranks, all call this.

    Args:
        step: The step that was skipped.
        state: The state that it was given, which is not consumed.
        batch: The batch that it was given.

    Examples:
        >>> step = sf.make_step(lambda w, x: (w * x).sqrt().mean(), optim.sgd())
        >>> sf.explain(step, step.init(torch.ones(())), torch.zeros(1)).cause
        'backward'
    """
    if not trains_one_model(step):
        raise CompositionError(
            f"explain() takes a training step for one model, but got {sketch(step)}.\nFor a stack, "
            "use unstack(state)."
        )
    check_state(state)
    state, batch = state._fetched(), map_batch(batch, devices.fetch)
    found: list[Explanation] = []

    def watching(layer: Any) -> Any:
        if isinstance(layer, Grad):
            return Watched(layer, found)
        if isinstance(layer, CachedGrad) and stack_traits(step).ranks() is None:
            return rebuilt(layer.uncached, watching)
        if isinstance(layer, Sequence):
            return Sequence({name: _in_part(name, part) for name, part in layer.parts.items()})
        if isinstance(layer, ClipPerExample):
            return attrs.evolve(layer, vectorize=False)
        return layer.inner if isinstance(layer, Compiled) else layer

    for own in map(values_of, each_step(step, *rebuilt(step, watching)(state, batch))):
        for prefix in innermost(prefixes(own)):
            if why := _without_a_pass(of_part(own, prefix)):
                found.append(_about(prefix[:-1], why))
    compiled = isinstance(step, Compiled) and step.backend != "eager"
    caveat = " Compiled code may round differently, and get other random numbers." * compiled
    sound = Explanation(None, f"All is finite, and the step is not skipped.{caveat}")
    return found[0] if found else sound


def _in_part(name: str, step: Step) -> Step:
    def labelled(layer: Any) -> Any:
        if not isinstance(layer, Watched):
            return layer
        return attrs.evolve(layer, part=f"{name}/{layer.part}" if layer.part else name)

    return cast(Step, rebuilt(step, labelled))


def _about(part: str | None, why: Explanation) -> Explanation:
    return attrs.evolve(why, part=part, message=f"{part}: {why.message}") if part else why


def trains_one_model(step: object) -> bool:
    return find(step, Optimize) is not None and find(step, Vmap) is None


# Where each value that is not finite comes from, followed kernel by kernel. Such values are often
# harmless: masks hold -inf, and missing labels NaN. So only one that reaches the loss or the
# gradient is to blame.


class Source(NamedTuple):
    kind: str  # "input", "state", "constant", "forward" or "backward"
    level: int  # of `badness`
    name: str | None  # of the leaf or the module
    place: str

    def rank(self) -> tuple[bool, int, bool]:
        return self.kind != "constant", self.level, self.kind in ("forward", "backward")


def badness(tree: Any) -> int:
    """2 for NaN or infinity, 1 for nothing worse than -inf, and else 0."""
    tensors = [local_tensor(x).detach().to_dense() for x in pytree.tensors(tree)]
    spoilt = [x[~x.isfinite()] for x in tensors if x.is_floating_point() and not x.is_meta]
    return max((int(len(x) > 0) + int((x != -torch.inf).any()) for x in spoilt), default=0)


class ValueTracker:
    """`place()` gives the name and a description of the module that is running."""

    def __init__(self, place: Callable[[], tuple[str | None, str]]) -> None:
        self._place = place
        self._sources: WeakKeyDictionary[UntypedStorage, Source] = WeakKeyDictionary()

    def given(self, kind: str, root: str, tree: Any) -> None:
        for path, leaf in pytree.walk(tree):
            if level := badness(leaf):
                name = pytree.describe(root, path)
                for memory in _memories(leaf):
                    self._sources.setdefault(memory, Source(kind, level, name, name))

    def source(self, tree: Any) -> Source | None:
        found = [
            self._sources[memory]
            for tensor in pytree.tensors(tree)
            for memory in _memories(tensor)
            if memory in self._sources and badness(tensor)
        ]
        return max(found, key=Source.rank, default=None)

    def note(self, operator: Any, arguments: Any, result: Any) -> None:
        name = str(operator)
        if not name.startswith("aten.") or "empty" in name or "resize" in name:
            return  # Their results may not be written yet.
        if operator.is_view and "lift" not in name:
            return
        for tensor in pytree.tensors(result):
            if level := badness(tensor):
                source = self._source_of(name, arguments, level)
                self._sources.update(dict.fromkeys(_memories(tensor), source))

    def _source_of(self, operator: str, arguments: Any, level: int) -> Source:
        kind = "forward" if torch_private.backward_pass_id() < 0 else "backward"
        if (source := self.source(arguments)) is None:
            numbers = [x for x in pytree.leaves(arguments) if isinstance(x, float)]
            written = "lift" in operator or not all(map(math.isfinite, numbers))
            return Source("constant" if written else kind, level, *self._place())
        is_mask = source.kind == "constant" or "softmax" in operator or "attention" in operator
        if level > source.level and is_mask:
            return Source(kind, level, *self._place())
        return source


def _memories(tree: Any) -> list[UntypedStorage]:
    tensors = [local_tensor(x) for x in pytree.tensors(tree)]
    return [x.untyped_storage() for x in tensors if x.layout == torch.strided]


class ModuleTracker:
    """Follows one pass through a model: which module runs, forward and backward."""

    def __init__(self) -> None:
        self.backward: Explanation | None = None  # for the first gradient that is not finite
        self._running: list[tuple[str, nn.Module]] = []
        self._nodes: set[Any] = set()

    def watching(self, grad: Grad) -> Grad:
        def watched(model: Any, *rest: Any) -> Any:
            with ExitStack() as hooks:
                for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
                    enter = partial(self._enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
                result = grad.loss_fn(model, *rest)
            if isinstance(result, Terms):
                self._claim([term.total for term in result.terms.values()])
            else:
                self._claim(result.total if isinstance(result, Loss) else result)
            return result

        return attrs.evolve(grad, loss_fn=watched)

    def _enter(self, name: str, module: nn.Module, *inputs: Any) -> None:
        self._claim(inputs)
        self._running.append((name, module))

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._claim(output)
        self._running.pop()

    def place(self) -> tuple[str | None, str]:
        if not self._running:
            return None, "the loss function's own code"
        name, module = self._running[-1]
        return name, f"{repr(name) if name else 'the model itself'} ({type(module).__name__})"

    def _claim(self, tree: Any) -> None:
        """Autograd nodes behind these tensors that have no owner are the running module's."""
        waiting = [tensor.grad_fn for tensor in pytree.tensors(tree)]
        for node in waiting:
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                node.register_hook(partial(self._passed, node.name(), *self.place()))
                waiting += [parent for parent, _ in node.next_functions]

    def _passed(
        self, node: str, name: str | None, place: str, made: tuple[Tensor, ...], _: Any
    ) -> None:
        if self.backward is None and badness(made):
            what = f"the first value that is not finite arose in the backward pass of {place}"
            self.backward = Explanation("backward", f"{what}, in {node}", module=name)


@attrs.frozen
class Watched(GradFn):
    inner: Grad
    found: list[Explanation]
    part: str | None = None

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        tracker = ModuleTracker()
        lineage = ValueTracker(tracker.place)
        lineage.given("input", "batch", unmark(batch))
        lineage.given("state", "state.buffers", state.buffers)
        lineage.given("state", "state.carry", state.carry)
        lineage.given("state", "state.params", state.params)
        watched = tracker.watching(self.inner)
        with torch_private.watching_operators(lineage.note):
            grads = watched(state, batch)
        finite = grads._raw is None or all(x.isfinite().all() for x in grads._raw.buffers)
        bad = not grads.total.isfinite() or tracker.backward is not None or not finite
        if grads.weight and bad and not self.found:
            why = _cause(tracker, lineage, grads)
            if why.cause == "backward" and grads.total.isfinite():
                why = self._blame_loss_scale(why, state, batch)
            position = state._scope.position
            tags = [x for x in position.tags if isinstance(x, int)]  # a user's split, by `fold_in`
            microbatch = [*position.microbatch, *tags, 0][0]
            message = f"In microbatch {microbatch}, {why.message}."
            why = attrs.evolve(why, message=message, microbatch=microbatch)
            self.found.append(_about(self.part, why))
        return grads

    def _blame_loss_scale(self, why: Explanation, state: TrainState, batch: Batch) -> Explanation:
        """If the backward pass is finite with a scale of one."""
        if (scaler := state.scaler) is None or not scaler.scale > 1:
            return why
        one = attrs.evolve(scaler, scale=torch.ones_like(scaler.scale))
        tracker = ModuleTracker()
        tracker.watching(self.inner)(state._evolve(scaler=one), batch)
        if tracker.backward is not None:
            return why
        message = f"the loss scale of {scaler.scale.item():g} overflowed: {why.message}"
        return Explanation("loss_scale", message, module=why.module)


def _cause(tracker: ModuleTracker, lineage: ValueTracker, grads: Grads) -> Explanation:
    in_loss = not grads.total.isfinite()
    source = lineage.source(grads.total if in_loss else grads._raw and grads._raw.buffers)
    if source is not None and source.kind in ("input", "state"):
        what = f"the {source.kind} held a value that is not finite: {source.name}"
        return Explanation(source.kind, what)
    if not in_loss:
        return tracker.backward or Explanation("backward", "the gradient is not finite")
    if source is not None and source.kind == "backward" and tracker.backward:
        return tracker.backward  # one inside the loss, as for a gradient penalty
    name, place = tracker.place() if source is None else (source.name, source.place)
    what = f"the first value that is not finite arose in the forward pass of {place}"
    return Explanation("forward", what, module=name)


def _without_a_pass(metrics: Metrics) -> Explanation | None:
    if not metrics["finite"]:
        return Explanation(
            "elsewhere",
            "Each pass here is finite, but the step's loss or gradient norm is not. The value "
            "arose in a wrap, on another rank, in an earlier call, or in the norm itself.",
        )
    if metrics.get("spike", False):
        figures = f"loss {metrics['loss'].item():.4g}, grad_norm {metrics['grad_norm'].item():.4g}"
        return Explanation("spike", f"skip_spikes() found a spike: {figures}.")
    if metrics["skipped"] and metrics["weight"]:
        return Explanation("predicate", "The predicate of skip_if() is true.")
    if metrics["skipped"]:
        return Explanation("empty", "The batch has a weight of zero.")
    return None
