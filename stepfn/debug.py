"""`explain`: why a step is skipped."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import attrs
import torch
from torch import Tensor, UntypedStorage, nn

from stepfn.combinators.grads.cached_grad import CachedGrad
from stepfn.combinators.grads.clip_per_example import ClipPerExample
from stepfn.combinators.grads.grad import Grad
from stepfn.combinators.steps.optimize import Optimize
from stepfn.combinators.steps.scan import each_step
from stepfn.combinators.steps.sequence import Sequence
from stepfn.combinators.steps.vmap import Vmap
from stepfn.compat import devices, torch_private
from stepfn.compiler.compile import Compiled
from stepfn.core import Batch, GradFn, Grads, Metrics, Step, TrainState
from stepfn.core.batch import map_batch, unmark
from stepfn.core.layer import find, rebuilt, sketch, stack_traits
from stepfn.core.loss import Loss
from stepfn.core.loss_scale import Scaler
from stepfn.core.state import check_state
from stepfn.core.terms import Terms
from stepfn.errors import CompositionError
from stepfn.metrics.aggregate import values_of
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
                found.append(_about(prefix[:-1] or None, why))
    compiled = isinstance(step, Compiled) and step.backend != "eager"
    caveat = " Compiled code may round differently, and get other random numbers." * compiled
    return (
        found[0]
        if found
        else Explanation(None, f"All is finite, and the step is not skipped.{caveat}")
    )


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


class Origin(NamedTuple):
    module: str | None
    what: str


class ModuleTracker:
    """Follows one pass through a model: which module runs, forward and backward."""

    def __init__(self) -> None:
        self.backward: Origin | None = None  # of the first gradient that is not finite
        self._running: list[tuple[str, nn.Module]] = []
        self._nodes: set[Any] = set()

    def watching(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        def watched(model: Any, *rest: Any) -> Any:
            hooks = []
            for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
                hooks.append(
                    module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
                )
                hooks.append(module.register_forward_hook(self._leave))
            try:
                result = loss_fn(model, *rest)
            finally:
                for hook in hooks:
                    hook.remove()
            totals = (
                [t.total for t in result.terms.values()] if isinstance(result, Terms) else result
            )
            self._claim(result.total if isinstance(result, Loss) else totals)
            return result

        return watched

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
            self.backward = Origin(name, f"{what}, in {node}")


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
        watched = attrs.evolve(self.inner, loss_fn=tracker.watching(self.inner.loss_fn))
        with torch_private.watching_operators(lineage.note):
            grads = watched(state, batch)
        bad = not grads.total.isfinite() or tracker.backward is not None or not _is_finite(grads)
        if grads.weight and bad and not self.found:
            cause, origin = self._cause(tracker, lineage, grads, state, batch)
            position = state._scope.position  # A user's own split numbers its parts by `fold_in`.
            microbatch = (
                *position.microbatch,
                *(x for x in position.tags if isinstance(x, int)),
                0,
            )[0]
            message = f"In microbatch {microbatch}, {origin.what}."
            self.found.append(
                _about(self.part, Explanation(cause, message, microbatch, origin.module))
            )
        return grads

    def _cause(
        self,
        tracker: ModuleTracker,
        lineage: ValueTracker,
        grads: Grads,
        state: TrainState,
        batch: Batch,
    ) -> tuple[str, Origin]:
        in_loss = not grads.total.isfinite()
        source = lineage.source(grads.total if in_loss else grads._raw and grads._raw.buffers)
        if source is not None and source.kind in ("input", "state"):
            what = f"the {source.kind} held a value that is not finite: {source.name}"
            return source.kind, Origin(None, what)
        if in_loss and source is not None and source.kind == "backward" and tracker.backward:
            return "backward", tracker.backward  # one inside the loss, as for a gradient penalty
        if in_loss:
            name, place = tracker.place() if source is None else (source.name, source.place)
            what = f"the first value that is not finite arose in the forward pass of {place}"
            return "forward", Origin(name, what)
        origin = tracker.backward or Origin(None, "the gradient is not finite")
        if (
            state.scaler is not None
            and state.scaler.scale > 1
            and self._is_finite_unscaled(state, batch)
        ):
            scale = state.scaler.scale.item()
            return "loss_scale", origin._replace(
                what=f"the loss scale of {scale:g} overflowed: {origin.what}"
            )
        return "backward", origin

    def _is_finite_unscaled(self, state: TrainState, batch: Batch) -> bool:
        assert state.scaler is not None
        one = Scaler(
            state.scaler.rule,
            torch.ones_like(state.scaler.scale),
            state.scaler.clean_steps,
            state.scaler.budget,
        )
        tracker = ModuleTracker()
        attrs.evolve(self.inner, loss_fn=tracker.watching(self.inner.loss_fn))(
            state._evolve(scaler=one), batch
        )
        return tracker.backward is None


def _is_finite(grads: Grads) -> bool:
    return grads._raw is None or all(buffer.isfinite().all() for buffer in grads._raw.buffers)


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
