"""The two kinds of layer, `GradFn` and `Step`, and the stacks that they make."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

import attrs
import torch

from stepfn.core import user_layer
from stepfn.core.batch import Batch
from stepfn.core.calling import Body, call_layer
from stepfn.core.grads import Grads
from stepfn.core.ordering import Rules, Traits, check_order, fold
from stepfn.core.scope import Scope
from stepfn.core.state import TrainState, new_state
from stepfn.errors import CompositionError
from stepfn.metrics.rules import Metrics
from stepfn.printing import field_arguments, fields_of, name_of
from stepfn.tensors.pytree import Tree

Result = TypeVar("Result")
L = TypeVar("L")

AT_INIT = {"at_init": True}  # the metadata of a field whose function only `init` calls
_WIDTH = 88


class Layer(Generic[Result]):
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
        body = cls.__call__  # which may be a mixin's. attrs makes each class twice.
        if body is not Layer.__call__ and not hasattr(body, "is_entry_point"):
            cls._body = body
            cls.__call__ = _entry_point(body, _is_users(cls._rules))  # type: ignore[method-assign]

    def __attrs_post_init__(self) -> None:
        check_layer(self)

    def init(self, model: Any, seed: int = 0, carry: Tree = None) -> TrainState:
        """A first state, with copies of the tensors of a module or a pytree."""
        stack = list(layers(self))
        with torch.inference_mode(False):
            state = self._first_state(model, seed, carry)
            for layer in reversed(stack):
                if is_users(layer):
                    check_layer(layer)  # which only attrs has done already
                    state = _add_users_slots(layer, state)
                else:
                    state = layer.init_slots(state)
        return state.evolve(scope=Scope())

    def init_slots(self, state: TrainState) -> TrainState:
        """The first state with this layer's own slots added, by `state.with_extra`.

        `init` calls it once, after those of the layers inside.
        """
        return state

    def __call__(self, state: TrainState, batch: Batch) -> Result:
        raise CompositionError(
            f"{type(self).__name__} has no __call__.\nDefine __call__(self, state, batch)."
        )

    def __repr__(self) -> str:
        return _print(self, indent=0)

    @property
    def _traits(self) -> Traits:
        if not is_users(self):
            return Traits()
        return Traits(reads_grads=True, reads_params=True, runs_user_step=isinstance(self, Step))

    def _first_state(self, model: Any, seed: int, carry: Tree) -> TrainState:
        """The state before any layer has added to it."""
        if (inner := inner_of(self)) is None:
            return new_state(model, seed, carry)
        return inner._first_state(model, seed, carry)

    def _author(self, method: str) -> str:
        """How an error names the user's code behind a method."""
        return f"{type(self).__name__}.{method}()"


class GradFn(Layer[Grads]):
    """A pure function `(state, batch) -> Grads`. `grad` makes the first.

    Subclass it to write a combinator of your own, as for `Step`.
    """


class Step(Layer[tuple[TrainState, Metrics]]):
    """A pure function `(state, batch) -> (state, metrics)`. `optimize` makes the first.

    A frozen attrs subclass with an `inner` field and a `__call__` is a combinator of your own. It
    may add slots to the state in `init_slots`.

    >>> import attrs
    >>> import stepfn as sf
    >>> @attrs.frozen
    ... class Twice(sf.Step):
    ...     inner: sf.Step
    ...     def __call__(self, state, batch):
    ...         return self.inner(self.inner(state, batch)[0], batch)
    >>> step = Twice(sf.optimize(sf.grad(torch.mul), sf.optim.sgd(1.0)))
    >>> step
    Twice(optimize(grad(mul), sgd(1.0)))
    >>> step(step.init(torch.zeros(())), torch.tensor(3.0))[0].params
    tensor(-6.)
    """

    @property
    def grads(self) -> GradFn:
        """The gradient function inside this step, as `eval_step` takes it."""
        return next(layer for layer in layers(self) if isinstance(layer, GradFn))


def _add_users_slots(layer: Layer[Any], state: TrainState) -> TrainState:
    who = layer._author("init_slots")
    new = user_layer.add_slots(layer.init_slots, state, who)
    if layer._rules is None:  # A wrap's `init` may set another layer's slot.
        user_layer.check_slots_are_new(new, state, who)
    return new


def _entry_point(body: Body, by_user: bool) -> Any:
    def checked(layer: Layer[Any], state: TrainState, batch: Batch) -> Any:
        result = user_layer.run_user_code(body, layer, state, batch, layer.init_slots)
        accept = user_layer.accept_step if isinstance(layer, Step) else user_layer.accept_grads
        return accept(result, state, layer._author("__call__"))

    run = checked if by_user else body

    @functools.wraps(body)
    def __call__(self: Layer[Any], state: TrainState, batch: Batch) -> Any:
        return call_layer(run, self, state, batch)

    vars(__call__)["is_entry_point"] = True
    return __call__


# Looking into a stack


def inner_of(layer: object) -> Layer[Any] | None:
    inner = getattr(layer, "inner", None)
    return inner if isinstance(inner, Layer) else None


def layers(stack: object) -> Iterator[Layer[Any]]:
    """From the outside in."""
    while isinstance(stack, Layer):
        yield stack
        stack = inner_of(stack)


def find(stack: object, cls: type[L]) -> L | None:
    """The outermost layer of that class."""
    return next((layer for layer in layers(stack) if isinstance(layer, cls)), None)


def rebuilt(stack: Any, change: Callable[[Any], Any]) -> Any:
    """The stack with `change(layer)` in place of each layer, from the inside out."""
    if (inner := inner_of(stack)) is None or (new := rebuilt(inner, change)) is inner:
        return change(stack)
    if attrs.has(type(stack)):
        return change(attrs.evolve(stack, inner=new))
    twin = copy.copy(stack)
    object.__setattr__(twin, "inner", new)
    return change(twin)


def is_users(layer: Layer[Any]) -> bool:
    return _is_users(layer._rules)


def _is_users(rules: Rules | None) -> bool:
    return rules is None or rules.by_user


def rules_of(layer: Layer[Any]) -> Rules:
    return layer._rules or Rules(type(layer).__name__)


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
    if not hasattr(layer, "inner"):
        if is_users(layer):
            raise CompositionError(
                f"{type(layer).__name__} has no field named inner.\nKeep the step or the gradient "
                "function that it wraps in one."
            )
        return
    rules = rules_of(layer)
    if isinstance(layer, GradFn) or rules.instead is not None:
        _require_grad_fn(layer.inner, rules)
    else:
        _require_step(layer.inner, rules.name)
    check_order(type(layer), rules, [(type(x), rules_of(x)) for x in layers(layer.inner)])


def _require_grad_fn(inner: object, rules: Rules) -> None:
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
    name, inner = rules_of(layer).name, inner_of(layer)
    parts = ([] if inner is None else [_print(inner, None)]) + field_arguments(layer, skip="inner")
    line = f"{name}({', '.join(parts)})"
    if indent is None or inner is None or indent + len(line) <= _WIDTH:
        return line
    parts[0] = _print(inner, indent + 4)
    body = "".join(f"{' ' * (indent + 4)}{part},\n" for part in parts)
    return f"{name}(\n{body}{' ' * indent})"
