"""The tensor that a fused head returns. It holds a recipe, and has no memory.

A compiled graph meets it too: not in Dynamo, but when its nodes are run to trace their operators.
"""

import functools
import re
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from stepfn.compat import devices, torch_private
from stepfn.errors import LossError, users_line
from stepfn.logits.deferred import Deferred, Program
from stepfn.logits.spellings import without_values
from stepfn.tensors import ops, pytree
from stepfn.tensors.pytree import Tree

_OF_FORM = {
    *("shape", "size", "dim", "ndim", "numel", "len", "hash", "dtype", "device", "layout"),
    *("requires_grad", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse"),
    *("is_floating_point", "is_complex", "sym_size.int", "sym_numel.default"),
}
_REMEDY = "Compute what you need of them with per_token()"


@attrs.define(eq=False)
class Watch:
    """What becomes of one head's logits in one call of `fuse_head`."""

    name: str
    width: int  # of the head's input
    is_first: bool  # The first call makes checks that take time.
    on_call: Callable[..., None] | None = None  # hears each call that lazy logits serve
    was_called: bool = False
    is_closed: bool = False
    fault: str | None = None  # why they were computed in full, and the remedy
    error: Exception | None = None  # which a trial may have caught
    detached: list[weakref.ref["LazyLogits"]] = attrs.Factory(list)

    def note(self, fault: str) -> None:
        self.fault = self.fault or fault

    def close(self) -> None:
        """What the loss has detached and kept needs its values, before the weights move on."""
        if self.error is not None:
            raise self.error
        values_of([ref() for ref in self.detached], "code that keeps them")
        self.is_closed = True


class LazyLogits(Tensor):
    """Stands for deferred logits, and computes them when something needs their values.

    All that stem from the same heads then get theirs, by the calls that made them. So views and
    writes in place behave as with plain tensors.
    """

    recipe: Deferred
    watch: Watch
    make: Callable[[], Tensor]
    family: list[weakref.ref["LazyLogits"]]  # in the order in which they were made
    in_full: Tensor | None
    is_reduced = False  # Then a part of its gradient goes past it.

    @classmethod
    @torch_private.never_compiled_alone
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_private.is_compiling():
            torch_private.graph_break()
        kwargs, name = kwargs or {}, _name_of(func)
        lazies = unread((args, kwargs))
        if lazies and name in _OF_FORM:
            with torch_private.as_plain_tensors():
                return func(*args, **kwargs)
        if name in ("register_hook", "retain_grad", "grad") and any(x.is_reduced for x in lazies):
            raise LossError(
                f"The logits of {lazies[0].watch.name} have been reduced in chunks, so they get no "
                "gradient of their own. Call retain_grad() on them before the loss is computed."
            )
        if can_defer(lazies):
            given = pytree.map_tensors(recipe_or_values, (args, kwargs))
            if (result := without_values(func, name, *given)) is not None:
                if (on_call := lazies[0].watch.on_call) is not None:
                    on_call(func, args, kwargs)
                result = _as_tensors(result, lazies, func, args, kwargs)
                if name == "detach" and not torch_private.is_stand_in(result.recipe.hidden):
                    result.watch.detached.append(weakref.ref(result))
                return result
        args, kwargs = values_of((args, kwargs), name)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that goes past `__torch_function__`. Autograd has seen the placeholder."""

        def values(x: Tensor) -> Tensor:
            return x.computed(str(func)).detach() if isinstance(x, LazyLogits) else x

        args, kwargs = pytree.map_tensors(values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def computed(self, reader: str) -> Tensor:
        if self.in_full is None:
            for member in self.family:
                if (lazy := member()) is not None:
                    lazy.in_full = lazy.make()
                    # An adapter's second layer also serves by itself, as to make DoRA's weight.
                    if lazy.recipe.hidden.shape[-1] >= lazy.watch.width:
                        lazy.watch.note(f"{reader} reads them{_users_line()}. {_REMEDY}")
        assert self.in_full is not None
        return self.in_full


def lazy_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, watch: Watch) -> Tensor:
    versions = _versions([weight, bias])

    def linear() -> Tensor:
        if _versions([weight, bias]) != versions:
            raise LossError(
                f"The logits of {watch.name} are read after its weights have changed. To keep "
                "logits beyond the loss, detach() them there."
            )
        return F.linear(hidden, weight, bias)

    make = _in_these_modes(linear, hidden.device)
    return _lazy(Deferred.head(hidden, weight, bias), make, [], watch)


def _lazy(recipe: Deferred, make: Callable[[], Tensor], family: Any, watch: Watch) -> Tensor:
    program, tensors = Program.of(recipe) if recipe.requires_grad else (None, [])
    lazy: Tensor = _Placeholder.apply(recipe, program, *tensors)  # type: ignore[no-untyped-call]
    vars(lazy).update(recipe=recipe, watch=watch, make=make, family=family, in_full=None)
    family.append(weakref.ref(lazy))
    return lazy


def _versions(tree: Tree) -> list[int]:
    return [torch_private.version(x) for x in pytree.tensors(tree)]


def unread(tree: Tree) -> list[LazyLogits]:
    """The lazy logits in it that have no values yet."""
    return [x for x in pytree.leaves(tree) if isinstance(x, LazyLogits) and x.in_full is None]


def note_reduced(lazies: list[LazyLogits]) -> None:
    for lazy in lazies if torch.is_grad_enabled() else ():
        for member in unread([ref() for ref in lazy.family]):
            member.is_reduced = True


def hides_recipes() -> bool:
    """A transform, or the caller of a custom function, would not see what a recipe stems from."""
    is_custom = torch_private.in_custom_function() and not torch.is_inference_mode_enabled()
    return is_custom or torch_private.transforming()


def can_defer(lazies: list[LazyLogits]) -> bool:
    return bool(lazies) and not hides_recipes() and not any(x.watch.is_closed for x in lazies)


def recipe_or_values(x: Tensor) -> Any:
    if isinstance(x, LazyLogits) and x.in_full is None:
        return x.recipe if torch.is_grad_enabled() else x.recipe.detached()
    return values_of(x, "")


def values_of(tree: Tree, reader: str) -> Tree:
    return pytree.map_tensors(lambda x: x.computed(reader) if type(x) is LazyLogits else x, tree)


def _as_tensors(result: Tree, parents: list[LazyLogits], func: Any, args: Any, kwargs: Any) -> Tree:
    """The result of a call, with lazy logits for its recipes."""
    if not isinstance(result[0] if type(result) is tuple and result else result, Deferred):
        if ops.needs_grad(result):
            note_reduced(parents)
        return result
    family, watch = parents[0].family, parents[0].watch
    for parent in parents:
        if (other := parent.family) is not family:
            family += other
            for member in unread([ref() for ref in other]):
                member.family = family
    plain = values_of([x for x in pytree.tensors((args, kwargs)) if not unread(x)], "")
    versions = _versions(plain)

    def call() -> Any:
        if _versions(plain) != versions:  # The recipe has copies of them as they were.
            return pytree.map_leaves(_value, result)
        own_args, own_kwargs = values_of((args, kwargs), "")
        return func(*own_args, **own_kwargs)

    make = _in_these_modes(call, parents[0].recipe.hidden.device)
    if isinstance(result, Deferred):
        return _lazy(result, make, family, watch)
    parts = [functools.partial(lambda i: make()[i], i) for i in range(len(result))]
    return tuple(_lazy(x, part, family, watch) for x, part in zip(result, parts, strict=True))


def _value(recipe: Deferred) -> Tensor:
    program, tensors = Program.of(recipe)
    with devices.no_autocast(recipe.hidden.device):
        value: Tensor = program.on_all(tensors)
    return value.mT if recipe.transposed else value


def _in_these_modes(make: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Autocast and the grad mode may end before it is called."""
    taped, autocast = torch.is_grad_enabled(), devices.autocast_as_now(device)

    def later() -> Any:
        with torch_private.with_autograd(taped), autocast():
            return make()

    return later


def _name_of(func: Any) -> str:
    """For a property, its own. `__mul__` is `mul`, and `mul_` stays as it is."""
    name = getattr(func, "__name__", "")
    name = str(getattr(func.__self__, "__name__", name) if name == "__get__" else name)
    return name[2:-2] if name.startswith("__") else name.removeprefix("special_")


def _users_line() -> str:
    """While a graph is traced, that of the node."""
    stack = fx.traceback.get_current_meta().get("stack_trace") or ""
    places = re.findall(r'File "(.*)", line (\d+)', stack)
    frames = [traceback.FrameSummary(file, int(line), "") for file, line in places]
    return users_line(frames or None)


class _Placeholder(torch.autograd.Function):
    """Ties a `LazyLogits` to its operands, for a custom function that gets it as an input."""

    calls_backward = False

    @staticmethod
    def forward(ctx: Any, recipe: Deferred, program: Program, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.program, ctx.transposed = program, recipe.transposed
        return torch_private.without_memory(
            LazyLogits, recipe.shape, recipe.dtype, recipe.hidden.device
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        slopes = [upstream.mT if ctx.transposed else upstream]
        return None, None, *ctx.program.gradients(ctx.saved_tensors, slopes)
