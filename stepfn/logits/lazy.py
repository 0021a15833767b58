"""A tensor that stands for deferred logits, and computes them when something needs their values."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.errors import users_line
from stepfn.logits.cross_entropy import CrossEntropy
from stepfn.logits.deferred import Deferred
from stepfn.tensors import pytree

Report = Callable[[str], None]

_OF_FORM = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "__hash__", "dtype", "device", "layout"),
    *("requires_grad", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse"),
    *("is_floating_point", "is_complex"),
}


class LazyLogits(Tensor):
    """Once one needs its values, all that stem from the same head get theirs, by the calls that
    made them. So views and writes in place behave as with plain tensors.
    """

    _recipe: Deferred
    _make: Callable[[], Tensor]
    _family: list[weakref.ref["LazyLogits"]]  # in the order in which they were made
    _report: Report
    _taped: bool
    _real: Tensor | None

    @classmethod
    def of_head(cls, recipe: Deferred, report: Report) -> Tensor:
        return cls._new(recipe, lambda: F.linear(*recipe.operands), [], report)

    @staticmethod
    def _new(recipe: Deferred, make: Callable[[], Tensor], family: Any, report: Report) -> Tensor:
        lazy: Tensor = _Placeholder.apply(recipe, *recipe.operands)  # type: ignore[no-untyped-call]
        vars(lazy).update(_recipe=recipe, _make=make, _family=family, _report=report, _real=None)
        vars(lazy)["_taped"] = torch.is_grad_enabled()
        family.append(weakref.ref(lazy))
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if args and isinstance(self := args[0], LazyLogits) and self._real is None:
            if name in _OF_FORM:
                with torch_private.as_plain_tensors():
                    return func(*args, **kwargs)
            if (result := self._without_values(func, name, args[1:], kwargs)) is not None:
                return result
        args, kwargs = pytree.map_tensors(lambda x: _values(x, name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that goes past `__torch_function__`. Autograd has seen the placeholder."""

        def values(x: Tensor) -> Tensor:
            return _values(x, str(func)).detach() if isinstance(x, cls) else x

        args, kwargs = pytree.map_tensors(values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _without_values(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
        has_others = any(isinstance(x, LazyLogits) for x in pytree.leaves((args, kwargs)))
        if has_others or self._taped != torch.is_grad_enabled() or torch_private.tracing():
            return None
        if func is F.cross_entropy:
            if (loss := CrossEntropy.of(self._recipe, args, kwargs)) is None:
                return None
            return loss(self._recipe)
        if (recipe := self._recipe.after(name, args, kwargs)) is None:
            return None
        return self._new(
            recipe, lambda: func(self._real, *args, **kwargs), self._family, self._report
        )

    def computed(self, reader: str) -> Tensor:
        if self._real is None:
            self._report(f"{reader} reads them{users_line()}")
            device = self._recipe.hidden.device
            with torch_private.with_autograd(self._taped), devices.no_autocast(device):
                for member in self._family:
                    if (lazy := member()) is not None:
                        vars(lazy)["_real"] = vars(lazy)["_make"]()
        assert self._real is not None
        return self._real


def _values(tensor: Tensor, reader: str) -> Tensor:
    return tensor.computed(reader) if isinstance(tensor, LazyLogits) else tensor


def _name_of(func: Any) -> str:
    """For a property, its own."""
    name = getattr(func, "__name__", "")
    return str(getattr(func.__self__, "__name__", name) if name == "__get__" else name)


class _Placeholder(torch.autograd.Function):
    """Ties a `LazyLogits` to its operands, for a custom function that gets it as an input."""

    calls_backward = False

    @staticmethod
    def forward(ctx: Any, recipe: Deferred, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.form = recipe[3:]
        return torch_private.without_memory(
            LazyLogits, recipe.shape, recipe.dtype, recipe.hidden.device
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        recipe = Deferred._make([*ctx.saved_tensors, *ctx.form])
        return None, *recipe.gradients(lambda logits: logits, upstream)
