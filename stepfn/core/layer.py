"""The two kinds of layer, `GradFn` and `Step`, and the stacks that they make."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar, cast

import attrs
import torch

from stepfn.compat import records
from stepfn.core import calling
from stepfn.core.batch import Batch
from stepfn.core.calling import Body, call_layer
from stepfn.core.focus import Focus
from stepfn.core.grads import Grads
from stepfn.core.interrupts import shielded
from stepfn.core.ordering import Level, Rules, Traits, check_order, fold
from stepfn.core.scope import Call
from stepfn.core.split import count_all_examples
from stepfn.core.state import Start, TrainState, new_state
from stepfn.errors import CompositionError
from stepfn.metrics.rules import Metrics
from stepfn.printing import field_arguments, fields_of, name_of
from stepfn.tensors.pytree import Tree

Returned = TypeVar("Returned")
L = TypeVar("L")

AT_INIT = {"at_init": True}  # the metadata of a field whose function only `init` calls
_WIDTH = 88


class Layer(Generic[Returned]):
    """One combinator: a frozen attrs class around the layer in its `inner` field.

    Ours declare their `_rules` and `_traits`. A class without rules is a user's, of which nothing
    is assumed. Users choose their own attribute names, so all else here is a function.
    """

    _rules: ClassVar[Rules | None] = None
    _body: ClassVar[Any]  # `__call__` as it was written

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("__repr__", "__eq__", "__hash__"):  # attrs leaves a class's own ones alone
            setattr(cls, name, getattr(cls, name))
        records.make_traceable(cls.__init__)  # A user's layer may put one together in each call.
        body = cls.__call__  # which may be a mixin's. attrs makes each class twice.
        if body is not Layer.__call__ and not hasattr(body, "is_entry_point"):
            cls._body = body
            cls.__call__ = _entry_point(body, _is_users(cls._rules))  # type: ignore[method-assign]

    def __attrs_post_init__(self) -> None:
        check_layer(self)

    def init(
        self, model: Any, seed: int | None = None, carry: Tree = None, *, share_frozen: bool = False
    ) -> TrainState:
        """The first state, with copies of the model's tensors, on their device.

        Args:
            model: An `nn.Module`, or a pytree of floating-point tensors. Training never changes it.
            seed: For all random numbers inside steps, such as dropout's. By default one is drawn
                from torch's global generator, so that `torch.manual_seed` decides.
            carry: The first value of what the loss hands on as `Loss.carry`.
            share_frozen: Use the model's frozen parameters, and no copy. Do not write to them then.

        Raises:
            ModelError: For a model that cannot be trained, with the remedy.

        Examples:
            >>> sf.make_step(lambda model, x: model(x).sum(), optim.sgd()).init(nn.Linear(2, 1))
            TrainState(Linear, params=3 in 2 tensors, steps=0, updates=0, skipped=0)
        """
        with torch.inference_mode(False):
            return set_up(self, first_state(self, Start(model, seed, carry, share_frozen)))

    def init_slots(self, state: TrainState) -> TrainState:
        """The first state with this layer's own slots added, by `state.with_extra`.

        `init` calls it once, after those of the layers inside.
        """
        return state

    def __call__(self, state: TrainState, batch: Batch) -> Returned:
        raise CompositionError(
            f"{type(self).__name__} has no __call__.\nDefine __call__(self, state, batch)."
        )

    def __repr__(self) -> str:
        return _print(self, indent=0)

    @property
    def _traits(self) -> Traits:
        if not is_users(self):
            return Traits()
        is_step = isinstance(self, Step)
        return Traits(
            reads_grads=True, reads_params=True, merges=not is_step, runs_user_step=is_step
        )

    @property
    def _wrt(self) -> tuple[str, ...] | None:
        """If this layer is to see only some parameters as trained, the patterns for them."""
        return None

    def _first_state(self, start: Start) -> TrainState:
        """The state before any layer has added to it."""
        if (inner := inner_of(self)) is None:
            return new_state(start)
        return first_state(inner, start)

    def _set_up(self, state: TrainState) -> TrainState:
        """With what this layer and those inside keep in the state."""
        if (inner := inner_of(self)) is not None:
            state = set_up(inner, state)
        return _add_users_slots(self, state) if is_users(self) else self.init_slots(state)

    def _children(self) -> dict[str, Any]:
        return {"inner": self.inner} if hasattr(self, "inner") else {}

    def _with_children(self, children: dict[str, Any]) -> Any:
        if attrs.has(type(self)):
            return attrs.evolve(cast(Any, self), **children)
        twin = copy.copy(self)
        object.__setattr__(twin, "inner", children["inner"])
        return twin

    def _author(self, method: str) -> str:
        """How an error names the user's code behind a method."""
        return f"{type(self).__name__}.{method}()"


class GradFn(Layer[Grads]):
    """A pure function `(state, batch) -> Grads`. `grad` makes the first.

    A frozen attrs subclass with an `inner` field and a `__call__` is a combinator of your own. It
    may add slots to the state in `init_slots`.

    Examples:
        >>> import attrs
        >>> @attrs.frozen
        ... class Ascend(sf.GradFn):
        ...     inner: sf.GradFn
        ...     def __call__(self, state, batch):
        ...         grads = self.inner(state, batch)
        ...         return grads.replace(sums=-grads.sums)
        >>> grads = Ascend(sf.grad(torch.mul))
        >>> grads(grads.init(torch.zeros(())), torch.tensor(3.0)).mean()
        tensor(-3.)
    """

    @property
    def _wrt(self) -> tuple[str, ...] | None:
        return getattr(getattr(self, "inner", None), "_wrt", None)


class Step(Layer[tuple[TrainState, Metrics]]):
    """A pure function `(state, batch) -> (state, metrics)`. `optimize` makes the first.

    A frozen attrs subclass with an `inner` field and a `__call__` is a combinator of your own. It
    may add slots to the state in `init_slots`.

    Examples:
        >>> import attrs
        >>> @attrs.frozen
        ... class Twice(sf.Step):
        ...     inner: sf.Step
        ...     def __call__(self, state, batch):
        ...         return self.inner(self.inner(state, batch)[0], batch)
        >>> step = Twice(sf.optimize(sf.grad(torch.mul), optim.sgd(1.0)))
        >>> step
        Twice(optimize(grad(mul), sgd(1.0)))
        >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
        tensor(-6.)
    """

    @property
    def grads(self) -> GradFn:
        """The gradient function inside this step, as `eval_step` takes it."""
        if not isinstance(found := next(filter(_is_not_one_step, chain(self))), GradFn):
            raise CompositionError(
                "This step has a gradient function for each part of its sequence().\nUse those of "
                "the parts: sequence(name=eval_step(part.grads), ...)."
            )
        return found


def _is_not_one_step(layer: Layer[Any]) -> bool:
    return isinstance(layer, GradFn) or inner_of(layer) is None


def first_state(layer: Layer[Any], start: Start) -> TrainState:
    return layer._first_state(start)


def set_up(layer: Layer[Any], state: TrainState) -> TrainState:
    if layer._wrt is None or layer._wrt == state._skeleton.wrt:
        return layer._set_up(state)._in(state._scope)
    focus = Focus(state, layer._wrt)
    return focus.whole_state(set_up(layer, focus.state))


def _add_users_slots(layer: Layer[Any], state: TrainState) -> TrainState:
    check_layer(layer)  # which only attrs has done already
    who = layer._author("init_slots")
    new = calling.add_slots(layer.init_slots, state, who)
    if layer._rules is None:  # A wrap's `init` may set another layer's slot.
        calling.check_slots_are_new(new, state, who)
    return new


def _entry_point(body: Body, by_user: bool) -> Any:
    def checked(layer: Layer[Any], state: TrainState, batch: Batch) -> Any:
        result, calls = calling.run_user_code(body, layer, state, batch, layer.init_slots)
        who = layer._author("__call__")
        if isinstance(layer, Step):
            return calling.accept_step(result, state, calls, who)
        if len(calls) > 1:
            _check_accumulation(calls, batch, who)
        return calling.accept_grads(result, who)

    run = checked if by_user else body

    @functools.wraps(body)
    def __call__(self: Layer[Any], state: TrainState, batch: Batch) -> Any:
        return shielded(call_layer, run, self, self._wrt, state, batch)

    return entry_point(__call__)


def entry_point(method: L) -> L:
    """Mark a `__call__` that goes through `call_layer` itself."""
    vars(method)["is_entry_point"] = True
    return method


# Looking into a stack


def inner_of(layer: object) -> Layer[Any] | None:
    inner = getattr(layer, "inner", None)
    return inner if isinstance(inner, Layer) else None


def children(layer: Layer[Any]) -> dict[str, Layer[Any]]:
    return {name: child for name, child in layer._children().items() if isinstance(child, Layer)}


def chain(stack: object) -> Iterator[Layer[Any]]:
    """From the outside in, as far as each has one layer inside."""
    while isinstance(stack, Layer):
        yield stack
        stack = inner_of(stack)


def layers(stack: object) -> Iterator[Layer[Any]]:
    """From the outside in, and part by part."""
    if isinstance(stack, Layer):
        yield stack
        for child in children(stack).values():
            yield from layers(child)


def find(stack: object, cls: type[L]) -> L | None:
    """The outermost layer of that class."""
    return next((layer for layer in layers(stack) if isinstance(layer, cls)), None)


def rebuilt(stack: Any, change: Callable[[Any], Any]) -> Any:
    """The stack with `change(layer)` in place of each layer, from the inside out."""
    old = children(stack)
    new = {name: rebuilt(child, change) for name, child in old.items()}
    return change(stack if new == old else with_children(stack, new))


def with_children(layer: Layer[Any], new: Mapping[str, Layer[Any]]) -> Any:
    return layer._with_children(dict(new))


def is_users(layer: Layer[Any]) -> bool:
    return _is_users(layer._rules)


def _is_users(rules: Rules | None) -> bool:
    return rules is None or rules.by_user


def rules_of(layer: Layer[Any]) -> Rules:
    return layer._rules or Rules(type(layer).__name__)


def wrt_of(layer: object) -> tuple[str, ...] | None:
    return getattr(layer, "_wrt", None)


def traits_of(*some: Layer[Any]) -> Traits:
    return fold(layer._traits for layer in some)


def stack_traits(stack: object) -> Traits:
    return traits_of(*layers(stack))


# The default of a field with the traits of the layers inside, so that no call has to look for them.
TRAITS_INSIDE = attrs.Factory(lambda self: stack_traits(self.inner), takes_self=True)


def user_code(layer: Layer[Any]) -> list[Any]:
    """The user's own functions and objects that a call of this layer runs."""
    code: list[Any] = [layer._body] if is_users(layer) else []
    for field in fields_of(layer):
        value = getattr(layer, field.name)
        if hasattr(value, "user_code"):
            code += value.user_code()
        elif callable(value) and not isinstance(value, Layer) and field.metadata != AT_INIT:
            code.append(value)
    return code


# Checking and printing


def check_layer(layer: Layer[Any]) -> None:
    """Refuse a layer that is around the wrong thing. Every order rule is checked here."""
    rules = rules_of(layer)
    if is_users(layer) and not hasattr(layer, "inner"):
        raise CompositionError(
            f"{rules.name} has no field named inner.\nKeep the step or the gradient function that "
            "it wraps in one."
        )
    for child in layer._children().values():
        if isinstance(layer, GradFn) or rules.instead is not None:
            require_grad_fn(child, rules)
        else:
            _require_step(child, rules.name)
        inside = [(type(x), rules_of(x)) for x in layers(child)]
        check_order(type(layer), rules, inside, [type(x) for x in chain(child)])


def _check_accumulation(calls: list[Call], batch: Batch, who: str) -> None:
    """A user's layer has no level. One that is seen to split its batch is held to the same order.

    Around a reduction it is only slower than inside, so that is allowed.
    """
    inside = [rules_of(x) for call in calls for x in layers(call.layer)]
    whole = [rules.name for rules in inside if rules.level in (Level.COUPLED, Level.TOTALS)]
    if not whole:
        return
    parts = [count_all_examples(call.batch) for call in calls]
    if max(parts) < sum(parts) == count_all_examples(batch):
        raise CompositionError(
            f"{who} runs {whole[0]}() on each part of the batch, but that must see all of it at "
            f"once.\nSplit the batch inside {whole[0]}()."
        )


def require_grad_fn(inner: object, rules: Rules) -> None:
    name = rules.name
    if isinstance(inner, Step):
        fix = rules.instead or f"Move it inside: optimize({name}(grads, ...), optimizer)."
        raise CompositionError(
            f"{name}() wraps a gradient function, but got a step ({sketch(inner)}).\n{fix}"
        )
    if not isinstance(inner, GradFn):
        raise CompositionError(
            f"{name}() wraps a gradient function, but got {name_of(inner)}.\n"
            f"Make one from your loss first: {name}(grad(loss_fn), ...)."
        )


def _require_step(inner: object, name: str) -> None:
    if not isinstance(inner, Step):
        got = f"a gradient function ({sketch(inner)})" if isinstance(inner, GradFn) else None
        raise CompositionError(
            f"{name}() wraps a step, but got {got or name_of(inner)}.\nMove it outside optimize(): "
            f"{name}(optimize({'grads' if got else 'grad(loss_fn)'}, optimizer))."
        )


def sketch(value: object) -> str:
    """What an error calls something that should have been a certain kind of layer."""
    return f"{rules_of(value).name if isinstance(value, Layer) else name_of(value)}(...)"


def _print(layer: Layer[Any], indent: int | None) -> str:
    """The call that builds a stack: on one line if it fits, or if `indent` is `None`."""
    name, inside = rules_of(layer).name, children(layer)
    labels = {key: "" if inner_of(layer) else f"{key}=" for key in inside}
    arguments = field_arguments(layer, skip="inner")
    parts = [labels[key] + _print(child, None) for key, child in inside.items()] + arguments
    line = f"{name}({', '.join(parts)})"
    if indent is None or not inside or indent + len(line) <= _WIDTH:
        return line
    parts = [labels[key] + _print(child, indent + 4) for key, child in inside.items()] + arguments
    body = "".join(f"{' ' * (indent + 4)}{part},\n" for part in parts)
    return f"{name}(\n{body}{' ' * indent})"
