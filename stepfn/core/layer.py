"""The two levels of a stack, `GradFn` and `Step`, and what their layers share."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeAlias, TypeVar

import attrs
import torch
from torch import Tensor

from stepfn.core.state import TrainState, check_state, new_state
from stepfn.errors import CompositionError
from stepfn.tensors.pytree import Tree

if TYPE_CHECKING:
    from stepfn.core.grads import Grads  # noqa: F401

Batch: TypeAlias = Any
Metrics: TypeAlias = dict[str, Tensor]
Result = TypeVar("Result")

_WIDTH = 88

# Layers by how much of a step's data they must see: a rank's, all ranks', and all at once.
_WIDENING = ("accumulate", "all_reduce", "shard", "with_totals", "add_noise")


class Layer(Generic[Result]):
    """One combinator, around the layer in its `inner` attribute."""

    _name: ClassVar[str]  # the function that builds it

    def init(self, model: Any, seed: int = 0, carry: Tree = None) -> TrainState:
        """A first state, with copies of the tensors of a module or a pytree."""
        with torch.inference_mode(False):
            return self._setup(self._first_state(model, seed, carry))

    def __call__(self, state: TrainState, batch: Batch) -> Result:
        check_state(state)
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self._run(state, batch)
        return self._run(state, batch)

    def __repr__(self) -> str:
        return self._print(indent=0)

    def _run(self, state: TrainState, batch: Batch) -> Result:
        raise NotImplementedError

    def _first_state(self, model: Any, seed: int, carry: Tree) -> TrainState:
        inner = self._inner()
        return (
            new_state(model, seed, carry)
            if inner is None
            else inner._first_state(model, seed, carry)
        )

    def _setup(self, state: TrainState) -> TrainState:
        """Add what this layer and those inside keep in the state."""
        inner = self._inner()
        return state if inner is None else inner._setup(state)

    def _arguments(self) -> list[str]:
        """How the arguments after the inner layer print."""
        return []

    def _keywords(self, **defaults: Any) -> list[str]:
        """How those of these arguments print that are not at their defaults."""
        values = {name: getattr(self, name) for name in defaults}
        return [f"{name}={show(x)}" for name, x in values.items() if x != defaults[name]]

    def _user_code(self) -> list[Any]:
        """The user's own functions and objects that this layer calls."""
        return []

    def _inner(self) -> "Layer[Any] | None":
        return getattr(self, "inner", None)

    def _layers(self) -> Iterator["Layer[Any]"]:
        layer: Layer[Any] | None = self
        while layer is not None:
            yield layer
            layer = layer._inner()

    def _print(self, indent: int | None) -> str:
        """The call that builds this stack: on one line if it fits, or if `indent` is `None`."""
        inner = self._inner()
        parts = ([] if inner is None else [inner._print(None)]) + self._arguments()
        line = f"{self._name}({', '.join(parts)})"
        if indent is None or inner is None or indent + len(line) <= _WIDTH:
            return line
        parts[0] = inner._print(indent + 4)
        body = "".join(f"{' ' * (indent + 4)}{part},\n" for part in parts)
        return f"{self._name}(\n{body}{' ' * indent})"


class GradFn(Layer["Grads"]):
    """A pure function `(state, batch) -> Grads`. `grad` makes the first."""


class Step(Layer[tuple[TrainState, Metrics]]):
    """A pure function `(state, batch) -> (state, metrics)`. `optimize` makes the first."""

    @property
    def grads(self) -> GradFn:
        """The gradient function inside this step, as `eval_step` takes it."""
        return next(layer for layer in self._layers() if isinstance(layer, GradFn))


def rebuilt(stack: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the stack with `change(layer)` in place of each layer, from the inside out."""
    inner = stack._inner()
    return change(stack if inner is None else attrs.evolve(stack, inner=rebuilt(inner, change)))


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def show(argument: Any) -> str:
    plain = attrs.has(type(argument)) or not callable(argument)
    return repr(argument) if plain else name_of(argument)


def require_grad_fn(inner: object, name: str, fix: str) -> None:
    if isinstance(inner, Step):
        raise CompositionError(
            f"{name}() wraps a gradient function, but got a step ({inner._name}(...)).\n{fix}"
        )
    if not isinstance(inner, GradFn):
        raise CompositionError(
            f"{name}() wraps a gradient function, but got {name_of(inner)}.\n"
            f"Make one from your loss first: {name}(grad(loss_fn), ...)."
        )


def require_step(inner: object, name: str) -> None:
    if not isinstance(inner, Step):
        got = f"a gradient function ({inner._name}(...))" if isinstance(inner, GradFn) else None
        raise CompositionError(
            f"{name}() wraps a step, but got {got or name_of(inner)}.\nMove it outside optimize(): "
            f"{name}(optimize({'grads' if got else 'grad(loss_fn)'}, optimizer))."
        )
    fix = f"Compile last, and once: compile({'step' if name == 'compile' else f'{name}(step)'})."
    forbid(inner, "compile", f"{name}() got a step that is compiled already.\n{fix}")


def contains(stack: Layer[Any], name: str) -> bool:
    return any(layer._name == name for layer in stack._layers())


def forbid(stack: Layer[Any], name: str, message: str) -> None:
    if contains(stack, name):
        raise CompositionError(message)


def forbid_around(name: str, grads: GradFn, harm: str, *, inside: str) -> None:
    """Refuse a layer for a part of the batch around one that needs more of it, from `inside` on."""
    for outer in _WIDENING[_WIDENING.index(inside) :]:
        fix = f"Swap them: {outer}({name}(grads))."
        forbid(grads, outer, f"{name}() around {outer}() would {harm}.\n{fix}")


def require_update(inner: Step, name: str) -> None:
    require_step(inner, name)
    forbid(inner, "eval_step", f"eval_step() makes no update for {name}().\nLeave {name}() out.")
    forbid(inner, "vmap", f"{name}() works on one model.\nMove it inside: vmap({name}(step)).")
